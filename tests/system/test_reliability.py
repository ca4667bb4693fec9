"""Faults of servers, devices and networks. `docs/reliability.md` tabulates what these print."""

import os
import shutil
import signal
import statistics
import time
from contextlib import suppress
from datetime import datetime
from pathlib import Path

import numpy as np
import pytest
from sklearn.datasets import load_digits
from support.datasets import make_blobs
from support.namespaces import run_process
from support.testbed import run_command
from support.wait import wait_until

from edge_agent.data.dataset import Dataset
from edge_agent.training.evaluation import evaluate_model
from edge_agent.training.learner import InMemoryLearner
from edge_agent.worker.request_handler import RequestHandler
from mec_core.export.serialisation import load_model
from mec_core.job.config import Job
from mec_server.initialisation.initial_checkpoint import create_initial_checkpoint
from mec_server.jobs.loop_factory import create_outer_loop
from mecfl.simulator.fleet import SimulatedFleet

pytestmark = pytest.mark.system

ENDLESS_JOB = {"name": "j", "model": "logistic", "rounds": 10**6}
DIGITS_JOB = {"name": "j", "model": "logistic", "epochs": 3, "rounds": 150}


@pytest.fixture(scope="module")
def digits():
    """The training split and the test split."""
    data = load_digits()
    dataset = Dataset(data.images[:, None].astype(np.uint8), data.target)
    rows = np.random.default_rng(0).permutation(len(dataset))
    return dataset[rows[600:]], dataset[rows[:600]]


def split_among_devices(dataset, names, seconds):
    shards = np.array_split(np.arange(len(dataset)), len(names))
    return {name: (dataset[rows], seconds) for name, rows in zip(names, shards, strict=True)}


def measure_accuracy(server, job, test):
    path = server.state.with_suffix(".safetensors")
    run_command("mecfl", "export", job, path, "--state", server.state, prefix=server.prefix)
    model = load_model(path)
    return model.plan.task.pool_metrics([evaluate_model(model.plan, model.weights, test)])[
        "accuracy"
    ]


def list_commits(server):
    """Return (time, round) for each round that `server` committed itself."""
    return [
        (
            datetime.fromisoformat(event["timestamp"].replace("Z", "+00:00")).timestamp(),
            event["round"],
        )
        for event in server.read_log_events("round committed")
    ]


def start_two_servers(network):
    first = network.start_server(network.add_host("first"))
    return first, network.start_peer(network.add_host("second"), first)


def wait_for_active_server(servers, names):
    """Return the server that all of `names` are attached to, once there is one."""

    def find_active_server():
        server_names = {
            d.get("server") for d in servers[0].client.status()["devices"] if d["name"] in names
        }
        return next((server for server in servers if server_names == {server.name}), None)

    return wait_until(find_active_server, 120)


def wait_for_rounds(server, rounds=10):
    start_round = server.get_job("j")["round"]
    wait_until(lambda: server.get_job("j")["round"] > start_round + rounds)


def measure_failover(failed, standby, inject_fault):
    """Return the seconds until the next round, and the seconds of training repeated."""
    wait_for_rounds(standby)
    time.sleep(0.3)  # most of the way to its next poll, which is the worst moment
    started = time.time()
    inject_fault()
    at, first_round = wait_until(
        lambda: next((c for c in list_commits(standby) if c[0] > started), None)
    )
    repeated = [
        when
        for when, number in list_commits(failed)
        if number >= first_round and when < started + 1
    ]
    return at - started, started - min(repeated, default=started)


