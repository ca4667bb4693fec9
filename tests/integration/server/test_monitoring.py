"""The monitoring views of a real server, through the CLI, the client, HTTP and gRPC."""

import csv
import json
import re
import signal
import subprocess
import time

import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from prometheus_client.parser import text_string_to_metric_families
from support.dashboard import (
    FORMULA_NAME,
    HOSTILE_REFUSAL_TEXT,
    SCRIPT_NAME,
    fetch_page,
    fetch_view,
    get_login_headers,
    start_mixed_fleet,
)
from support.datasets import make_blobs
from support.factories import make_table_dataset
from support.testbed import BIN_DIRECTORY, Testbed, get_error_line, run_command
from support.wait import wait_until

import mecfl
from mec_core.pki.identity import Identity
from mec_core.reasons import ReasonCode
from mec_core.wire.transport import open_channel, open_enrolment_channel
from mec_server.defence.signals import SIGNALS
from mec_server.monitoring import liveness
from mec_server.monitoring.liveness import LivenessMonitor
from mec_server.monitoring.verdicts import MAP_ROUND_COUNT
from mecfl.reporting.tensorboard_events import write_tensorboard_events

ROUND_COUNT = 8


@pytest.fixture(scope="module")
def trained_server(tmp_path_factory):
    """A server that has run a job with an attacker. `initial_metrics` precede any enrolment."""
    with Testbed(tmp_path_factory.mktemp("trained_server")) as testbed:
        server = testbed.start_server()
        server.testbed, server.initial_metrics = (
            testbed,
            fetch_page(server.dashboard, "/metrics")[1],
        )
        start_mixed_fleet(testbed, server)
        server.run_job("blobs", rounds=ROUND_COUNT, evaluate_every=2)
        yield server


def get_findings_text(server, name):
    return " ".join(f"{f['text']} {f['detail']}" for f in server.client.explain(name)["findings"])


def fetch_samples(server):
    families = text_string_to_metric_families(fetch_page(server.dashboard, "/metrics")[1])
    return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}


def test_dashboard_cli_and_prometheus_agree(trained_server):
    status, overview, metrics = (
        trained_server.client.status(),
        fetch_view(trained_server, "overview"),
        fetch_samples(trained_server),
    )
    assert overview["jobs"] == status["jobs"] and status["dashboard"] == trained_server.dashboard
    accuracy = status["jobs"][0]["accuracy"]
    assert metrics["mecfl_model_accuracy", "blobs", "blobs"] == accuracy > 0.9
    assert overview["curves"][0]["accuracy"][-1] == pytest.approx(accuracy, abs=1e-5)
    conditions = {device["name"]: device["condition"] for device in overview["devices"]}
    assert conditions["d0"] == "well"
    assert conditions[SCRIPT_NAME] == "rejected"
    assert conditions[FORMULA_NAME] == "absent"
    assert metrics["mecfl_device_rejected", "default", SCRIPT_NAME] == 1
    assert metrics["mecfl_device_round_seconds", "default", "d0"] > 0
    output = trained_server.run_mecfl("status").stdout
    assert SCRIPT_NAME in output and HOSTILE_REFUSAL_TEXT in output
    assert "d0" not in output and trained_server.dashboard in output


def test_all_metric_families_are_declared_at_startup(trained_server):
    initial, later = (
        set(re.findall(r"^# TYPE (\S+)", text, re.MULTILINE))
        for text in (
            trained_server.initial_metrics,
            fetch_page(trained_server.dashboard, "/metrics")[1],
        )
    )
    assert initial == later and all(name.startswith("mecfl_") for name in initial)


def test_verdict_map_and_evidence_match_the_reports(trained_server):
    view = fetch_view(trained_server, "job?name=blobs&round=3")
    reports = list(trained_server.client.history("blobs"))
    marks = {row["name"]: row["marks"] for row in view["map"]["devices"]}
    assert next(iter(marks)) == SCRIPT_NAME and marks[FORMULA_NAME] == "m" * ROUND_COUNT
    assert marks[SCRIPT_NAME].replace("w", "a") == "".join(
        "ra"[r["verdicts"][SCRIPT_NAME]["accepted"]] for r in reports
    )
    assert all(r["meaning"] for r in view["map"]["reasons"] if r["verdict"] == "rejected")
    for update in view["evidence"]["updates"]:
        outcome = reports[2]["verdicts"][update["name"]]
        assert update["share"] == pytest.approx(outcome["share"], abs=1e-6)
        for key in (chart["key"] for chart in view["evidence"]["charts"]):
            assert update["signals"][key] == pytest.approx(outcome["signals"][key], abs=1e-4)
    assert view["evidence"]["charts"]


