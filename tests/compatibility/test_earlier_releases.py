"""State that an earlier release wrote opens whole in today's code, and training continues from it.

The module's fixture runs that release's own server and agents, kills them in the middle of a job,
and starts today's programs on the same state directories. The tests run in file order.
"""

import json
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.numpy import load_file
from support.releases import FORMAT_1_COMMIT, PROTOCOL_2_COMMIT, Release
from support.testbed import DaemonProcess, ServerProcess, Testbed, run_command
from support.wait import wait_until

pytestmark = [pytest.mark.system, pytest.mark.timeout(900)]

BOARDS = ["pi0", "pi1", "pi2"]
FINISHED_JOBS = {
    "dense": 'model = "mlp:8"\nrounds = 6\nserver_momentum = 0.5',
    "forest": 'model = "forest"',
    "regression": 'model = "mlp:8"\ntask = "regression"\nrounds = 2',
    "private": 'model = "logistic"\nrounds = 2\nepsilon = 8',
    "sealed": 'model = "logistic"\nrounds = 2\nprotection = "sealed"',
}
STUDY = 'name = "search"\nbudget_rounds = 12\n[space]\nfamily = ["logistic", "mlp:8"]'
# Prints what the release's Python client returns for each job named on the command line.
HISTORY_SCRIPT = """
import json, sys, mecfl
client = mecfl.Client(sys.argv[1])
print(json.dumps({job: list(client.history(job)) for job in sys.argv[2:]}))
"""


def write_log(path, seed, row_count=1500):
    rng = np.random.default_rng(seed)
    features, rooms = rng.normal(size=(row_count, 2)), rng.choice(["hall", "lab"], row_count)
    rows = (
        f"{a:.4f},{b:.4f},{room},{int(a + b > 0)}\n"
        for (a, b), room in zip(features, rooms, strict=True)
    )
    path.write_text("light,noise,room,occupied\n" + "".join(rows))
    return path


def create_old_state(testbed, release):
    """Run every kind of job on `release`, and return what its commands reported."""
    directory, state = testbed.directory, testbed.directory / "server"
    operator = ["--state", state]
    command = ["mec-server", "run", "--listen", "127.0.0.1:0", "--dashboard", "off"]
    server = testbed.start_daemon(release.create_daemon(state, *command))
    wait_until(lambda: server.read_log_events("serving") and (state / "operator.json").exists())
    token = release.run("mecfl", "token", "--uses", len(BOARDS) + 1, *operator).strip()
    daemons = [server]
    for seed, name in enumerate(BOARDS):
        options = ["--data", write_log(directory / f"{name}.csv", seed), "--label", "occupied"]
        options += ["--categorical", "room", "--name", name, "--state", directory / name]
        release.run("edge-agent", "join", token, *options)
        agent = release.create_daemon(directory / name, "edge-agent", "run")
        daemons.append(testbed.start_daemon(agent))

    def get_status():
        return release.run_json("mecfl", "status", *operator)

    def submit_job(name, keys, *options):
        (path := directory / f"{name}.toml").write_text(f'name = "{name}"\n{keys}')
        release.run("mecfl", "submit", path, *options, *operator)

    wait_until(lambda: sum(device["online"] for device in get_status()["devices"]) == len(BOARDS))
    old = SimpleNamespace(token=token, address=server.read_log_events("serving")[0]["at"])
    (directory / "study.toml").write_text(STUDY)
    old.tune = ["mecfl", "tune", directory / "study.toml", "--out", directory / "out", *operator]
    old.study = release.run_json(*old.tune)
    for name, keys in FINISHED_JOBS.items():
        submit_job(name, keys, "--wait")
        release.run("mecfl", "export", name, directory / f"{name}.safetensors", *operator)
    release.run("mecfl", "backup", directory / "backup.tar", *operator)

    submit_job("running", 'model = "mlp:8"\nrounds = 1000000\nserver_momentum = 0.5')
    wait_until(lambda: get_status()["jobs"][-1]["round"] > 10)
    jobs = [*FINISHED_JOBS, "running"]
    old.histories = json.loads(release.run("python", "-c", HISTORY_SCRIPT, state, *jobs))
    old.audit = release.run_json("mecfl", "audit", *operator)["entries"]
    for daemon in daemons:
        daemon.kill()
    board = ["--state", directory / "pi0"]
    old.predict = ["edge-agent", "predict", write_log(directory / "new.csv", 9, 50), *board]
    old.predictions = release.run(*old.predict)
    old.ledger = release.run("edge-agent", "ledger", *board)
    return old


