"""The cells of a comparison grid, and the cache keys that identify their simulations."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cache
from importlib.resources import files
from itertools import product
from pathlib import Path
from typing import Any

import xxhash

from mec_core.errors import ConfigError
from mecfl.simulator.attacks.adversary import Adversary
from mecfl.simulator.environment import build_scenario_job, generate_device_names
from mecfl.simulator.local_code import convert_to_reference, find_local_code, get_reference_path
from mecfl.simulator.scenario import Scenario

NO_ATTACK = "none"
DEFAULT_DEFENCES = ("rafl", "fedavg", "geometric-median", "krum")  # as in RAFL's Fig. 5
DEFAULT_ATTACKS = (NO_ATTACK, "sign-flip", "gaussian", "alie", "zero-gradient")


@dataclass(frozen=True)
class GridCell:
    """One point of a grid. Each field overrides the `Scenario` field of the same name."""

    defence: str
    attack: str
    attackers: float
    seed: int

    def apply_to(self, scenario: Scenario) -> Scenario:
        return replace(scenario, **vars(self))


def build_cells(
    scenario: Scenario,
    defences: Sequence[str] = (),
    attacks: Sequence[str] = (),
    attacker_fractions: Sequence[float] = (),
    seeds: Sequence[int] = (),
) -> list[GridCell]:
    """Return the product of the axes. An empty axis takes its default.

    Cells with no attack or with an attacker fraction of 0 are merged.
    """
    defences, attacks = (
        [name if isinstance(name, str) else convert_to_reference(name) for name in axis]
        for axis in (defences, attacks)
    )
    attack_settings = [
        (attack, fraction) if fraction and attack != NO_ATTACK else (NO_ATTACK, 0.0)
        for attack in attacks or DEFAULT_ATTACKS
        for fraction in attacker_fractions or [scenario.attackers]
    ]
    seeds = seeds or [build_scenario_job(scenario)[0].seed]
    points = product(attack_settings, defences or DEFAULT_DEFENCES, seeds)
    cells = (GridCell(defence, *setting, seed) for setting, defence, seed in points)
    return list(dict.fromkeys(cells))


def resolve_scenario_paths(scenario: Scenario) -> Scenario:
    """Make the data paths absolute and inline the job file, for a worker in another directory."""
    job, _ = build_scenario_job(scenario)
    option_names = {option.name for option in fields(scenario) if option.metadata.get("job_key")}
    job_keys = job.model_dump(exclude_unset=True)
    job_keys |= {key: convert_to_reference(v) for key, v in find_local_code(scenario).items()}
    return replace(
        scenario,
        data=[path.absolute() for path in scenario.data or []],
        test_data=scenario.test_data and scenario.test_data.absolute(),
        job_file=None,
        more_job_keys={key: value for key, value in job_keys.items() if key not in option_names},
        **{key: value for key, value in job_keys.items() if key in option_names},
    )


def compute_cache_keys(scenario: Scenario, cells: Iterable[GridCell]) -> Mapping[GridCell, str]:
    """Hash all that each cell's outcome depends on: options, job, data, attack and source code.

    This also rejects an unknown defence or attack before any simulation runs.
    """
    shared_inputs = {
        "data": [_hash_contents(path) for path in scenario.data or []],
        "test_data": scenario.test_data and _hash_contents(scenario.test_data),
        "code": _hash_source_code(),
    }
    key_by_cell = {}
    for cell in cells:
        inputs = [shared_inputs, _collect_settings(cell.apply_to(scenario))]
        key_by_cell[cell] = xxhash.xxh3_128_hexdigest(json.dumps(inputs, default=str).encode())
    return key_by_cell


def _collect_settings(scenario: Scenario) -> dict[str, Any]:
    job, defence = build_scenario_job(scenario)
    adversary = Adversary.from_scenario(scenario, generate_device_names(scenario), job.seed)
    attack = scenario.attack if adversary.attackers and scenario.attack else NO_ATTACK
    code_paths = map(get_reference_path, (attack, scenario.defence, scenario.model))
    return {option.name: getattr(scenario, option.name) for option in fields(scenario)} | {
        "more_job_keys": job.model_dump(mode="json"),
        "defence": defence,
        "attack": attack,
        "local_code": [_hash_contents(path) for path in code_paths if path],
        # Fractions that round to the same number of devices give the same simulation.
        "attackers": len(adversary.attackers),
    }


@cache
def _hash_source_code() -> list[str]:
    packages = ("mec_core", "edge_agent", "mec_server", "mecfl.simulator")
    return [_hash_contents(Path(str(files(package))), "*.py") for package in packages]


def _hash_contents(path: Path, pattern: str = "*") -> str:
    """Hash a file, or the names and contents of a directory's files that match `pattern`."""
    if not path.exists():
        raise ConfigError(f"{path} does not exist; check the path")
    digest = xxhash.xxh3_128()
    for file in filter(Path.is_file, sorted(path.rglob(pattern)) if path.is_dir() else [path]):
        digest.update(bytes(file.relative_to(path)) + b"\0")
        with file.open("rb") as stream:
            while chunk := stream.read(1 << 20):
                digest.update(chunk)
    return digest.hexdigest()