def test_rounds_continue_after_either_server_is_killed_and_devices_come_back(network):
    servers = start_two_servers(network)
    devices = {f"d{n}": (make_blobs(n), 0.1) for n in range(4)}
    fleet = network.start_fleet(network.add_host("boards"), servers[0], devices)
    preferred = wait_for_active_server(servers, devices)
    (other,) = set(servers) - {preferred}
    other.client.submit(ENDLESS_JOB)

    for failed, standby in [(preferred, other), (other, preferred)]:
        gap, repeated = measure_failover(failed, standby, failed.kill)
        print(f"kill -9: next round after {gap:.1f} s, {repeated:.1f} s redone")
        assert gap < 5
        assert repeated < 2
        failed.start()
        wait_until(lambda failed=failed, standby=standby: failed.is_peer_online(standby))

    measure_failover(preferred, other, preferred.kill)
    preferred.start()
    assert wait_for_active_server(servers, devices) is other
    wait_until(lambda: wait_for_active_server(servers, devices) is preferred, 120)
    moves = len(fleet.read_log_events("attached"))
    wait_for_rounds(other, 50)
    assert len(fleet.read_log_events("attached")) == moves


def test_rounds_continue_after_a_silent_power_off(network):
    servers = start_two_servers(network)
    devices = {f"d{n}": (make_blobs(n), 0.1) for n in range(4)}
    network.start_fleet(network.add_host("boards"), servers[0], devices)
    failed = wait_for_active_server(servers, devices)
    (standby,) = set(servers) - {failed}
    failed.client.submit(ENDLESS_JOB)
    gap, repeated = measure_failover(failed, standby, lambda: failed.host.connect_to_switch(None))
    print(f"power off: next round after {gap:.1f} s, {repeated:.1f} s redone")
    assert gap < 20
    assert repeated < 2


@pytest.mark.parametrize("wiped", ["first", "second"])
def test_a_server_with_a_wiped_disk_recovers_every_job_from_its_peer(network, wiped):
    first, second = start_two_servers(network)
    backup = network.testbed.directory / "before-any-job.tar"
    run_command("mecfl", "backup", backup, "--state", first.state)
    network.start_fleet(
        network.add_host("boards"), first, {f"d{n}": (make_blobs(n), 0) for n in range(3)}
    )
    first.run_job("old", rounds=12)
    first.client.submit(ENDLESS_JOB)
    wait_until(lambda: second.get_job("old")["state"] == "done")
    wait_for_rounds(second)

    failed, survivor = (first, second) if wiped == "first" else (second, first)
    failed.kill()
    shutil.rmtree(failed.state)
    if failed is first:  # only a backup holds the root key
        run_command("mecfl", "restore", backup, "--state", first.state)
    else:
        failed.command = ["mec-server", "run", "--join", first.client.token("server")]
    failed.start()
    wait_until(lambda: failed.get_job("old")["state"] == "done")
    assert failed.get_model_digest("old") == survivor.get_model_digest("old")
    wait_until(lambda: len(list(failed.client.history("old"))) == 12)

    start_round = survivor.get_job("j")["round"]
    wait_until(lambda: failed.get_job("j")["round"] >= start_round)
    survivor.kill()
    wait_for_rounds(failed)


def test_both_sides_of_a_partition_train_and_then_agree(network, digits):
    train, test = digits
    left, right = servers = start_two_servers(network)
    devices = split_among_devices(train, [f"d{n}" for n in range(8)], 0.1)
    left_boards, right_boards = network.add_host("here"), network.add_host("there")
    network.start_fleet(left_boards, left, dict(list(devices.items())[:4]))
    network.start_fleet(right_boards, left, dict(list(devices.items())[4:]))
    for name in ("spare-left", "spare-right"):
        data = network.testbed.write_dataset(name, train)
        options = ["--data", data, "--name", name, "--state", network.testbed.directory / name]
        left_boards.run("edge-agent", "join", left.client.token(cluster="spare"), *options)
    wait_until(lambda: right.get_device("spare-right"))
    wait_for_active_server(servers, devices)
    left.client.submit(DIGITS_JOB | {"rounds": 250})
    wait_for_rounds(right)

    for host in (right.host, right_boards):
        host.connect_to_switch("right")
    partition_time = time.time()
    left.client.steer_device("spare-left", "revoke")
    right.client.steer_device("spare-right", "revoke")
    wait_until(
        lambda: all(sum(at > partition_time for at, _ in list_commits(s)) > 20 for s in servers)
    )
    for host in (right.host, right_boards):
        host.connect_to_switch("left")

    wait_until(lambda: all(server.get_job("j")["state"] == "done" for server in servers), 120)
    wait_until(lambda: left.get_model_digest("j") == right.get_model_digest("j"))
    for server in servers:
        assert (
            server.get_device("spare-left")["state"]
            == server.get_device("spare-right")["state"]
            == "revoked"
        )
    merged_accuracy, baseline_accuracy = (
        measure_accuracy(left, "j", test),
        simulate_baseline_accuracy(devices, test, rounds=250),
    )
    print(f"partition: {merged_accuracy:.1%}, undisturbed {baseline_accuracy:.1%}")
    assert merged_accuracy > baseline_accuracy - 0.01


