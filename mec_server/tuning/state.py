"""A study's complete state, from which it can resume. Field aliases are the stored JSON keys."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import Field

from mec_core.job.config import Job
from mec_core.privacy.accounting import Charge
from mec_server.tuning.config import AUTOMATIC_METRIC, StudyConfig
from mec_server.tuning.pareto import compute_pareto_front

# "stopped": not promoted, or aborted with a usable model. "excluded": violates the study's
# settings or limits.
TrialStatus = Literal["running", "paused", "stopped", "done", "failed", "excluded"]
RunStatus = Literal["running", "stopped", "done", "failed"]

DEFAULT_TRIAL_RUNG = -1  # the default trial is outside the rungs, until it becomes a finalist


@dataclass(frozen=True)
class TrialScore:
    round: int
    metrics: dict[str, float]
    # Entry (i, j) is the first objective with device folds i and j omitted; see `ranking`.
    leave_out_matrix: Annotated[list[list[float]], Field(alias="views")]
    example_count: int = (
        0  # effective, for the first objective; 0 in a score from an earlier release
    )


@dataclass
class Trial:
    number: int  # from 1
    family: str
    params: dict[str, Any]
    job: Job | None = None
    status: Annotated[TrialStatus, Field(alias="state")] = "paused"
    reason: str = ""  # why it failed, or was excluded or aborted
    rounds: int = 0  # completed so far
    rung: int = 0  # the highest that it has been promoted to
    parent: int | None = None  # for a cooldown trial, the trial whose checkpoint it continues
    interruptions: int = 0  # consecutive
    relative_cost: Annotated[float, Field(alias="work")] = 0  # of one round, within its family
    scores: list[TrialScore] = field(default_factory=list)
    costs: dict[str, float] = field(default_factory=dict)
    # The objective values that the sampler observes.
    first_rung_values: Annotated[dict[str, float], Field(alias="first_values")] = field(
        default_factory=dict
    )

    @property
    def is_infeasible(self) -> bool:
        return self.status in ("failed", "excluded")

    @property
    def has_model(self) -> bool:
        return bool(self.scores) and not self.is_infeasible

    @property
    def values(self) -> dict[str, float]:
        """The latest metrics and the costs."""
        return (self.scores[-1].metrics if self.scores else {}) | self.costs


@dataclass(frozen=True)
class LocalBaseline:
    """The result of one device training the chosen model on its own (AutoFL, section 5.2).

    The scores are the first objective on the device's held-out data; None in a protected study.
    """

    device: str
    seconds: float
    cpu_seconds: float
    memory_mib: float
    local_score: Annotated[float | None, Field(alias="alone")]
    federated_score: Annotated[float | None, Field(alias="together")]


@dataclass
class StudyState:
    config: Annotated[StudyConfig, Field(alias="study")]
    # Identifies the simulated devices and their data. Empty on a real fleet.
    simulation_fingerprint: Annotated[str, Field(alias="simulation")] = ""
    status: Annotated[RunStatus, Field(alias="state")] = "running"
    detail: str = ""  # the current activity, or the cause of failure
    metric: str = ""  # the first objective; empty until the study is initialised
    rung: int = 0
    trials: list[Trial] = field(default_factory=list)
    # Family -> the reason for its exclusion.
    excluded_families: Annotated[dict[str, str], Field(alias="left_out")] = field(
        default_factory=dict
    )
    # The devices that took part in initialisation.
    device_names: Annotated[list[str], Field(alias="roster")] = field(default_factory=list)
    # Device -> its accepted updates minus its rejected updates.
    acceptance_balance: Annotated[dict[str, int], Field(alias="standing")] = field(
        default_factory=dict
    )
    rounds_spent: int = 0
    seconds_spent: float = 0
    charges: list[Charge] = field(default_factory=list)
    epsilon: float | None = None
    chosen_trial: Annotated[int | None, Field(alias="chosen")] = None
    test_metrics: Annotated[dict[str, float] | None, Field(alias="test")] = None
    test_quality: dict[str, Any] = field(default_factory=dict)  # as `RoundReport.quality`
    baselines: list[LocalBaseline] | None = None
    deployment_request_id: str = ""
    data_traits: list[str] = field(default_factory=list)  # select the default space's presets
    default_trial: int | None = None  # the number of the trial that trains the default job

    @property
    def objectives(self) -> list[str]:
        """The configured objectives, with "score" resolved once the metric is known."""
        names = (
            self.metric if name == AUTOMATIC_METRIC and self.metric else name
            for name in self.config.objectives
        )
        return list(dict.fromkeys(names))

    def compute_front(self) -> list[int]:
        """Return the numbers of the trials on the Pareto front.

        The chosen trial is always the first, since it won the more robust pairwise comparison.
        """
        objectives = self.objectives
        points = {
            trial.number: trial.values
            for trial in self.trials
            if trial.has_model and trial.values.keys() >= set(objectives)
        }
        front = compute_pareto_front(points, objectives, self.config.tolerance)
        if self.chosen_trial is None:
            return front
        return list(dict.fromkeys([self.chosen_trial, *front]))

    def is_default_job(self, trial: Trial) -> bool:
        """Return whether `trial` is the default trial or its cooldown."""
        return (trial.parent or trial.number) == self.default_trial

    def get_trial(self, number: int) -> Trial:
        return self.trials[number - 1]
