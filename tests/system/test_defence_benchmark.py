"""The defence's benchmark on its quick subset, whose data is generated."""

import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.system

# The cells of seed 1 that miss a criterion, as (workload, attack). No other cell may.
KNOWN_MISSES = {
    ("generated-skew", "label-flip"),
    *(
        ("generated-sensors", attack)
        for attack in ("sign-flip", "label-flip", "ipm", "zero-gradient", "min-max")
    ),
    # These reach the oracle's score, and the undefended model is better still.
    *(("generated-sensors", attack) for attack in ("noisy-mimic", "gaussian", "mimic")),
}


def test_the_quick_subset_has_no_new_miss_and_resumes(tmp_path):
    command = [sys.executable, "-m", "benchmarks.quality.defence", "--seed", "1"]

    def run_benchmark():
        root = Path(__file__).parents[2]
        return subprocess.check_output([*command, "--store", tmp_path], cwd=root, text=True)

    output = run_benchmark()
    assert "50 of 50 cells" in output
    missed_cells = [
        line.partition(":")[0].split() for line in output.splitlines() if "MISSED" in line
    ]
    assert {(workload, attack) for workload, _, _, attack, *_ in missed_cells} <= KNOWN_MISSES, (
        output
    )

    stored_runs = {path: path.read_text() for path in tmp_path.glob("*.jsonl")}
    assert run_benchmark() == output
    assert {path: path.read_text() for path in tmp_path.glob("*.jsonl")} == stored_runs
