"""The units and the Debian packages, under real systemd."""

import json
import re
import shutil
import subprocess
import time

import pytest
from support.containers import REPOSITORY_ROOT, Container, build_artifact, make_csv_text
from support.namespaces import run_process
from support.testbed import get_error_line
from support.wait import wait_until

pytestmark = pytest.mark.system


@pytest.mark.parametrize(("program", "max_exposure"), [("mec-server", 2.0), ("edge-agent", 3.0)])
def test_a_unit_is_valid_and_confined(program, max_exposure):
    unit = REPOSITORY_ROOT / f"systemd/{program}.service"
    verify = ["systemd-analyze", "verify", "--recursive-errors=no", unit]
    assert subprocess.check_output(verify, stderr=subprocess.STDOUT) == b""
    report = run_process("systemd-analyze", "security", "--offline=true", unit)
    assert float(re.search(r"exposure level for .*: ([\d.]+)", report)[1]) <= max_exposure


def build_next_release(deb, directory):
    """Copy `deb` under a higher version, without compressing its files again."""
    (control := directory / deb.stem).mkdir()
    run_process("dpkg-deb", "--control", deb, control)
    text = (control / "control").read_text()
    (control / "control").write_text(text.replace("Version: ", "Version: 1:"))
    run_process("tar", "-C", control, "-caf", directory / "control.tar.zst", ".")
    shutil.copy(deb, copy := directory / f"next-{deb.name}")
    run_process("ar", "r", copy, directory / "control.tar.zst")
    return copy


@pytest.mark.timeout(1800)
def test_the_life_of_a_testbed_from_packages(network, tmp_path):
    debs = [build_artifact("mec-server:amd64"), build_artifact("edge-agent:amd64")]
    server, board = (
        Container(network, name, [deb, build_next_release(deb, tmp_path)])
        for name, deb in zip(["server", "board"], debs, strict=True)
    )
    hosts = {"mec-server": server, "edge-agent": board}
    for program, host in hosts.items():
        assert "doctor" not in host.run(f"dpkg -i /mnt/{program}_*.deb 2>&1")
    assert server.get_unit_property("mec-server", "ActiveState") == "active"
    assert board.get_unit_property("edge-agent", "ActiveState") == "inactive"

    enrol(server, board)
    server.submit_job("first", 5, "--wait")
    check_health(server, board)
    enrol_second_data_set(server, board)
    server.submit_job("long", 1_000_000)
    for program, host in hosts.items():
        kill_and_freeze(program, host, server)
    for host in hosts.values():
        host.reboot()
    assert_training(server)
    upgrade(server, board)
    restore(server)
    server.run("mecfl stop long")
    server.submit_job("private", 2, "--wait", "epsilon = 100")  # Opacus, in the sandbox
    board.run("echo 'min_free_memory_mib = 1e9' >>/etc/mecfl/policy.toml")
    wait_until(lambda: board.get_unit_property("edge-agent", "StatusText").startswith("paused"))
    wait_until(
        lambda: board.get_unit_property("edge-agent@second", "StatusText").startswith("paused")
    )
    for program, host in hosts.items():
        assert host.run(f"find /var/lib/{program} ! -user {program}") == ""
        host.run(f"systemctl stop {program}")
        assert host.get_unit_property(program, "Result") == "success"
    purge(server, board)


def enrol(server, board):
    token, data = server.run("mecfl token"), "/home/pi/my $data/100%.csv"
    board.write_file(data, make_csv_text(0, row_count=2000))
    board.write_file("/srv/secret.csv", make_csv_text(0), 0o600)
    board.run(f"cp '{data}' /tmp/data.csv")

    def join(path, user="root"):
        command = (
            f"cd /home/pi; runuser -u {user} -- edge-agent join - --data '{path}' --label kind"
        )
        return board.run_unchecked(command, token)

    assert "with sudo" in get_error_line(join(data, "pi"))
    assert "cannot access /tmp" in get_error_line(join("/tmp/data.csv"))
    assert "may not read /srv/secret.csv" in get_error_line(join("/srv/secret.csv"))
    refusal = get_error_line(join(data))
    assert "may not enter /home/pi" in refusal
    assert server.get_status()["devices"] == []
    board.run(refusal.split("`")[1])
    assert "Enrolled as board" in join(data.removeprefix("/home/pi/")).stdout
    assert board.get_unit_property("edge-agent", "ActiveState") == "active"
    wait_until(lambda: server.get_online_devices() == {"board"})
    assert token not in board.read_journal("")


