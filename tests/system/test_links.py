"""Slow and interrupted links, and a failing board. `docs/links.md` gives what these print."""

import json
import statistics
import threading
import time

import pytest
from support.datasets import make_blobs
from support.namespaces import run_process
from support.wait import wait_until

pytestmark = pytest.mark.system


def set_link_rate(host, rate):
    """Limit both directions of the host's link to `rate`, with a queue of 1 s."""
    qdisc = ["root", "tbf", "rate", rate, "burst", "8k", "latency", "1s"]
    for namespace, device in [
        (host.namespace, "eth0"),
        (host.network.prefix, f"port{host.number}"),
    ]:
        run_process("tc", "-n", namespace, "qdisc", "add", "dev", device, *qdisc)


def count_link_bytes(host):
    """Return the bytes that crossed the link in both directions, with headers and repeats."""
    (link,) = json.loads(
        run_process("ip", "-n", host.namespace, "-j", "-s", "link", "show", "eth0")
    )
    return link["stats64"]["rx"]["bytes"] + link["stats64"]["tx"]["bytes"]


def inject_outages(host, stop_event):
    """Drop all packets for 10 s in every 30 s."""
    while not stop_event.wait(20):
        host.connect_to_switch(None)
        stop_event.wait(10)
        host.connect_to_switch("left")


def start_site(network, name, rate):
    """Start a server with one agent behind a limited link, and return both and the agent's host."""
    server, host = network.start_server(network.add_host(f"{name}-server")), network.add_host(name)
    agent = network.start_agent(host, server.client.token(), make_blobs(0))
    wait_until(server.get_online_devices)
    set_link_rate(host, rate)
    return server, agent, host


@pytest.mark.timeout(420)
def test_jobs_finish_on_slow_interrupted_links(network):
    """Four independent sites run concurrently, since each mostly waits for its link."""
    ten_mb, four_mib = "mlp:1570,1570", "mlp:1020,1020"
    keys = {"rounds": 1, "compression": "float32"}  # one upload, and one download to evaluate
    settings = {
        "steady": ("2mbit", {"model": ten_mb, **keys}),
        "flaky": ("2mbit", {"model": ten_mb, **keys}),
        "slow": ("1mbit", {"model": four_mib, **keys}),
        "restart": ("2mbit", {"model": four_mib, **keys}),
    }
    servers, agents, hosts, byte_counts, stop_event = {}, {}, {}, {}, threading.Event()
    for name, (rate, _) in settings.items():
        servers[name], agents[name], hosts[name] = start_site(network, name, rate)
    for name, (_, job_keys) in settings.items():
        servers[name].client.submit({"name": "j", **job_keys})
    outages = threading.Thread(target=inject_outages, args=[hosts["flaky"], stop_event])
    outages.start()
    network.testbed.on_exit(outages.join)
    network.testbed.on_exit(stop_event.set)
    started_at, restarted_files = time.monotonic(), set()

    while len(byte_counts) < len(settings):
        assert time.monotonic() - started_at < 330, byte_counts
        for filename in {"download.partial", "upload.partial"} - restarted_files:
            path = agents["restart"].state / filename
            if path.exists() and path.stat().st_size > 2 << 20:
                agents["restart"].kill()
                agents["restart"].start()
                restarted_files.add(filename)
        for name in settings.keys() - byte_counts.keys():
            if servers[name].get_job("j")["round"] == settings[name][1]["rounds"]:
                byte_counts[name] = count_link_bytes(hosts[name])
                seconds = time.monotonic() - started_at
                print(f"{name}: {byte_counts[name] / 1e6:.1f} MB in {seconds:.0f} s")
        time.sleep(1)

    assert agents["flaky"].read_log_events("detached")
    assert byte_counts["flaky"] <= 1.2 * byte_counts["steady"]
    for name in ("steady", "slow"):
        assert not agents[name].read_log_events("detached")
    assert len(restarted_files) == 2
    # A restarted worker needs the whole model (4.2 MB) once more, for the final evaluation.
    assert byte_counts["restart"] < byte_counts["slow"] + 1.35 * 4.2e6


def test_board_that_always_runs_out_of_memory_hardly_slows_the_others(network):
    server = network.start_server(network.add_host("server"))
    devices = {f"d{index}": (make_blobs(index), 0.25) for index in range(3)}
    network.start_fleet(network.add_host("boards"), server, devices)
    agent = network.start_agent(network.add_host("small"), server.client.token(), make_blobs(3))
    agent.kill()
    # Workers inherit this limit on the data segment, which is too low for torch. Batch
    # normalisation requires it.
    agent.prefix = [*agent.prefix, "prlimit", f"--data={250 << 20}"]
    server.client.steer_device("small", "quarantine")  # until the job has started without it
    server.client.submit({"name": "j", "model": "dense:8 batch-norm", "rounds": 10**6})
    agent.start()
    wait_until(lambda: server.get_job("j")["round"] >= 2)
    server.client.steer_device("small", "pardon")
    wait_until(lambda: server.get_device("small")["state"] == "resting")
    assert "out of memory" in server.get_device("small")["resting"]
    paused_round = server.get_job("j")["round"] + 1
    wait_until(lambda: len(agent.read_log_events("worker died")) > 2, 200)
    retried_round = server.get_job("j")["round"]
    wait_until(lambda: server.get_job("j")["round"] > retried_round + 1)

    # The first pause and the attempt after it. Every later pause is longer.
    reports = list(server.client.history("j", paused_round))
    attempt_seconds = [each["seconds"] for each in reports if "small" in each["absent"]]
    other_seconds = [each["seconds"] for each in reports if "small" not in each["absent"]]
    assert len(attempt_seconds) == 1
    slowdown = statistics.mean(attempt_seconds + other_seconds) / statistics.mean(other_seconds)
    print(f"failing board: rounds {slowdown:.2f} times as long")
    assert slowdown < 1.1


def test_agents_find_a_changed_port_and_leave_a_revoked_server(network):
    first = network.start_server(network.add_host("first"))
    peer, boards = network.start_peer(network.add_host("peer"), first), network.add_host("boards")
    devices = {f"d{index}": (make_blobs(index), 0) for index in range(3)}
    network.start_fleet(boards, peer, devices, pinned=True)

    def wait_for_devices(server):
        started_at = time.monotonic()
        wait_until(lambda: all(server.get_device(n).get("server") == server.name for n in devices))
        return time.monotonic() - started_at

    wait_for_devices(peer)
    first.client.steer_device(peer.name, "revoke")
    print(f"revoked server: devices moved after {wait_for_devices(first):.0f} s")
    assert len(peer.read_log_events("device detached")) == len(devices)

    first.kill()
    first.command = [*first.command, "--listen", ":7570"]
    first.start()
    print(f"changed port: devices attached after {wait_for_devices(first):.0f} s")
