"""The result of one grid cell, small enough to return from a worker and to cache as JSON."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

from mec_core.base_model import FrozenModel
from mec_core.errors import MecflError
from mec_core.system.state_files import read_state_file, write_state_file
from mec_core.validation import sanitise_text
from mec_server.rounds.report import RoundReport
from mecfl.simulator.attacks.adversary import Adversary
from mecfl.simulator.environment import build_environment
from mecfl.simulator.run import run_simulation
from mecfl.simulator.scenario import Scenario

FORMAT_VERSION = 1
SCORE_NAMES = (
    "accuracy",
    "personal_accuracy",
    "false_positive_rate",
    "true_positive_rate",
    "backdoor_success",
    "seconds_per_round",
    "bytes_per_round",
    "epsilon",
)


class UpdateRank(FrozenModel):
    """One update's statistics in RAFL's rank check, and the verdict on it."""

    mean: float
    spread: float
    malicious: bool
    accepted: bool


class CellResult(FrozenModel):
    scores: dict[str, float | None]
    model_digest: str
    curve: dict[int, float]  # round -> test accuracy
    ranks: list[UpdateRank]

    def save(self, path: Path) -> None:
        write_state_file(path, FORMAT_VERSION, self.model_dump(mode="json"))

    @classmethod
    def load(cls, path: Path) -> "CellResult | None":
        """Return None if the file is missing or corrupt, so that the cell runs again."""
        try:
            return cls.parse(read_state_file(path, FORMAT_VERSION), str(path))
        except (FileNotFoundError, MecflError):
            return None


@dataclass(frozen=True)
class CellFailure:
    reason: str

    @classmethod
    def from_error(cls, error: BaseException) -> "CellFailure":
        prefix = "" if isinstance(error, MecflError) else f"{type(error).__name__}: "
        return cls(sanitise_text(f"{prefix}{error}"))


CellOutcome: TypeAlias = CellResult | CellFailure


def simulate_cell(scenario: Scenario) -> CellOutcome:
    """Run one simulation. Errors are returned, not raised."""
    try:
        environment = build_environment(scenario)
        result = run_simulation(environment, worker_count=1)  # the grid divides the cores
        return CellResult(
            scores={name: getattr(result, name) for name in SCORE_NAMES},
            model_digest=result.model_digest,
            curve=dict(result.curve),
            ranks=_extract_ranks(result.history, environment.adversary),
        )
    except (Exception, SystemExit) as error:  # a user's attack may raise anything
        return CellFailure.from_error(error)


def _extract_ranks(history: Sequence[RoundReport], adversary: Adversary) -> list[UpdateRank]:
    """Return the ranks of the last round in which a malicious update was ranked, if any."""
    for report in reversed(history):
        ranks = [
            UpdateRank(
                mean=verdict.signals["rank_mean"],
                spread=verdict.signals["rank_spread"],
                malicious=adversary.is_malicious(name, report.round),
                accepted=verdict.accepted,
            )
            for name, verdict in report.verdicts.items()
            if {"rank_mean", "rank_spread"} <= verdict.signals.keys()
        ]
        if any(rank.malicious for rank in ranks):
            return ranks
    return []