def enrol_second_data_set(server, board):
    board.write_file("/srv/second.csv", make_csv_text(2))
    options = "--data /srv/second.csv --label kind --cluster second"
    board.run(f"edge-agent --instance second join - {options}", server.run("mecfl token"))
    assert board.get_unit_property("edge-agent@second", "ActiveState") == "active"
    assert board.run("stat -c %a:%U /var/lib/edge-agent@second") == "700:edge-agent"
    wait_until(lambda: server.get_online_devices() == {"board", "board-second"})


def check_health(server, board):
    board.write_file("/home/pi/new.csv", make_csv_text(1), 0o600)
    assert len(board.run("edge-agent predict /home/pi/new.csv").splitlines()) == 201
    assert "no budget" in board.run("edge-agent ledger")
    for program, host in ("mec-server", server), ("edge-agent", board):
        results = host.run_doctor(program)
        assert {"service", "multicast", "clock", "certificate", "disk"} <= results.keys()
        assert all(text.startswith("ok") for text in results.values()), results
        assert host.run(f"stat -c %a /var/lib/{program}") == "700"
    assert re.search(r"^attached server=mec-\w+ at=", board.read_journal("-u edge-agent"), re.M)
    assert "device attached device=board" in server.read_journal("-u mec-server -p info..info")
    completion = ". /usr/share/bash-completion/completions/mecfl; _mecfl_completion mecfl"
    command = f"bash -c 'COMP_WORDS=(mecfl subm) COMP_CWORD=1; {completion}; echo $COMPREPLY'"
    assert server.run(command) == "submit"


def get_long_job(server):
    time.sleep(1)  # each poll starts a process
    return next((job for job in server.get_status()["jobs"] if job["name"] == "long"), {"round": 0})


def assert_training(server):
    start = wait_until(lambda: get_long_job(server)["round"], 180)
    wait_until(lambda: get_long_job(server)["round"] > start, 180)
    return start


def kill_and_freeze(program, host, server):
    # Shorten the unit's 60 s watchdog timeout.
    override_path = f"/run/systemd/system/{program}.service.d/quick.conf"
    host.run(
        f"install -D /dev/stdin {override_path}; systemctl daemon-reload",
        "[Service]\nWatchdogSec=8",
    )
    for signal in "KILL", "STOP":
        before = host.get_unit_property(program, "MainPID")
        host.run(f"kill -{signal} {before}")
        wait_until(
            lambda before=before: host.get_unit_property(program, "MainPID") not in ("0", before),
            120,
        )
        wait_until(lambda: host.get_unit_property(program, "ActiveState") == "active", 120)
    assert_training(server)
    journal = host.read_journal(f"-u {program}")
    assert "Watchdog timeout" in journal
    assert "most recent call first" in journal


def upgrade(server, board):
    server.run("echo 'certificate_days = 30' >>/etc/mecfl/server.toml")
    board.run("echo 'epsilon = inf' >>/etc/mecfl/policy.toml")
    root, start_round = (
        server.run("cat /var/lib/mec-server/root.json"),
        get_long_job(server)["round"],
    )
    for program, host in ("edge-agent", board), ("mec-server", server):
        before = host.get_unit_property(program, "MainPID")
        assert not re.search("doctor|warning", host.run("dpkg -i /mnt/next-*.deb 2>&1"))
        assert host.run(f"dpkg-query -Wf '${{Version}}' {program}").startswith("1:")
        assert host.get_unit_property(program, "MainPID") not in ("0", before)
    assert assert_training(server) >= start_round > 0
    wait_until(lambda: server.get_online_devices() == {"board", "board-second"})
    assert len(server.get_status()["devices"]) == 2
    assert server.run("cat /var/lib/mec-server/root.json") == root
    assert server.run("tail -1 /etc/mecfl/server.toml") == "certificate_days = 30"


def restore(server):
    server.run("mecfl backup /root/backup.tar && mecfl restore /root/backup.tar")
    assert wait_until(lambda: get_long_job(server)["round"])
    assert server.get_unit_property("mec-server", "NRestarts") == "0"


def purge(server, board):
    assert "Kept /var/lib/mec-server" in server.run("dpkg --purge mec-server")
    assert json.loads(server.run("cat /var/lib/mec-server/root.json"))["key"]
    assert "Deleted /var/lib/edge-agent" in board.run("dpkg --purge edge-agent")
    find_expression = (
        r"\( -name '*mec-server*' -o -name '*edge-agent*' -o -name '*mecfl*' \) -prune -print"
    )
    assert server.run(f"find /etc /usr /var/lib {find_expression}") == "/var/lib/mec-server"
    assert board.run(f"find /etc /usr /var/lib {find_expression}") == ""
