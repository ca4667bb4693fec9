"""Federated learning for real edge testbeds: the operator's commands and Python API."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mec_core.errors import MecflError

if TYPE_CHECKING:
    from mecfl.client import Client
    from mecfl.experiments.comparison import Comparison
    from mecfl.simulator.result import SimulationResult

__all__ = ["Client", "MecflError", "compare", "simulate", "tune"]


def __getattr__(name: str) -> Any:
    if name != "Client":
        raise AttributeError(f"module 'mecfl' has no attribute {name!r}")
    from mecfl.client import Client  # imported late: gRPC is slow to load

    return Client


def simulate(*, workers: int | None = None, **options: Any) -> "SimulationResult":
    """Simulate a federation. Takes `mecfl simulate`'s options and any job key."""
    from mecfl.export import validate_export_path
    from mecfl.simulator.run import run_scenario  # imported late: torch is slow to load
    from mecfl.simulator.scenario import Scenario

    if export_path := options.pop("export", None):
        validate_export_path(Path(export_path))
    result = run_scenario(Scenario.from_options(options), workers)
    if export_path:
        result.export(export_path)
    return result


def compare(
    *,
    defence: str | Iterable[str] = (),
    attack: str | Iterable[str] = (),
    attackers: float | Iterable[float] = (),
    seed: int | Iterable[int] = (),
    out: str | Path = "comparison",
    workers: int | None = None,
    scheduler: str | None = None,
    **options: Any,
) -> "Comparison":
    """Simulate a grid, as `mecfl compare` does. Other options are those of `simulate`.

    A failed cell raises no exception; it is listed in the result's `failures`.
    """
    from mecfl.experiments.grid import build_cells
    from mecfl.experiments.run_grid import run_grid
    from mecfl.simulator.scenario import Scenario

    scenario = Scenario.from_options(options)
    cells = build_cells(scenario, *map(_convert_to_list, (defence, attack, attackers, seed)))
    return run_grid(scenario, cells, Path(out), workers, scheduler)


def tune(
    *, out: str | Path | None = None, scheduler: str | None = None, **options: Any
) -> dict[str, Any]:
    """Search on simulated devices. Takes `simulate`'s options and any key of a study.

    Returns what `mecfl tune --json` prints.
    """
    from mecfl.experiments.simulated_study import run_study_from_options

    return run_study_from_options(options, Path(out) if out else None, scheduler)


def _convert_to_list(axis: Any) -> list[Any]:
    return list(axis) if isinstance(axis, Iterable) and not isinstance(axis, str) else [axis]
