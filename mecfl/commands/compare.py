"""`mecfl compare`: a grid of simulations, as tables and plots."""

import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, TypeVar

import typer

from mec_core.errors import ConfigError, MecflError
from mecfl.commands.options import JsonOption, add_scenario_options
from mecfl.simulator.scenario import Scenario

_T = TypeVar("_T")


@add_scenario_options
def compare(
    scenario: Scenario,
    defence: Annotated[
        list[str] | None, typer.Option(help="Default: rafl,fedavg,geometric-median,krum.")
    ] = None,
    attack: Annotated[
        list[str] | None, typer.Option(help="Default: none,sign-flip,gaussian,alie,zero-gradient.")
    ] = None,
    attackers: Annotated[
        list[str] | None, typer.Option(help="Fractions of malicious devices. Default: 0.3.")
    ] = None,
    seed: Annotated[list[str] | None, typer.Option(help="Default: the job's.")] = None,
    out: Annotated[Path, typer.Option(help="Output directory.")] = Path("comparison"),
    workers: Annotated[int | None, typer.Option(help="Processes. Default: one per core.")] = None,
    scheduler: Annotated[str | None, typer.Option(help="Run on this Dask scheduler.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Simulate every defence against every attack, and write tables and plots.

    Repeat --defence, --attack, --attackers and --seed, or list their values with commas.
    Run the same command again to resume it.
    """
    from mecfl.experiments.comparison_tables import format_markdown
    from mecfl.experiments.grid import build_cells
    from mecfl.experiments.run_grid import run_grid

    cells = build_cells(
        scenario,
        defences=_parse_axis("--defence", defence, str),
        attacks=_parse_axis("--attack", attack, str),
        attacker_fractions=_parse_axis("--attackers", attackers, float),
        seeds=_parse_axis("--seed", seed, int),
    )
    comparison = run_grid(scenario, cells, out, workers, scheduler)
    if as_json:
        print(json.dumps({"cells": comparison.rows()}))
    else:
        print(format_markdown(comparison).strip())
    print(f"Tables and plots are in {out}", file=sys.stderr)
    if failures := comparison.failures:
        raise MecflError(
            f"{len(failures)} of {len(cells)} cells failed, the first with: "
            f"{next(iter(failures.values()))}; the same command retries only those"
        )


def _parse_axis(option: str, arguments: list[str] | None, convert: Callable[[str], _T]) -> list[_T]:
    """Parse a repeated option, each of whose arguments is a comma-separated list."""
    values = [value.strip() for argument in arguments or [] for value in argument.split(",")]
    try:
        return list(map(convert, values))
    except ValueError:
        example = "0,1,2" if convert is int else "0.1,0.4"
        raise ConfigError(
            f"{option} takes numbers, got {','.join(values)!r:.60}; list them as in {example}"
        ) from None