def test_totals_and_quality_are_the_same_in_every_view(trained_server):
    view, samples = fetch_view(trained_server, "job?name=blobs"), fetch_samples(trained_server)
    totals = {row["name"]: row["totals"] for row in view["map"]["devices"]}
    assert totals[FORMULA_NAME] == {
        "accepted": 0,
        "reduced": 0,
        "rejected": 0,
        "absent": ROUND_COUNT,
    }
    (model,) = view["job"]["tracks"]
    quality = model["quality"]
    assert quality["beats_baseline"] and model["evaluated_round"] == ROUND_COUNT
    assert samples["mecfl_model_score", "blobs", "f1", "blobs"] == model["metrics"]["f1"]
    baseline = samples["mecfl_model_baseline_score", "blobs", "accuracy", "blobs"]
    assert baseline == quality["baseline"]["accuracy"] < model["accuracy"]
    assert samples["mecfl_model_evaluated_examples", "blobs", "blobs"] == quality["examples"]


def test_deployment_is_shown_for_the_job_and_its_devices(trained_server):
    (version,) = fetch_view(trained_server, "versions")["models"]
    assert version["state"] == trained_server.get_job("blobs")["deployment"]["state"] == "deployed"
    assert "d0" in version["boards"]
    assert f"serves blobs round {ROUND_COUNT}" in get_findings_text(trained_server, "d0")
    assert "deployed" in [entry["action"] for entry in trained_server.client.audit()]


def test_waiting_job_shows_each_blocking_device_with_its_own_reason(trained_server, tmp_path):
    for name, header in (
        ("t1", "a,b"),
        ("t2", "a,b"),
        ("t3", "a,b"),
        ("no-a", "b,c"),
        ("no-b", "a,d"),
    ):
        dataset = make_table_dataset(tmp_path, f"{header},y\n" + "1,2,x\n3,5,z\n" * 30).train
        trained_server.testbed.start_device(trained_server, name, dataset, cluster="tables")
    trained_server.client.submit(name="blocked", cluster="tables", min_devices=5)
    wait_until(lambda: trained_server.get_device("no-b")["condition"] == "unusable")
    assert "'a'" in trained_server.get_device("no-a")["exclusion"]
    assert "'b'" in trained_server.client.explain("no-b")["findings"][0]["text"]
    assert trained_server.get_device("t1")["condition"] == "well"
    trained_server.client.steer_job("blocked", "stop")
    wait_until(lambda: trained_server.get_device("no-b")["condition"] == "well")


def test_explain_gives_the_rejection_reason(trained_server):
    *_, report = trained_server.client.history("blobs")
    outcome = report["verdicts"][SCRIPT_NAME]
    reason, code = trained_server.get_device(SCRIPT_NAME)["reason"], ReasonCode(outcome["code"])
    assert reason == outcome["reason"] == code.message
    output = trained_server.run_mecfl("explain", SCRIPT_NAME).stdout
    assert f"rejected in round {ROUND_COUNT} of blobs: {reason}" in output
    assert code.explanation and code.explanation in output
    assert all(SIGNALS[key].label in output for key in outcome["signals"].keys() & SIGNALS)
    assert f"The last rejection was in round {ROUND_COUNT}." in output
    assert HOSTILE_REFUSAL_TEXT in get_findings_text(trained_server, FORMULA_NAME)
    assert "did you mean" in get_error_line(trained_server.run_mecfl("explain", "d00", check=False))


def test_explain_gives_the_cause_of_idleness(trained_server):
    assert "blobs is done" in get_findings_text(trained_server, "d0")
    session = trained_server.testbed.start_device(
        trained_server, "spare", make_blobs(9), cluster="unused"
    )
    assert "'unused' has no job" in get_findings_text(trained_server, "spare")
    trained_server.client.submit(name="too-few", cluster="unused", min_devices=3)
    wait_until(lambda: "too-few is waiting" in get_findings_text(trained_server, "spare"))
    trained_server.client.steer_job("too-few", "stop")
    assert "`mecfl resume too-few`" in get_findings_text(trained_server, "spare")
    session.stop()
    wait_until(
        lambda: get_findings_text(trained_server, "spare").startswith("The device is offline")
    )
    trained_server.client.steer_device("spare", "quarantine")
    assert "`mecfl pardon spare`" in get_findings_text(trained_server, "spare")


