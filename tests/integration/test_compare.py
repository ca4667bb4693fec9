import csv
import json
import signal
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import typer
from typer.testing import CliRunner

import mecfl
from mec_core.errors import MecflError
from mecfl.commands.compare import compare
from mecfl.experiments import executors as workers
from mecfl.experiments.cell_result import SCORE_NAMES, CellFailure, CellResult, UpdateRank
from mecfl.experiments.comparison import Comparison
from mecfl.experiments.comparison_plots import plot_accuracy, plot_ranks
from mecfl.experiments.comparison_tables import format_csv, format_markdown
from mecfl.experiments.grid import GridCell

SMALL_SCENARIO = {"data": "blobs.npz", "devices": 5, "rounds": 2, "model": "logistic"}
ATTACK_SOURCE = """
import os, pathlib, signal

def flip(own, honest, round, rng):
    return -own

def fail(own, honest, round, rng):
    raise RuntimeError("attack failed")

def die_once(own, honest, round, rng):
    if not pathlib.Path("died").exists():
        pathlib.Path("died").touch()
        os.kill(os.getpid(), signal.SIGKILL)
    return own

def die(own, honest, round, rng):
    os._exit(1)
"""


def write_blobs(seed):
    labels = np.arange(200) % 2
    noise = np.random.default_rng(seed).normal(size=(200, 4))
    np.savez("blobs.npz", x=(noise + 2 * labels[:, None]).astype(np.float32), y=labels)


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_blobs(0)
    Path("attacks.py").write_text(ATTACK_SOURCE)


@pytest.fixture
def compare_small(monkeypatch):
    """`mecfl.compare` on a small scenario, without the plots, which would dominate its time."""
    monkeypatch.setattr("mecfl.experiments.run_grid.plot_accuracy", lambda comparison: None)
    monkeypatch.setattr("mecfl.experiments.run_grid.plot_ranks", lambda comparison: None)
    defaults = SMALL_SCENARIO | {"defence": "fedavg", "attack": "sign-flip", "workers": 1}
    return lambda **options: mecfl.compare(**defaults | options)


def invoke_compare(*arguments):
    app = typer.Typer()
    app.command()(compare)
    options = [f"--{key}={value}" for key, value in SMALL_SCENARIO.items()]
    return CliRunner().invoke(app, [*options, "--workers=1", *arguments])


def make_result(accuracy, ranks=()):
    scores = dict.fromkeys(SCORE_NAMES) | {"accuracy": accuracy}
    return CellResult(scores=scores, model_digest="0", curve={1: 0.1, 2: accuracy}, ranks=ranks)


def test_cell_equals_simulation_with_same_options(compare_small):
    Path("job.toml").write_text('name = "blobs"\nbeta = 0.5\nepochs = 2\nseed = 7')
    (row,) = compare_small(defence="median", job_file="job.toml").rows()
    simulation = mecfl.simulate(
        **SMALL_SCENARIO, defence="median", attack="sign-flip", job_file="job.toml"
    )
    assert (row["seed"], row["model_digest"]) == (7, simulation.model_digest)


def test_equivalent_cells_run_once(compare_small):
    comparison = compare_small(
        attack=["none", "sign-flip", "gaussian"], attackers=[0, 0.01, 0.4, 0.41]
    )
    assert len(comparison.outcomes) == 7
    assert comparison.simulation_count == 3


def test_extended_grid_runs_only_new_cells(compare_small):
    first, repeated, larger = compare_small(), compare_small(), compare_small(seed=[0, 1, 2])
    assert (first.simulation_count, repeated.simulation_count, larger.simulation_count) == (1, 0, 2)
    assert repeated.rows() == first.rows()


@pytest.mark.parametrize(
    "change",
    [
        lambda: write_blobs(1),
        lambda: Path("job.toml").write_text("beta = 0.9"),
        lambda: Path("attacks.py").write_text(ATTACK_SOURCE.replace("-own", "-2 * own")),
        lambda: next(Path("comparison/cells").iterdir()).write_text('{"version": 1, "sco'),
    ],
    ids=["data", "job file", "attack file", "corrupt cell"],
)
def test_changed_input_invalidates_cached_cell(compare_small, change):
    Path("job.toml").write_text("beta = 0.5")
    options = {"attack": "attacks.py:flip", "job_file": "job.toml"}
    assert not compare_small(**options).failures
    change()
    assert compare_small(**options).simulation_count == 1


def test_changed_option_invalidates_cached_cell(compare_small):
    compare_small()
    assert compare_small(partition="shards:1").simulation_count == 1


def test_grid_resumes_after_sigkill(compare_small):
    options = SMALL_SCENARIO | {
        "defence": "fedavg",
        "attack": ["none", "attacks.py:die_once"],
        "workers": 1,
    }
    killed = subprocess.run([sys.executable, "-c", f"import mecfl; mecfl.compare(**{options})"])
    assert killed.returncode == -signal.SIGKILL
    resumed = compare_small(**options)
    assert (resumed.simulation_count, resumed.failures) == (1, {})


def test_failed_cell_is_reported_and_retried(compare_small):
    comparison = compare_small(attack=["attacks.py:fail", "sign-flip"])
    (reason,) = comparison.failures.values()
    assert "attack failed" in reason
    assert [row["accuracy"] is None for row in comparison.rows()] == [True, False]
    assert "attack failed" in Path("comparison/table.md").read_text()
    assert compare_small(attack=["attacks.py:fail", "sign-flip"]).simulation_count == 1


