"""A study's configuration. `docs/tuning.md` describes each key."""

import math
from collections.abc import Mapping
from functools import cached_property
from typing import Annotated, Any, Literal

import xxhash
from pydantic import Field, model_validator

from mec_core.base_model import FrozenModel
from mec_core.errors import ConfigError, MecflError
from mec_core.job.config import Job, Name
from mec_core.job.privacy_rules import DEVICE_LEVEL_PRIVACY_MODES
from mec_core.tasks.registry import get_task
from mec_core.toml_file import describe_unknown_key
from mec_core.validation import DEFAULT_CLUSTER
from mec_server.tuning.search_space import SearchSpace

AUTOMATIC_METRIC = "score"  # replaced by the metric that the task chooses for the data
ERROR_METRICS = (  # lower is better
    *("loss", "rmse", "mae", "false_alarm_rate"),
    *("scaled_mse", "scaled_mae", "baseline_scaled_mse", "baseline_scaled_mae"),
)
CUMULATIVE_COSTS = "cpu_seconds", "device_seconds", "seconds", "traffic_mib", "server_cpu_seconds"
PEAK_COSTS = "memory_mib", "server_memory_mib", "latency_ms", "model_kib"
COSTS = CUMULATIVE_COSTS + PEAK_COSTS

DEFAULT_ROUND_BUDGET = 500
DEFAULT_PRIVATE_ROUND_BUDGET = 100  # at a fixed ε, more rounds need more noise in each
MAX_ROUND_BUDGET = 1_000_000
MAX_TRIAL_BUDGET = 1000
MAX_NAME_BYTES = 58  # a trial's job name adds the trial number
_UNSUPPORTED_JOB_KEYS = (
    "auto_cluster",
    "start_from",
    "cooldown",
    "evaluate_every",
    "study",
    "retrain_every",
    "min_round_interval",
)


def is_maximised(objective: str) -> bool:
    return objective not in ERROR_METRICS + COSTS


