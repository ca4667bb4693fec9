"""The CPU time of predictions on a board: `edge-agent serve` per request, and `predict` per row.

python -m benchmarks.performance.prediction [serve] [predict]
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import tracemalloc
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import psutil

import mecfl
from edge_agent.inference.inputs import read_inputs
from edge_agent.inference.outputs import write_predictions_csv
from edge_agent.inference.predictor import Predictor
from edge_agent.state_directory import AgentStateDirectory

CHANNEL_NAMES = [f"channel{index}" for index in range(6)]
REQUEST_COUNT = 1000
REPETITION_COUNT = 3
ROW_COUNTS = 20_000, 200_000


def write_log(path, row_count):
    values = np.random.default_rng(0).normal(20, 3, (row_count, len(CHANNEL_NAMES))).round(2)
    times = np.datetime64("2026-01-01T00:00:00") + np.arange(row_count).astype("timedelta64[s]")
    with path.open("w") as file:
        print("time", *CHANNEL_NAMES, "state", sep=",", file=file)
        for timestamp, row in zip(times, values.tolist(), strict=True):
            print(timestamp, *row, int(row[0] > 20), sep=",", file=file)
    return path


def create_state_directory(directory, name, **keys):
    """Return an agent's state directory with a model that is trained for one round."""
    (state_directory := AgentStateDirectory(directory / name)).path.mkdir()
    log = write_log(directory / "training.csv", 1000)
    result = mecfl.simulate(data=log, label="state", devices=1, rounds=1, attack="none", **keys)
    result.export(state_directory.personal_model_path)
    return state_directory


def measure_request_cpu_ms(state_directory, body):
    """Return the server's CPU time per request, over one keep-alive connection."""
    command = [sys.executable, "-m", "edge_agent", "serve", "--listen", "127.0.0.1:0", "--state"]
    with subprocess.Popen([*command, state_directory.path], stdout=subprocess.PIPE) as process:
        try:
            address = urlsplit(process.stdout.readline().decode().split()[-1]).netloc
            server, cpu_seconds = psutil.Process(process.pid), []
            with closing(HTTPConnection(address)) as connection:
                for request_count in (100, *[REQUEST_COUNT] * REPETITION_COUNT):
                    send_requests(connection, body, request_count)
                    cpu_seconds.append(sum(server.cpu_times()[:2]))
        finally:
            process.terminate()
    return 1000 * np.median(np.diff(cpu_seconds)) / REQUEST_COUNT


def send_requests(connection, body, request_count):
    for _ in range(request_count):
        connection.request("POST", "/predict", body, {"Content-Type": "application/json"})
        assert "predictions" in json.load(connection.getresponse())


def measure_predict_cpu_seconds(predictor, log):
    """Return the CPU time from reading `log` to writing its predictions, without start-up."""
    start = time.process_time()
    with Path(os.devnull).open("w") as stream:
        write_predictions_csv(predictor, read_inputs(log, predictor.schema), stream)
    return time.process_time() - start


def run_serve_benchmark(directory):
    state_directory = create_state_directory(directory, "table")
    row = dict.fromkeys(CHANNEL_NAMES, 20.25)
    for title, fields in ("one row", row), ("with a timestamp", row | {"time": "2026-01-01 10:00"}):
        cpu_ms = measure_request_cpu_ms(state_directory, json.dumps([fields]).encode())
        print(f"serve, {title}: {cpu_ms:.2f} CPU ms per request")


def run_predict_benchmark(directory):
    state_directory = create_state_directory(directory, "anomaly", task="anomaly")
    predictor = Predictor(state_directory.personal_model_path)
    logs = [write_log(directory / f"{count}.csv", count) for count in ROW_COUNTS]
    runs = [
        [measure_predict_cpu_seconds(predictor, log) for log in logs]
        for _ in range(REPETITION_COUNT)
    ]
    medians = [statistics.median(seconds) for seconds in zip(*runs, strict=True)]
    for row_count, log, seconds in zip(ROW_COUNTS, logs, medians, strict=True):
        tracemalloc.start()
        measure_predict_cpu_seconds(predictor, log)
        peak_mib = tracemalloc.get_traced_memory()[1] / 2**20
        tracemalloc.stop()
        print(f"predict, {row_count:,} rows: {seconds:.2f} CPU s, peak {peak_mib:.0f} MiB traced")
    print(f"predict, ratio of the times: {medians[1] / medians[0]:.1f}")


if __name__ == "__main__":
    benchmarks = {"serve": run_serve_benchmark, "predict": run_predict_benchmark}
    with tempfile.TemporaryDirectory() as temporary_directory:
        for benchmark_name in sys.argv[1:] or benchmarks:
            benchmarks[benchmark_name](Path(temporary_directory))
