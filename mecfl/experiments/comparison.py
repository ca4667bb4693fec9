"""The outcomes of a grid, with the groupings that tables and plots need."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from mecfl.experiments.cell_result import SCORE_NAMES, CellFailure, CellOutcome, CellResult
from mecfl.experiments.grid import NO_ATTACK, GridCell


class AttackSetting(NamedTuple):
    attack: str
    attacker_fraction: float

    @classmethod
    def from_cell(cls, cell: GridCell) -> "AttackSetting":
        return cls(cell.attack, cell.attackers)

    def __str__(self) -> str:
        if self.attack == NO_ATTACK:
            return "no attack"
        return f"{self.attack}, {100 * self.attacker_fraction:g}%"


@dataclass(frozen=True)
class Comparison:
    outcomes: Mapping[GridCell, CellOutcome]  # in the grid's order
    output_directory: Path
    simulation_count: int  # run by this call; the other cells were cached or duplicates

    @property
    def defences(self) -> list[str]:
        return list(dict.fromkeys(cell.defence for cell in self.outcomes))

    @property
    def attack_settings(self) -> list[AttackSetting]:
        return list(dict.fromkeys(map(AttackSetting.from_cell, self.outcomes)))

    @property
    def seeds(self) -> list[int]:
        return list(dict.fromkeys(cell.seed for cell in self.outcomes))

    @property
    def failures(self) -> dict[GridCell, str]:
        """The error message of each failed cell."""
        return {
            cell: outcome.reason
            for cell, outcome in self.outcomes.items()
            if isinstance(outcome, CellFailure)
        }

    def get_results(self, defence: str, setting: AttackSetting) -> list[CellResult]:
        """Return the result of each seed that did not fail."""
        outcomes = (self.outcomes[GridCell(defence, *setting, seed)] for seed in self.seeds)
        return [outcome for outcome in outcomes if isinstance(outcome, CellResult)]

    def rows(self) -> list[dict[str, Any]]:
        """Return a flat record for each cell. All have the same keys, to suit a data frame."""
        empty_row = dict.fromkeys([*SCORE_NAMES, "model_digest", "error"])
        return [
            vars(cell) | empty_row | {"error": outcome.reason}
            if isinstance(outcome, CellFailure)
            else vars(cell) | empty_row | outcome.scores | {"model_digest": outcome.model_digest}
            for cell, outcome in self.outcomes.items()
        ]
