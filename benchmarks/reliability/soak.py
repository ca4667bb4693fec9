"""Run thousands of rounds while agents restart, and print resource usage to reveal leaks."""

import argparse
import random
import tempfile
import time
from pathlib import Path

from benchmarks.harness.daemons import ENDLESS_JOB, DaemonGroup, get_current_round, wait_for_result
from benchmarks.harness.markdown import print_header, print_row
from benchmarks.harness.process_monitor import require_network_namespace

SAMPLE_COUNT = 5
RESTART_INTERVAL_SECONDS = 2


def read_resource_usage(daemon):
    """Return the resident MiB, threads and open files of a daemon and its children."""
    processes = [daemon.process, *daemon.process.children()]
    usages = [(p.memory_info().rss >> 20, p.num_threads(), p.num_fds()) for p in processes]
    return map(sum, zip(*usages, strict=True))


def measure_disk_mib(directory):
    return (
        sum(path.stat().st_size for path in list(directory.rglob("[!.]*")) if path.exists()) >> 20
    )


def run_soak(group, round_count, rng):
    server, client = group.start_server("server", 7470)
    measured_agent, *restarted_agents = group.start_agents(client, 6)
    client.submit(ENDLESS_JOB)
    print_header(
        "Round", "Server MiB", "Threads", "Files", "Disk MiB", "Agent MiB", "Threads", "Files"
    )
    sample_interval = round_count // SAMPLE_COUNT
    for round_number in range(sample_interval, round_count + 1, sample_interval):
        while get_current_round(client) < round_number:
            agent = rng.choice(restarted_agents)
            agent.kill()
            agent.start()
            time.sleep(RESTART_INTERVAL_SECONDS)
        wait_for_result(lambda: all(device["online"] for device in client.status()["devices"]))
        print_row(
            round_number,
            *read_resource_usage(server),
            measure_disk_mib(server.state_directory),
            *read_resource_usage(measured_agent),
        )
    print(f"Agents attached {len(server.read_log_events('device attached'))} times.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("round_count", type=int)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    require_network_namespace()
    with tempfile.TemporaryDirectory() as directory, DaemonGroup(Path(directory)) as group:
        run_soak(group, arguments.round_count, random.Random(arguments.seed))


if __name__ == "__main__":
    main()