def test_report_escapes_hostile_text(trained_server, tmp_path):
    trained_server.run_mecfl("report", "blobs", tmp_path / "out.html")
    page = (tmp_path / "out.html").read_text()
    (tmp_path / "ordinary").touch()
    assert len({path.stat().st_mode for path in tmp_path.iterdir()}) == 1
    assert page.count("</script>") == 2 and "<img" not in page
    assert not re.search(r"""(src|href)=["'](?!data:)""", page)
    rounds, updates = (
        list(csv.DictReader((tmp_path / f"out-{part}.csv").read_text().splitlines()))
        for part in ("rounds", "updates")
    )
    assert [int(row["round"]) for row in rounds] == list(range(1, ROUND_COUNT + 1))
    assert float(rounds[-1]["accuracy"]) == trained_server.get_job("blobs")["accuracy"]
    assert len(updates) == 7 * ROUND_COUNT
    assert {SCRIPT_NAME, "'=cmd()"} < {row["device"] for row in updates}
    assert {row["code"] for row in updates if row["verdict"] == "absent"} == {"other"}
    *_, report = trained_server.client.history("blobs")
    (row,) = (row for row in updates[-7:] if row["device"] == SCRIPT_NAME)
    signals = report["verdicts"][SCRIPT_NAME]["signals"]
    assert {key: float(row[key]) for key in signals} == signals != {}
    with pytest.raises(mecfl.MecflError, match=r"end it in \.html"):
        trained_server.client.report("blobs", tmp_path / "data.csv")


def test_running_job_ends_at_one_round_in_its_view_and_its_report(trained_server, tmp_path):
    client = trained_server.client
    trained_server.testbed.start_devices(trained_server, 2, cluster="fast", prefix="fast")
    keys = {"model": "logistic", "rounds": 100_000, "defence": "fedavg", "evaluate_every": 1}
    client.submit(keys, name="fast", cluster="fast")
    wait_until(lambda: trained_server.get_job("fast")["round"] > MAP_ROUND_COUNT)
    views = [client.view("job", "fast") for _ in range(20)]
    html_path, *csv_paths = client.report("fast", tmp_path / "report.html")
    client.steer_job("fast", "stop")

    report = json.loads(re.search(r'"application/json">(.*?)</script>', html_path.read_text())[1])
    report_view = report["views"]["fast"]
    assert report_view["earlier"]
    for view in (*views, report_view):
        (model,) = view["job"]["tracks"]
        maps = [each["map"] for each in (view, *view.get("earlier", ()))]
        counts = {sum(row["totals"].values()) for each in maps for row in each["devices"]}
        last_rounds = {view["curve"]["round"][-1], view["map"]["rounds"][-1], model["round"]}
        assert counts == last_rounds == {model["evaluated_round"]} == {view["span"][1]}
    for path in csv_paths:
        *_, row = csv.DictReader(path.read_text().splitlines())
        assert int(row["round"]) == report_view["span"][1]


