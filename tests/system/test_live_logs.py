"""Jobs on logs: beside a live logger, and where neighbouring rows resemble each other."""

import random
import subprocess
import sys
import time

import numpy as np
import pytest
from support.factories import make_fleet, make_job, make_table_dataset, train_job

pytestmark = pytest.mark.system

LOGGER_SCRIPT = """
import datetime, gzip, os, random, sys, time
path, deadline = sys.argv[1], time.monotonic() + 20
def open_log():
    file = open(path, "ab", buffering=0)
    file.write(b"time,heat,state\\n")
    return file
file, buffer = open_log(), b""
while time.monotonic() < deadline:
    heat = random.gauss(20, 3)
    buffer += f"{datetime.datetime.now()},{heat:.2f},{['heating', 'idle'][heat > 20]}\\n".encode()
    if len(buffer) >= 512:  # a block ends anywhere in a line
        file.write(buffer[:512])
        buffer = buffer[512:]
        time.sleep(0.02)
    if file.tell() > 20_000:
        if os.path.exists(path + ".1"):
            with open(path + ".1", "rb") as source, gzip.open(path + ".1.gz", "wb") as archive:
                archive.write(source.read())
            os.remove(path + ".1")
            os.replace(path + ".1.gz", path + ".2.gz")
        os.replace(path, path + ".1")
        file = open_log()
"""


def test_no_round_is_declined_beside_a_logger_that_is_killed(testbed, server):
    (directory := testbed.directory / "logs").mkdir()
    rng = random.Random(0)

    def run_logger(seconds):
        command = [sys.executable, "-c", LOGGER_SCRIPT, directory / "log.csv"]
        with subprocess.Popen(command) as logger:
            time.sleep(seconds)
            logger.kill()

    while not (directory / "log.csv.1").exists():
        run_logger(1)
    agent = testbed.start_agent(server, "pi", directory, "--label", "state")
    server.client.submit({"name": "j", "rounds": 300})
    deadline = time.monotonic() + 240
    while server.get_job("j")["state"] not in ("done", "failed"):
        assert time.monotonic() < deadline
        run_logger(rng.uniform(0.1, 0.6))

    reports = list(server.client.history("j"))
    assert server.get_job("j")["state"] == "done" and len(reports) == 300
    assert not agent.read_log_events("request refused")
    assert not [report["absent"] for report in reports if report["absent"]]
    assert not server.read_log_events("job waits")  # as it would after a declined round
    assert len({report["verdicts"]["pi"]["examples"] for report in reports}) > 10
    assert (directory / "log.csv.2.gz").exists() and reports[-1]["meta"]["accuracy"] > 0.9
    assert any("skipped" in event["note"] for event in agent.read_log_events("data read"))


def test_a_log_with_nothing_to_learn_scores_at_chance(tmp_path):
    """Labels are drawn each hour, and the readings drift slowly, so neighbouring rows leak."""
    rng, datasets = np.random.default_rng(0), []
    times = np.datetime64("2026-03-01T00:00") + np.arange(3000).astype("m8[m]")
    for _ in range(8):
        readings = rng.normal(size=(3000, 6)).cumsum(axis=0).round(2).tolist()
        rows = zip(times, readings, rng.integers(2, size=50).repeat(60), strict=True)
        text = "".join(f"{time},{','.join(map(str, x))},{y}\n" for time, x, y in rows)
        datasets.append(make_table_dataset(tmp_path, f"time,a,b,c,d,e,f,y\n{text}").train)

    def measure_accuracy(**job_keys):
        job = make_job(model="forest", rounds=1, **job_keys)
        reports = [train_job(job, make_fleet(dataset)).report for dataset in datasets]
        return np.mean([report.meta["accuracy"] for report in reports])

    standard_error = 0.5 / np.sqrt(8 * 5)  # five held-out hours in each log
    assert abs(measure_accuracy() - 0.5) < 2 * standard_error
    assert measure_accuracy(split="random") > 0.85
