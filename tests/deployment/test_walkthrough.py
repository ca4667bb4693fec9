"""A new user's path through the manual, with the packages under systemd.

Two servers and three boards start on the first release's packages, and are upgraded during a job.
Every command is run as an ordinary user with sudo.
"""

import csv
import json
import shlex
import shutil
import sys
import time
from datetime import datetime, timedelta

import numpy as np
import pytest
from support.containers import CACHE_DIRECTORY, Container, build_artifact
from support.namespaces import run_process
from support.releases import FORMAT_1_COMMIT, Release
from support.wait import wait_until

pytestmark = [pytest.mark.system, pytest.mark.timeout(7200)]

STATES = np.array(["idle", "filling", "mixing"])
STATE_MEANS = np.array([[0, 0, 0], [3, 0, 2], [0, 3, -2]])
LOG_PATH = "/srv/logs/readings.csv"
HEADER = "time,flow,pressure,current,state\n"


class Board(Container):
    """A container whose logger appends to `LOG_PATH`."""

    def __init__(self, network, name, files):
        super().__init__(network, name, files)
        self._rng, self._row_count = np.random.default_rng(self.host.number), 0
        self.write_file(LOG_PATH, HEADER + self.generate_rows(2000))

    def generate_rows(self, row_count, label_shift=0, pressure_offset=0):
        states = self._rng.integers(len(STATES), size=row_count)
        readings = STATE_MEANS[states] + self._rng.normal(size=(row_count, 3))
        readings[:, 1] += pressure_offset
        start = datetime(2026, 3, 1) + timedelta(seconds=self._row_count)
        self._row_count += row_count
        labels = STATES[(states + label_shift) % len(STATES)]
        return "".join(
            f"{start + timedelta(seconds=index)},{a:.3f},{b:.3f},{c:.3f},{labels[index]}\n"
            for index, (a, b, c) in enumerate(readings)
        )

    def rotate_log(self):
        """Rotate as logrotate does, after a power cut that left half a record."""
        self.run(f"printf '2026-03-0' >>{LOG_PATH}; mv {LOG_PATH} {LOG_PATH}.1; gzip {LOG_PATH}.1")
        self.write_file(LOG_PATH, HEADER + self.generate_rows(1000))


def run_as_user(host, command):
    time.sleep(0.5)  # polls must leave the daemons some processor time
    output = host.run(f"cd /home/pi; runuser -u pi -- sh -c {shlex.quote(command)}")
    if not any(word in command for word in ("--json", "token", "cat ", "predict")):
        print(f"{host.host.name}$ {command[:200]}\n{output[-1500:]}\n", flush=True)
    return output


def get_job(server, name):
    jobs = json.loads(run_as_user(server, "sudo mecfl status --json"))["jobs"]
    return next((job for job in jobs if job["name"] == name), {"round": 0})


def submit_job(server, name, keys, options="--wait"):
    server.write_file(f"/home/pi/{name}.toml", f'name = "{name}"\n{keys}\n')
    return run_as_user(server, f"sudo mecfl submit {name}.toml {options}")


def join_board(server, board, options=f"--data {LOG_PATH} --label state", instance=""):
    token = run_as_user(server, "sudo mecfl token")
    board.run(f"runuser -u pi -- sudo edge-agent {instance} join - {options}", token)


def predict_rows(board, rows, instance=""):
    board.write_file("/home/pi/new.csv", HEADER + rows)
    output = run_as_user(board, f"sudo edge-agent {instance} predict new.csv")
    return list(csv.DictReader(output.splitlines()))


def measure_accuracy(board):
    rows = board.generate_rows(300)
    pairs = zip(predict_rows(board, rows), rows.splitlines(), strict=True)
    return np.mean([row.endswith(result["prediction"]) for result, row in pairs])


def build_first_release(directory):
    """Return the first release's packages, by program. They never change, so they are cached."""
    if not (dist := CACHE_DIRECTORY / FORMAT_1_COMMIT).exists():
        script = Release(FORMAT_1_COMMIT, directory).directory / "packaging/build.py"
        run_process(sys.executable, script, "mec-server:amd64", "edge-agent:amd64")
        shutil.move(directory / "dist", dist)
    return {deb.name.partition("_")[0]: deb for deb in dist.glob("*.deb")}