def simulate_baseline_accuracy(devices, test, **keys):
    """Return the accuracy of one server with all `devices`, from the same outer loop."""
    job = Job(**DIGITS_JOB | keys)
    fleet = SimulatedFleet(
        {n: RequestHandler(n, InMemoryLearner(n, x)) for n, (x, _) in devices.items()}
    )
    final = create_outer_loop(create_initial_checkpoint(job, fleet), fleet, secret_seed=1).run()
    return final.plan.task.pool_metrics([evaluate_model(final.plan, final.weights, test)])[
        "accuracy"
    ]


@pytest.mark.parametrize("slowdown", [1, 3])
def test_two_sites_with_disjoint_labels_learn_what_one_server_would(network, digits, slowdown):
    train, test = digits
    servers = start_two_servers(network)
    low = split_among_devices(train[np.flatnonzero(train.y < 5)], ["a0", "a1", "a2", "a3"], 0.06)
    high = split_among_devices(
        train[np.flatnonzero(train.y >= 5)], ["b0", "b1", "b2", "b3"], 0.06 * slowdown
    )
    for server, devices in zip(servers, (low, high), strict=True):
        network.start_fleet(
            network.add_host(f"{server.host.name}-site"), server, devices, pinned=True
        )
    wait_until(lambda: all(len(server.get_online_devices()) == 8 for server in servers))
    servers[0].client.submit(DIGITS_JOB)
    wait_until(lambda: all(server.get_job("j")["state"] == "done" for server in servers), 120)
    wait_until(lambda: servers[0].get_model_digest("j") == servers[1].get_model_digest("j"))
    shared, single = (
        measure_accuracy(servers[1], "j", test),
        simulate_baseline_accuracy(low | high, test),
    )
    print(f"two sites, one {slowdown} times slower: {shared:.1%}, one server {single:.1%}")
    assert shared > single - 0.02


def test_a_device_five_times_slower_hardly_slows_the_rounds(network, digits):
    train, test = digits
    devices, seconds, scores = (
        split_among_devices(train, [f"d{n}" for n in range(10)], 0.25),
        [],
        [],
    )
    for name, slowdown in [("even", 1), ("uneven", 5)]:
        server = network.start_server(network.add_host(name))
        paced = devices | {"d9": (devices["d9"][0], 0.25 * slowdown)}
        network.start_fleet(network.add_host(f"{name}-boards"), server, paced)
        server.client.submit(DIGITS_JOB | {"rounds": 100})
        wait_until(lambda server=server: server.get_job("j")["state"] == "done", 120)
        reports = list(server.client.history("j"))
        assert all(len(report["verdicts"]) == 10 for report in reports)
        seconds.append(statistics.mean(report["seconds"] for report in reports))
        scores.append(measure_accuracy(server, "j", test))
    print(f"slow device: rounds {seconds[1] / seconds[0]:.2f} times as long; accuracy {scores}")
    assert "slow" in server.get_device("d9")["reason"]
    assert seconds[1] < 1.2 * seconds[0]
    assert scores[1] >= scores[0] - 0.0051