class StudyConfig(FrozenModel):
    name: Annotated[Name, Field(pattern="^[^/]*$")] = "study"
    cluster: Name = DEFAULT_CLUSTER
    budget_rounds: int | None = Field(default=None, ge=4, le=MAX_ROUND_BUDGET)
    budget_trials: int | None = Field(default=None, ge=1, le=MAX_TRIAL_BUDGET)
    budget_minutes: float | None = Field(default=None, gt=0, le=1e6)
    objectives: tuple[str, ...] = Field(
        default=(AUTOMATIC_METRIC, "cpu_seconds", "memory_mib"), min_length=1, max_length=6
    )
    tolerance: float = Field(default=0.1, ge=0, lt=1)
    limits: dict[str, Annotated[float, Field(gt=0)]] = Field(default_factory=dict)
    sampler: Literal["tpe", "random"] = "tpe"
    halving: bool = True
    space: dict[str, Any] = Field(default_factory=dict)
    fixed: dict[str, Any] = Field(default_factory=dict)  # job keys shared by all trials

    @classmethod
    def from_keys(cls, keys: Mapping[str, Any], origin: str) -> "StudyConfig":
        """Parse a study file's top level, which mixes study keys and job keys."""
        study_keys = cls.model_fields.keys() - {"fixed"}
        if unknown := sorted(keys.keys() - study_keys - Job.model_fields.keys()):
            known = [*study_keys, *Job.model_fields]
            raise ConfigError(f"{origin}: {describe_unknown_key(unknown[0], known)}")
        fixed = {key: value for key, value in sorted(keys.items()) if key not in study_keys}
        study_values = {key: keys[key] for key in study_keys & keys.keys()}
        return cls.parse(study_values | {"fixed": fixed}, origin)

    @model_validator(mode="after")
    def _validate_study(self) -> "StudyConfig":
        if (name_bytes := len(self.name.encode())) > MAX_NAME_BYTES:
            raise ValueError(f"name has {name_bytes} bytes; shorten it to {MAX_NAME_BYTES}")
        if unsupported := [key for key in _UNSUPPORTED_JOB_KEYS if key in self.fixed]:
            raise ValueError(f"{unsupported[0]} is not supported in a study; remove it")
        if self.fixed.get("schedule") == "async":
            raise ValueError('schedule = "async" is not supported in a study; remove it')
        if (privacy := self.fixed.get("privacy")) in DEVICE_LEVEL_PRIVACY_MODES:
            raise ValueError(
                f'privacy = "{privacy}" releases no score by which to compare trials; '
                'use privacy = "record"'
            )
        try:
            job = Job.parse(self.fixed | {"name": self.name, "model": "linear"}, "")
            SearchSpace(self.space, self.fixed)
        except MecflError as error:
            raise ValueError(str(error).removeprefix(": ")) from None
        if not job.holdout:
            raise ValueError("holdout = 0 leaves no held-out data to score trials on; raise it")
        if not job.rounds:
            raise ValueError("rounds = 0 leaves every trial untrained; raise it")
        self._validate_objectives(job)
        return self

    def _validate_objectives(self, job: Job) -> None:
        task = get_task(job.task)
        task_metrics = task.noisy_metric_names if job.privacy_unit else task.metric_names
        if not task_metrics:
            raise ValueError(
                f'task = "{job.task}" with epsilon releases no score by which to compare trials; '
                "submit it as a job"
            )
        metrics = (AUTOMATIC_METRIC, *task_metrics)
        if self.objectives[0] not in metrics:
            raise ValueError(
                f"the first objective selects the model and must be a metric, "
                f"got {self.objectives[0]!r:.60}; use {', '.join(metrics)}"
            )
        if unknown := [name for name in self.objectives if name not in metrics + COSTS]:
            raise ValueError(
                f"unknown objective {unknown[0]!r:.60}; use {', '.join(metrics + COSTS)}"
            )
        if unknown := [name for name in self.limits if name not in COSTS]:
            raise ValueError(f"limits: {describe_unknown_key(unknown[0], COSTS)}")

    @cached_property
    def id(self) -> str:
        """A hash of the configuration. It is stored in jobs and ledgers, so it must be stable."""
        return xxhash.xxh3_64_hexdigest(self.to_json())

    @cached_property
    def initialisation_job(self) -> Job:
        """The job that determines the schema of all trials. It is never trained."""
        return self.build_trial_job(self.fixed | {"model": "linear", "rounds": 0}, 0)

    @property
    def has_default_trial(self) -> bool:
        """Whether the study first trains the default job.

        That job may lie outside a study's own `space`. With `epsilon`, it would spend a large part
        of the privacy budget, and the scores are too noisy to compare it by.
        """
        return self.halving and not self.space and not self.initialisation_job.privacy_unit

    def build_trial_job(
        self, job_keys: Mapping[str, Any], trial_number: int, seed: int | None = None
    ) -> Job:
        """Build a trial's job. Its seed is unique, so devices can tell trials' rounds apart."""
        trial_keys = {
            "name": f"{self.name}-{trial_number}",
            "cluster": self.cluster,
            "evaluate_every": 0,
            "study": f"{self.name} {self.id}",
            "seed": (self.base_seed + trial_number) % 2**63 if seed is None else seed,
        }
        return Job.parse({**job_keys, **trial_keys}, f"trial {trial_number}")

    @property
    def base_seed(self) -> int:
        return int(self.fixed.get("seed", 0)) * (MAX_TRIAL_BUDGET * 10)

    @property
    def total_rounds(self) -> int:
        """The round budget of all trials together."""
        if self.budget_rounds:
            return self.budget_rounds
        if self.budget_trials:
            return max(12 * self.budget_trials, 50)
        if self.fixed.get("epsilon"):
            return DEFAULT_PRIVATE_ROUND_BUDGET
        return 10_000 if self.budget_minutes else DEFAULT_ROUND_BUDGET

    @property
    def max_rounds_per_trial(self) -> int:
        return int(self.fixed.get("rounds", self.total_rounds))

    @property
    def total_seconds(self) -> float:
        return 60 * (self.budget_minutes or math.inf)

    @property
    def peak_limits(self) -> dict[str, float]:
        """The limits on costs that do not accumulate over rounds."""
        return {cost: limit for cost, limit in self.limits.items() if cost in PEAK_COSTS}
