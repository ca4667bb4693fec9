"""A trial segment, which is the rounds between two scheduling decisions, and its result.

Both are picklable, so that a Dask worker can run a segment.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from mec_server.rounds.checkpoint import Checkpoint
from mec_server.tuning.evaluator import TrialEvaluator
from mec_server.tuning.state import TrialScore


@dataclass(frozen=True)
class TrialSegment:
    start_checkpoint: Checkpoint
    round_count: int
    evaluation_rounds: Sequence[int]  # in addition to the last round
    time_limit_seconds: float  # no round starts after this
    costs: Mapping[str, float]  # of the trial's earlier segments
    tracked_costs: frozenset[str]  # memory and latency are measured only if listed
    limits: Mapping[str, float]
    evaluator: TrialEvaluator

    @property
    def end_round(self) -> int:
        return self.start_checkpoint.round + self.round_count


@dataclass
class SegmentResult:
    end_checkpoint: Checkpoint
    costs: Mapping[str, float]  # of the trial, including this segment
    scores: list[TrialScore] = field(default_factory=list)
    # Device -> its accepted updates minus its rejected updates.
    acceptance_balance: Counter[str] = field(default_factory=Counter)
    failure: str | None = None
    limit_violation: str | None = None

    def record_round(self, checkpoint: Checkpoint) -> None:
        self.end_checkpoint = checkpoint
        for name, verdict in checkpoint.report.verdicts.items():
            self.acceptance_balance[name] += 1 if verdict.accepted else -1
