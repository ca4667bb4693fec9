"""Execution of a grid: simulate the cells that are not cached, then write the reports."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from mec_core.errors import ConfigError
from mecfl.experiments.cell_result import CellFailure, CellOutcome, CellResult
from mecfl.experiments.comparison import Comparison
from mecfl.experiments.comparison_plots import plot_accuracy, plot_ranks
from mecfl.experiments.comparison_tables import format_csv, format_markdown
from mecfl.experiments.executors import KeyedOutcome, run_locally, run_on_dask
from mecfl.experiments.grid import (
    GridCell,
    compute_cache_keys,
    resolve_scenario_paths,
)
from mecfl.simulator.local_code import convert_to_reference
from mecfl.simulator.scenario import Scenario
from mecfl.simulator.worker_process import validate_worker_count


def run_grid(
    scenario: Scenario,
    cells: Sequence[GridCell],
    output_directory: Path,
    worker_count: int | None = None,
    scheduler_address: str | None = None,
) -> Comparison:
    """Run `cells`, caching each result as it arrives. Failures are retried by the next call."""
    validate_worker_count(worker_count)
    if worker_count is not None and scheduler_address:
        raise ConfigError("--workers and --scheduler are mutually exclusive; remove one")
    scenario = resolve_scenario_paths(scenario)
    key_by_cell = compute_cache_keys(scenario, cells)
    cache_directory = output_directory / "cells"
    cache_directory.mkdir(parents=True, exist_ok=True)
    outcomes: dict[str, CellOutcome] = {
        key: result
        for key in key_by_cell.values()
        if (result := CellResult.load(cache_directory / f"{key}.json"))
    }
    pending = {
        key: _build_worker_scenario(cell, scenario)
        for cell, key in key_by_cell.items()
        if key not in outcomes
    }
    finished = _run_scenarios(pending, worker_count, scheduler_address)
    for key, outcome in _show_progress(finished, len(outcomes), len(pending)):
        outcomes[key] = outcome
        if isinstance(outcome, CellResult):
            outcome.save(cache_directory / f"{key}.json")
    outcome_by_cell = {cell: outcomes[key] for cell, key in key_by_cell.items()}
    comparison = Comparison(outcome_by_cell, output_directory, len(pending))
    _write_reports(comparison)
    return comparison


def _build_worker_scenario(cell: GridCell, scenario: Scenario) -> Scenario:
    attack, defence = convert_to_reference(cell.attack), convert_to_reference(cell.defence)
    return replace(cell, attack=attack, defence=defence).apply_to(scenario)


def _run_scenarios(
    scenarios: Mapping[str, Scenario], worker_count: int | None, scheduler_address: str | None
) -> Iterator[KeyedOutcome]:
    if not scenarios:
        return iter(())
    if scheduler_address:
        return run_on_dask(scenarios, scheduler_address)
    return run_locally(scenarios, worker_count)


def _show_progress(
    finished: Iterator[KeyedOutcome], cached_count: int, pending_count: int
) -> Iterator[KeyedOutcome]:
    """Yield from `finished`, with a progress bar on a terminal and one line each otherwise."""
    console = Console(stderr=True, markup=False, highlight=False)
    total_count = cached_count + pending_count
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    if cached_count:
        console.print(f"{cached_count} of {total_count} simulations are cached")
    with Progress(*columns, console=console, disable=not console.is_terminal) as progress:
        task_id = progress.add_task("Simulating", total=total_count, completed=cached_count)
        for finished_count, (key, outcome) in enumerate(finished, cached_count + 1):
            yield key, outcome
            progress.advance(task_id)
            position = f"{finished_count}/{total_count}"
            if isinstance(outcome, CellFailure):
                console.print(f"{position} failed: {outcome.reason}", soft_wrap=True)
            elif not console.is_terminal:
                console.print(f"{position} simulated")


def _write_reports(comparison: Comparison) -> None:
    directory = comparison.output_directory
    (directory / "table.md").write_text(format_markdown(comparison), "utf-8")
    (directory / "table.csv").write_text(format_csv(comparison), "utf-8", "backslashreplace")
    for file_name, plot in (("accuracy.png", plot_accuracy), ("ranks.png", plot_ranks)):
        if figure := plot(comparison):
            figure.savefig(directory / file_name)
        else:
            (directory / file_name).unlink(missing_ok=True)  # it would show an earlier grid