def test_a_new_user_runs_a_testbed_from_the_manual(network, tmp_path_factory):
    old = build_first_release(tmp_path_factory.mktemp("release"))
    debs = {program: [deb, build_artifact(f"{program}:amd64")] for program, deb in old.items()}
    servers = [Container(network, name, debs["mec-server"]) for name in ("first", "second")]
    boards = [Board(network, f"pi{index}", debs["edge-agent"]) for index in range(3)]
    server = servers[0]

    def install_packages(release_index):
        for program, hosts in ("mec-server", servers), ("edge-agent", boards):
            for host in hosts:
                deb = debs[program][release_index]
                run_as_user(host, f"sudo apt install -y /mnt/{deb.name} >/dev/null")

    install_packages(0)
    token = run_as_user(server, "sudo mecfl token --role server")
    servers[1].run(f"mec-server join {token}")
    for board in boards:
        join_board(server, board)
    submit_job(server, "long", "rounds = 1000000", options="")
    wait_until(lambda: get_job(server, "long")["round"] > 5, 600)
    install_packages(1)
    check_job_continues(servers)

    check_attacker_is_rejected(server, boards)
    check_bad_experiment_is_not_served(server, boards[0])
    late_board = Board(network, "late", debs["edge-agent"][1:])
    run_as_user(late_board, "sudo apt install -y /mnt/edge-agent_*.deb >/dev/null")
    join_board(server, late_board)
    wait_until(lambda: late_board.run_unchecked(f"edge-agent predict {LOG_PATH}").stdout, 300)
    assert measure_accuracy(late_board) > 0.9
    check_study(servers[1])
    check_anomaly_job_retrains(server, boards)


def check_job_continues(servers):
    upgraded_round = get_job(servers[0], "long")["round"]
    assert upgraded_round > 5
    wait_until(lambda: len(servers[0].get_online_devices()) == 3, 300)
    wait_until(lambda: get_job(servers[1], "long")["round"] > upgraded_round + 20, 600)
    run_as_user(servers[1], "sudo mecfl stop long && sudo mecfl status")


def check_attacker_is_rejected(server, boards):
    boards[0].write_file("/srv/false.csv", HEADER + boards[0].generate_rows(2000, label_shift=1))
    join_board(server, boards[0], "--data /srv/false.csv --label state", "--instance attacker")
    assert "is deployed" in submit_job(server, "states", 'model = "mlp:100"\nrounds = 50')
    run_as_user(server, "sudo mecfl devices && sudo mecfl explain pi0-attacker")
    run_as_user(server, "sudo mecfl report states report.html")
    rows = csv.DictReader(run_as_user(server, "cat report-updates.csv").splitlines())
    rejected_devices = [row["device"] for row in rows if row["code"]]
    assert rejected_devices.count("pi0-attacker") >= 40
    assert len(rejected_devices) - rejected_devices.count("pi0-attacker") <= 3
    assert all(measure_accuracy(board) > 0.9 for board in boards)
    run_as_user(server, "sudo mecfl revoke pi0-attacker")


def check_bad_experiment_is_not_served(server, board):
    rows = board.generate_rows(100)
    expected = predict_rows(board, rows)
    assert "was not deployed" in submit_job(server, "useless", "rounds = 5\nlearning_rate = 1e-9")
    run_as_user(server, "sudo mecfl models")
    assert predict_rows(board, rows) == expected


def check_study(server):
    server.write_file("/home/pi/study.toml", 'name = "search"\nbudget_rounds = 60\n')
    assert "failed" not in run_as_user(server, "sudo mecfl tune study.toml --out study")
    run_as_user(server, "sudo mecfl pick search best.onnx && test -r best.onnx -a -s best.onnx")
    run_as_user(server, "sudo mecfl pick search best.toml && sudo mecfl submit best.toml --wait")


def check_anomaly_job_retrains(server, boards):
    instance = "--instance pump"
    for board in boards:
        join_board(server, board, f"--data {LOG_PATH} --drop state --cluster pumps", instance)
    keys = 'cluster = "pumps"\ntask = "anomaly"\nrounds = 10\nretrain_every = "10s"'
    assert "is deployed" in submit_job(server, "faults", keys)
    for board in boards:
        board.rotate_log()
    wait_until(lambda: get_job(server, "faults")["round"] >= 20, 600)
    wait_until(lambda: get_job(server, "faults")["state"] == "done", 600)
    run_as_user(server, "sudo mecfl devices && sudo mecfl models")
    for offset, (low, high) in (0, (0, 0.1)), (8, (0.9, 1)):
        results = predict_rows(boards[0], boards[0].generate_rows(600, 0, offset), instance)
        assert low <= np.mean([int(result["alarm"]) for result in results]) <= high