def test_tensorboard_reads_each_round_once(trained_server, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    for _ in range(2):
        (run_directory,) = write_tensorboard_events(trained_server.client, "blobs", tmp_path)
    events = EventAccumulator(str(run_directory)).Reload()
    rows = trained_server.client.figures("blobs")
    for tag in "accuracy", "loss", "rejected":
        expected = [(row["round"], pytest.approx(row[tag])) for row in rows if row[tag] is not None]
        assert [(event.step, event.value) for event in events.Scalars(tag)] == expected != []


def test_audit_log_records_action_subject_and_actor(trained_server):
    trained_server.testbed.enrol(trained_server, "stolen")
    trained_server.client.steer_device("stolen", "revoke")
    entries = trained_server.client.audit()
    summaries = [(entry["action"], entry["subject"], entry["actor"]) for entry in entries]
    operator = f"operator@{trained_server.name}"
    assert ("submitted", "blobs", operator) in summaries and summaries[-3:] == [
        ("issued a token", "for 1 device", operator),
        ("enrolled", "stolen", trained_server.name),
        ("revoked", "stolen", operator),
    ]
    assert entries[-1]["time"] == pytest.approx(time.time(), abs=120)
    assert trained_server.run_mecfl("audit").stdout.endswith("revoked stolen\n")


def test_client_submits_waits_reads_and_exports(trained_server, tmp_path, monkeypatch):
    monkeypatch.setenv("MECFL_STATE", str(trained_server.state))
    trained_server.testbed.start_devices(trained_server, 2, cluster="lab", prefix="lab")
    (tmp_path / "job.toml").write_text('name = "notebook"\nmodel = "logistic"\ncluster = "lab"\n')
    with mecfl.Client() as client:
        client.submit(tmp_path / "job.toml", rounds=np.int64(4))
        job = client.wait("notebook")
        assert [row["round"] for row in client.figures("notebook")] == [1, 2, 3, 4]
        assert client.export("notebook", tmp_path / "m.onnx") == job["tracks"][0]["model_digest"]

        client.view("job", "notebook")
        client.steer_job("notebook", "stop")
        client.steer_job("notebook", "rollback", 2)
        view = client.view("job", "notebook")
        assert [entry["detail"] for entry in view["rollbacks"]] == ["to round 2"]
        assert [sum(row["totals"].values()) for row in view["map"]["devices"]] == [2, 2]
        assert view["map"]["rollbacks"] == [2]
        assert view["curve"]["round"] == view["map"]["rounds"] == [1, 2]
        with pytest.raises(mecfl.MecflError, match="stopped at round 2"):
            client.wait("notebook")

        client.submit(name="no-devices", cluster="empty")
        with pytest.raises(TimeoutError, match="no-devices is"):
            client.wait("no-devices", timeout=0.3)
        client.steer_job("no-devices", "stop")


def test_prometheus_has_the_end_of_a_pause_between_rounds(trained_server):
    trained_server.testbed.start_devices(trained_server, 2, cluster="paced", prefix="paced")
    trained_server.client.submit(
        name="hourly", cluster="paced", model="logistic", min_round_interval="1h"
    )
    family = "mecfl_job_next_round_timestamp_seconds"
    wait_until(lambda: (family, "paced", "hourly") in fetch_samples(trained_server))
    samples = fetch_samples(trained_server)
    assert samples[family, "paced", "hourly"] == pytest.approx(time.time() + 3600, abs=120)
    assert (family, "default", "blobs") not in samples
    trained_server.client.steer_job("hourly", "stop")


def test_watch_prints_each_change_and_exits_cleanly(trained_server):
    command = [BIN_DIRECTORY / "mecfl", "status", "--watch", "--state", trained_server.state]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as watch:
        try:
            assert any(b"devices online" in line for line in watch.stdout)
            trained_server.client.submit(name="new-job", cluster="elsewhere")
            assert any(b"new-job" in line for line in watch.stdout)
        finally:
            watch.send_signal(signal.SIGINT)
        assert watch.communicate()[1] == b"" and watch.returncode == 0


@pytest.mark.parametrize("path", ["/", "/api/overview", "/metrics", "/healthz"])
def test_http_is_read_only_and_checks_the_host_header(trained_server, path):
    login = get_login_headers(trained_server)
    for host in ("localhost:9", "127.0.0.1", "[::1]:7480", "LOCALHOST"):
        assert fetch_page(trained_server.dashboard, path, Host=host, **login)[0] == 200
    for host in ("evil.test", "localhost.evil.test", "127.0.0.1.evil.test", "x@localhost", ""):
        assert fetch_page(trained_server.dashboard, path, Host=host, **login)[0] == 400
    for method in ("POST", "PUT", "DELETE"):
        assert fetch_page(trained_server.dashboard, path, method)[0] == 405


@pytest.mark.parametrize(
    "path",
    ["nothing", "job?name=x", "job?name=blobs/1", "job?name=blobs&round=-1", "device?name=%00"],
)
def test_invalid_view_request_returns_cause_and_remedy(trained_server, path):
    status, body = fetch_page(
        trained_server.dashboard, f"/api/{path}", **get_login_headers(trained_server)
    )
    assert status == 404 and ";" in json.loads(body)["error"]


def test_data_needs_a_login_on_loopback(trained_server, tmp_path):
    def fetch_status(path, authorization=""):
        return fetch_page(trained_server.dashboard, path, Authorization=authorization)[0]

    run_command("mecfl", "login", trained_server.client.token("operator"), "--state", tmp_path)
    with mecfl.Client(tmp_path) as client:
        access = client.dashboard()
    login = f"Bearer {access['password']}"
    assert access["login_url"] == f"{access['url']}?token={access['password']}"
    for view in "status", "overview", "audit", "job?name=blobs", "device?name=d0", "unknown":
        for authorization in "", "Bearer ", "Bearer é", login[:-1], "Basic Og==":
            assert fetch_status(f"/api/{view}", authorization) == 401
    assert [fetch_status(path) for path in ("/metrics", "/healthz")] == [200, 200]
    assert "blobs" not in fetch_page(trained_server.dashboard, "/")[1]
    assert access["password"] not in json.dumps(trained_server.client.status())
    assert fetch_status("/api/audit", login) == 200
    trained_server.client.steer_device(access["user"], "revoke")
    assert fetch_status("/api/audit", login) == 401


def test_health_is_served_over_http_and_both_grpc_ports(trained_server, monkeypatch):
    assert fetch_page(trained_server.dashboard, "/healthz") == (200, "ok\n")
    identity = Identity.load(trained_server.state / "operator.json")
    for channel in (
        open_channel(trained_server.endpoint, identity),
        open_enrolment_channel(trained_server.endpoint, identity.root),
    ):
        with channel:
            response = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
        assert response.status == health_pb2.HealthCheckResponse.SERVING
    monkeypatch.setattr(liveness, "LIVENESS_TIMEOUT_SECONDS", 0)
    assert not LivenessMonitor().is_healthy
