"""The examples of docs/time-series.md: in the simulator, and from `join` to an alarm."""

import csv
import json
import subprocess
import sys

import pytest
from support.factories import EXAMPLES_DIRECTORY
from support.testbed import BIN_DIRECTORY, run_command
from support.wait import wait_until

pytestmark = pytest.mark.system

EXAMPLE_DIRECTORY = EXAMPLES_DIRECTORY / "time-series"


def write_pump_log(path, *options):
    subprocess.run([sys.executable, EXAMPLE_DIRECTORY / "make_data.py", path, *options], check=True)
    return path


@pytest.mark.parametrize(
    ("name", "options", "metric", "minimum"),
    [("activity", ["--label", "mode"], "accuracy", 0.85), ("forecast", [], "skill", 0.7)],
)
def test_a_time_series_example_learns_in_the_simulator(tmp_path, name, options, metric, minimum):
    result = run_command(
        *("mecfl", "simulate", EXAMPLE_DIRECTORY / f"{name}.toml", "--json", "--devices", "3"),
        *("--attack", "none", "--data", write_pump_log(tmp_path / "pump.csv"), *options),
    )
    assert json.loads(result.stdout)["metrics"][metric] > minimum


def test_a_board_without_labels_raises_an_alarm_as_its_log_grows(testbed, server, tmp_path):
    log = write_pump_log(tmp_path / "pump.csv", "1")
    header, *lines = write_pump_log(tmp_path / "leak.csv", "1", "leak").read_text().splitlines(True)
    log.write_text(header + "".join(lines[:3500]))
    testbed.start_agent(server, "pi-1", log)
    testbed.start_agent(server, "pi-2", write_pump_log(tmp_path / "other.csv", "2"))
    server.run_mecfl("submit", EXAMPLE_DIRECTORY / "anomaly.toml", "--wait")

    command = [
        BIN_DIRECTORY / "edge-agent",
        "predict",
        log,
        "--follow",
        "--state",
        tmp_path / "pi-1",
    ]
    output_path = tmp_path / "predictions.csv"
    with output_path.open("w") as output, subprocess.Popen(command, stdout=output) as process:
        try:
            wait_until(lambda: "\n3500," in output_path.read_text())
            with log.open("a") as file:
                file.writelines(lines[3500:])
            wait_until(lambda: "\n4000," in output_path.read_text())
        finally:
            process.terminate()
    assert process.returncode == 0
    rows = {int(row["row"]): row for row in csv.DictReader(output_path.read_text().splitlines())}
    assert sum(rows[number]["alarm"] == "1" for number in range(60, 3701)) < 0.02 * 3641
    assert all("pressure" in rows[number]["channels"] for number in range(3730, 4001))