@pytest.mark.system  # three pools start, and each loads torch
def test_worker_crash_fails_only_its_cell(compare_small):
    comparison = compare_small(attack=["attacks.py:die", "sign-flip", "attacks.py:flip"], workers=2)
    assert [cell.attack for cell in comparison.failures] == ["attacks.py:die"]


def test_dask_and_local_digests_match(compare_small):
    from distributed import LocalCluster

    loopback = {"host": "127.0.0.1", "protocol": "tcp://", "dashboard_address": "127.0.0.1:0"}
    one_worker = {"n_workers": 1, "threads_per_worker": 1, "processes": False}
    with LocalCluster(**loopback, **one_worker, scheduler_kwargs={"dashboard": False}) as cluster:
        remote = compare_small(
            seed=[0, 1], out="remote", workers=None, scheduler=cluster.scheduler_address
        )
    digests = [
        [row["model_digest"] for row in c.rows()] for c in (remote, compare_small(seed=[0, 1]))
    ]
    assert digests[0] == digests[1]


def test_malformed_scheduler_address_raises_with_remedy(compare_small):
    with pytest.raises(MecflError, match="tcp://HOST:PORT"):
        compare_small(workers=None, scheduler="unknown://127.0.0.1:1")


def test_unreachable_scheduler_raises(compare_small, monkeypatch):
    monkeypatch.setattr(workers, "CONNECT_TIMEOUT_SECONDS", 0.1)
    with (
        socket.socket() as closed_port,
        pytest.raises(MecflError, match="cannot connect to a Dask scheduler"),
    ):
        closed_port.bind(("127.0.0.1", 0))
        compare_small(workers=None, scheduler=f"tcp://127.0.0.1:{closed_port.getsockname()[1]}")


@pytest.mark.parametrize(
    ("options", "expected_text"),
    [
        ({"defence": ["fedavg", "crum"]}, "crum"),
        ({"attack": ["none", "sine-flip"]}, "sine-flip"),
        ({"attackers": [0.1, 40]}, "40"),
        ({"data": "absent.npz"}, "absent.npz"),
        ({"workers": 0}, "--workers"),
    ],
)
def test_invalid_option_is_rejected_before_any_simulation(compare_small, options, expected_text):
    with pytest.raises(MecflError, match=expected_text):
        compare_small(**options)
    assert not Path("comparison").exists()


def test_command_prints_json_and_writes_tables_and_plots():
    invocation = invoke_compare(
        "--defence=rafl,none", "--attack=sign-flip", "--seed=0", "--seed=1", "--json"
    )
    cells = json.loads(invocation.stdout)["cells"]
    assert [(c["defence"], c["seed"]) for c in cells] == [
        (defence, seed) for defence in ("rafl", "none") for seed in (0, 1)
    ]
    assert "4/4" in invocation.stderr
    with Path("comparison/table.csv").open() as table:
        assert [float(r["accuracy"]) for r in csv.DictReader(table)] == [
            cell["accuracy"] for cell in cells
        ]
    assert Path("comparison/accuracy.png").read_bytes().startswith(b"\x89PNG")


def test_command_fails_if_any_cell_fails():
    assert "1 of 1 cells failed" in str(
        invoke_compare("--defence=none", "--attack=attacks.py:fail").exception
    )
    assert "--seed takes numbers" in str(invoke_compare("--seed=one").exception)


def test_command_module_does_not_import_numpy():
    code = "import sys, mecfl.commands.compare; sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_table_averages_seeds_and_counts_failures():
    outcomes = [make_result(0.8), make_result(0.9), CellFailure("no")]
    cells = {GridCell("rafl", "alie", 0.4, seed): outcome for seed, outcome in enumerate(outcomes)}
    assert "| alie, 40% | 85.0 ± 7.1 (1 failed) |" in format_markdown(Comparison(cells, Path(), 0))


def test_user_text_is_escaped_in_markdown_csv_and_plots():
    attack = "=a|<b>$\\x$.py:f"
    cells = {
        GridCell("rafl", attack, 0.1, 0): make_result(0.5),
        GridCell("rafl", attack, 0.1, 1): CellFailure("@SUM(1) [a](b)"),
    }
    comparison = Comparison(cells, Path(), 0)
    assert r"| =a\|\<b\>\$\\x\$.py:f, 10% |" in format_markdown(comparison)
    assert r"\[a\](b)" in format_markdown(comparison)
    row = list(csv.DictReader(format_csv(comparison).splitlines()))[1]
    assert (row["attack"], row["error"]) == (f"'{attack}", "'@SUM(1) [a](b)")
    plot_accuracy(comparison).draw_without_rendering()


def test_series_are_distinguishable_without_colour():
    ranks = [
        UpdateRank(mean=malicious, spread=accepted, malicious=malicious, accepted=accepted)
        for malicious in (False, True)
        for accepted in (False, True)
    ]
    cells = {GridCell(f"rule-{n}", "alie", 0.4, 0): make_result(0.5, ranks) for n in range(12)}
    comparison = Comparison(cells, Path(), 0)
    curves, points = (draw(comparison).axes[0].lines for draw in (plot_accuracy, plot_ranks))
    assert len({line.get_marker() for line in curves}) == 12
    assert len({(line.get_marker(), line.get_mfc() == "none") for line in points}) == 4
    assert {line.get_label(): line.get_xydata().tolist() for line in points} == {
        "honest, accepted": [[0, 1]],
        "honest, rejected": [[0, 0]],
        "malicious, accepted": [[1, 1]],
        "malicious, rejected": [[1, 0]],
    }