def test_a_frozen_board_costs_one_deadline_once(network):
    server = network.start_server(network.add_host("server"))
    network.start_fleet(
        network.add_host("boards"), server, {f"d{n}": (make_blobs(n), 0.05) for n in range(3)}
    )
    agent = network.start_agent(network.add_host("ice"), server.client.token(), make_blobs(3))
    wait_until(lambda: "ice" in server.get_online_devices())
    server.client.submit(ENDLESS_JOB)
    wait_for_rounds(server)
    os.kill(agent.process.pid, signal.SIGSTOP)
    wait_for_rounds(server, 100)
    (stalled,) = [report for report in server.client.history("j") if "ice" in report["absent"]]
    print(f"frozen board: one round of {stalled['seconds']:.1f} s")
    os.kill(agent.process.pid, signal.SIGCONT)
    wait_until(lambda: server.get_device("ice")["verdict"] == "accepted")


def test_a_job_finishes_on_a_bad_network_with_bad_clocks_and_short_certificates(network):
    server = network.start_server(network.add_host("server"), "--certificate-days", 75 / 86_400)
    lossy, late, no_clock = (network.add_host(name) for name in ("lossy", "late", "timeless"))
    (library,) = Path("/usr/lib").glob("*/faketime/libfaketime.so.1")
    in_1970 = [
        "env",
        f"LD_PRELOAD={library}",
        "FAKETIME=@1970-01-02 00:00:00",
        "DONT_FAKE_MONOTONIC=1",
    ]
    token = server.client.token(uses=3)
    network.start_agent(lossy, token, make_blobs(0))
    no_clock_agent = network.start_agent(no_clock, token, make_blobs(1), wrapper=in_1970)
    early = network.start_agent(late, token, make_blobs(2))
    early.kill()
    late.run_ip("addr", "flush", "dev", "eth0")
    early.start()
    wait_until(lambda: early.read_log_events("not attached; retrying"))
    late.set_address(late.number)
    network.join_switches(delay=0.1, loss=0.05)
    server.host.connect_to_switch("right")

    server.client.submit(ENDLESS_JOB | {"rounds": 160, "min_devices": 3})
    wait_for_rounds(server)
    server.host.set_address(200)
    wait_until(lambda: server.get_job("j")["state"] == "done", 200)
    assert server.get_job("j")["accuracy"] > 0.9
    assert min(report["seconds"] for report in server.client.history("j")) > 0.2
    assert no_clock_agent.read_log_events("certificate renewed")[0]["timestamp"].startswith("1970")
    assert early.read_log_events("attached")[-1]["at"] == "10.77.0.200:7470"


def test_a_device_that_was_off_past_its_expiry_reattaches_after_readmit(network):
    server = network.start_server(network.add_host("server"), "--certificate-days", 8 / 86_400)
    agent = network.start_agent(network.add_host("pi"), server.client.token(), make_blobs(0))
    agent.kill()
    wait_until(lambda: server.get_device("pi")["state"] == "expired")
    agent.start()
    wait_until(lambda: "mecfl readmit" in agent.log_path.read_text())
    assert not server.get_online_devices()
    server.client.steer_device("pi", "readmit")
    wait_until(server.get_online_devices)


def test_a_full_disk_pauses_the_job_and_loses_no_committed_round(network):
    host, disk = network.add_host("server"), network.testbed.directory / "server"
    disk.mkdir()
    run_process("mount", "-t", "tmpfs", "-o", "size=16m", "tmpfs", disk)
    network.testbed.on_exit(lambda: run_process("umount", "--lazy", disk))
    server = network.start_server(host)
    network.start_fleet(
        network.add_host("boards"), server, {f"d{n}": (make_blobs(n), 0.02) for n in range(3)}
    )
    server.client.submit(ENDLESS_JOB)
    wait_for_rounds(server)
    with (disk / "filler").open("wb", buffering=0) as filler:

        def is_job_paused():
            with suppress(OSError):
                filler.write(bytes(16 << 20))
            return "free some disk space" in server.get_job("j")["detail"]

        wait_until(is_job_paused)
    committed = list(server.client.history("j"))
    (disk / "filler").unlink()
    wait_for_rounds(server)
    reports = list(server.client.history("j"))
    assert reports[: len(committed)] == committed
    assert [report["parent"] for report in reports[1:]] == [r["digest"] for r in reports[:-1]]
