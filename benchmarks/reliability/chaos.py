"""Kill two servers and their agents at random, and check their stored state after each kill."""

import argparse
import random
import shutil
import sqlite3
import tempfile
import time
from contextlib import closing
from pathlib import Path

from benchmarks.harness.daemons import ENDLESS_JOB, DaemonGroup, get_current_round, wait_for_result
from benchmarks.harness.process_monitor import require_network_namespace
from edge_agent.state_directory import AgentStateDirectory
from mec_core.pki.identity import Identity
from mec_server.storage.checkpoint_store import CheckpointStore, read_checkpoint
from mec_server.storage.database import Database

MEAN_KILL_INTERVAL_SECONDS = 0.8
CHECKED_ROUND_COUNT = 10_000  # older reports may have been pruned


def verify_server_state(server):
    """Assert that a killed server's state is valid, and has every round that it logged."""
    state_directory, job_name = server.state_directory, ENDLESS_JOB["name"]
    for path in state_directory.glob("*.json"):
        Identity.load(path)
    with tempfile.TemporaryDirectory() as copy_directory:
        for path in state_directory.glob("mecfl.db*"):  # opening the original would recover it
            shutil.copy(path, copy_directory)
        database_path = Path(copy_directory, "mecfl.db")
        with closing(sqlite3.connect(database_path)) as connection:
            assert connection.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
            stored_rounds = {row[0] for row in connection.execute("SELECT round FROM rounds")}
        with closing(Database(database_path)) as database:
            store = CheckpointStore(state_directory / "checkpoints", database)
            if report := store.get_latest_report(job_name):
                checkpoint = read_checkpoint(store.get_path(job_name, report.round))
                assert checkpoint.weights.digest == report.digest
    logged_rounds = {event["round"] for event in server.read_log_events("round committed")}
    last_pruned_round = max(stored_rounds, default=0) - CHECKED_ROUND_COUNT
    assert {number for number in logged_rounds if number > last_pruned_round} <= stored_rounds
    assert not server.read_log_events("falling back to an earlier round")
    assert not server.read_log_events("job failed")


def run_chaos(group, kill_count, rng):
    first, client = group.start_server("first", 7470)
    second, second_client = group.start_server("second", 7570, "--join", client.token("server"))
    daemons = [first, second, *group.start_agents(client, 4)]
    client.submit(ENDLESS_JOB)
    wait_for_result(lambda: get_current_round(second_client))
    server_kill_count = 0
    for _ in range(kill_count):
        time.sleep(rng.expovariate(1 / MEAN_KILL_INTERVAL_SECONDS))
        (daemon,) = rng.choices(daemons, weights=[2, 2, 1, 1, 1, 1])
        assert daemon.process.poll() is None, daemon.log_path.read_text()[-2000:]
        daemon.kill()
        if daemon in (first, second):
            server_kill_count += 1
            verify_server_state(daemon)
        else:
            Identity.load(AgentStateDirectory(daemon.state_directory).identity_path)
        daemon.start()
    round_count = wait_for_result(lambda: get_current_round(client))
    wait_for_result(lambda: get_current_round(second_client) > round_count + 50)
    print(
        f"{kill_count} kills, {server_kill_count} of servers, {round_count} rounds: "
        "all state valid, no round lost"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kill_count", type=int)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    require_network_namespace()
    with tempfile.TemporaryDirectory() as directory, DaemonGroup(Path(directory)) as group:
        run_chaos(group, arguments.kill_count, random.Random(arguments.seed))


if __name__ == "__main__":
    main()