@pytest.fixture(scope="module", params=[FORMAT_1_COMMIT, PROTOCOL_2_COMMIT])
def upgraded(request, tmp_path_factory):
    """Today's server on the old state. `old` has what the old release reported."""
    release = Release(request.param, tmp_path_factory.mktemp("release"))
    with Testbed(tmp_path_factory.mktemp("testbed")) as testbed:
        old = create_old_state(testbed, release)
        command = ["mec-server", "run", "--listen", old.address]
        server = testbed.start_daemon(ServerProcess(testbed.directory / "server", command))
        yield SimpleNamespace(testbed=testbed, directory=testbed.directory, server=server, old=old)


def assert_contains(actual, expected):
    """Assert equality, except that `actual`'s mappings may have additional keys."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_contains(actual[key], value)
    elif isinstance(expected, list):
        for actual_item, expected_item in zip(actual, expected, strict=True):
            assert_contains(actual_item, expected_item)
    else:
        assert actual == expected


def assert_finished_jobs_are_whole(server, upgraded):
    for name in FINISHED_JOBS:
        assert server.get_job(name)["state"] == "done"
        assert_contains(list(server.client.history(name)), upgraded.old.histories[name])
        server.client.export(name, path := upgraded.directory / "exported.safetensors")
        expected = load_file(upgraded.directory / f"{name}.safetensors")
        np.testing.assert_equal(load_file(path), expected)


def test_finished_jobs_keep_their_reports_and_models(upgraded):
    assert_finished_jobs_are_whole(upgraded.server, upgraded)


def test_the_audit_log_keeps_every_entry(upgraded):
    def list_keys(entries):
        return [(entry["time"], entry["actor"], entry["subject"]) for entry in entries]

    expected = list_keys(upgraded.old.audit)
    assert list_keys(upgraded.server.client.audit())[: len(expected)] == expected


def test_a_board_keeps_its_model_and_its_ledger(upgraded):
    assert run_command(*upgraded.old.predict).stdout == upgraded.old.predictions
    ledger = run_command("edge-agent", "ledger", "--state", upgraded.directory / "pi0").stdout
    assert ledger.splitlines()[0] == upgraded.old.ledger.splitlines()[0]
    assert ledger.startswith("private: ε = ")


def test_a_study_keeps_its_trials_and_its_chosen_model(upgraded):
    study = json.loads(run_command(*upgraded.old.tune, "--json").stdout)
    assert study["chosen"] == upgraded.old.study["chosen"]
    expected = [trial["values"] for trial in upgraded.old.study["trials"]]
    assert_contains([trial["values"] for trial in study["trials"]], expected)
    upgraded.server.run_mecfl("pick", "search", path := upgraded.directory / "chosen.onnx")
    assert path.stat().st_size > 0


def test_the_running_job_continues_on_the_same_boards(upgraded):
    server, committed = upgraded.server, upgraded.old.histories["running"]
    start_round = server.get_job("running")["round"]
    assert start_round >= len(committed)
    for name in BOARDS:
        upgraded.testbed.start_daemon(
            DaemonProcess(upgraded.directory / name, ["edge-agent", "run"])
        )

    def has_full_round():
        reports = server.client.history("running", after=start_round)
        return any(list(report["verdicts"]) == BOARDS and report["meta"] for report in reports)

    wait_until(has_full_round, 120)
    server.client.steer_job("running", "stop")
    reports = list(server.client.history("running"))
    assert_contains(reports[: len(committed)], committed)
    assert [report["parent"] for report in reports[1:]] == [r["digest"] for r in reports[:-1]]
    assert server.get_job("running")["accuracy"] > 0.9


@pytest.mark.parametrize("source", ["job", "file"])
def test_a_new_job_starts_from_an_old_model(upgraded, source):
    start = "dense" if source == "job" else str(upgraded.directory / "dense.safetensors")
    reports = upgraded.server.run_job(f"from-{source}", model="mlp:8", start_from=start)
    assert reports[0]["parent"] == upgraded.old.histories["dense"][-1]["digest"]


def test_an_old_token_enrols_a_board(upgraded):
    options = ["--data", upgraded.directory / "pi0.csv", "--label", "occupied", "--name", "late"]
    state = upgraded.directory / "late"
    run_command("edge-agent", "join", upgraded.old.token, *options, "--state", state)
    assert upgraded.server.get_device("late")


def test_an_old_backup_restores(upgraded):
    upgraded.server.kill()
    state = upgraded.directory / "restored"
    run_command("mecfl", "restore", upgraded.directory / "backup.tar", "--state", state)
    assert_finished_jobs_are_whole(upgraded.testbed.start_server("restored"), upgraded)
