"""The job keys and their validation. `docs/jobs.md` describes each key."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Annotated, Any, Literal, TypeAlias

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from mec_core.base_model import FrozenModel
from mec_core.data.schema import MAX_COLUMNS, Schema, Text, normalise_column_name
from mec_core.job.defence_names import validate_defence_name
from mec_core.job.durations import Duration, parse_duration
from mec_core.job.privacy_rules import (
    DEFAULT_GROUP_SIZE,
    derive_privacy_defaults,
    find_privacy_config_errors,
)
from mec_core.job.schedule_rules import find_schedule_config_errors
from mec_core.models.base import ModelFamily
from mec_core.models.registry import get_family, normalise_model
from mec_core.tasks.registry import TASKS, get_task, validate_task_name
from mec_core.tensors.compression import Compression
from mec_core.validation import DEFAULT_CLUSTER, validate_name

MAX_IMAGE_SIZE = 1024
MAX_WINDOW = 16_384  # rows, also for a forecast's horizon
DEFAULT_LEARNING_RATES = {"sgd": 0.05, "momentum": 0.01, "adam": 0.001}
# A task's defaults for these do not apply under DP-SGD, which has its own.
_DP_SGD_KEYS = ("optimiser", "learning_rate", "epochs", "server_momentum", "stride")

Name: TypeAlias = Annotated[str, AfterValidator(validate_name)]
ColumnNames: TypeAlias = Annotated[tuple[Text, ...], Field(max_length=MAX_COLUMNS)]


def _make_optional_field(default: Any, **constraints: Any) -> Any:
    """Return a field that is left out of the JSON while it has its default value."""
    return Field(default=default, exclude_if=lambda value: value == default, **constraints)


def _expand_declared_classes(declared: Any) -> Any:
    """Complete a table that has only `classes` to a `Schema` with `has_only_classes`."""
    if isinstance(declared, Mapping) and declared.keys() == {"classes"}:
        return {"shape": (1,), "mean": (), "scale": (), **declared}
    return declared


class Job(FrozenModel):
    """A validated job.

    Both ends of a connection fill in the defaults, so changing one changes the protocol.

    A hash of `to_json()` names the job's account in each device's privacy ledger. A new key must
    therefore be declared with `_make_optional_field`.
    """

    name: Annotated[Name, Field(pattern="^[^/]*$")]  # "/" is reserved for automatic clusters
    cluster: Name = DEFAULT_CLUSTER
    model: Annotated[str, BeforeValidator(normalise_model)] = "mlp:100"
    rounds: int = Field(default=50, ge=0, le=10_000_000)  # 0 only collects data statistics
    seed: int = Field(default=0, ge=0, lt=2**63)
    start_from: str = Field(default="", max_length=4096)
    study: str = Field(default="", max_length=100)  # a study's jobs share one privacy budget

    task: Annotated[str, AfterValidator(validate_task_name)] = "classification"
    columns: ColumnNames = ()
    drop: ColumnNames = ()
    categorical: ColumnNames = ()
    image_size: int | None = Field(default=None, ge=1, le=MAX_IMAGE_SIZE)

    epochs: int = Field(default=1, ge=1, le=1000)
    batch_size: int = Field(default=32, ge=1, le=65_536)
    optimiser: Literal["sgd", "momentum", "adam"] = "sgd"
    learning_rate: float = Field(default=DEFAULT_LEARNING_RATES["sgd"], gt=0, le=100)
    cooldown: int = Field(default=0, ge=0)  # final rounds over which the learning rate decays
    momentum: float = Field(default=0.9, ge=0, lt=1)  # also Adam's β₁
    server_momentum: float = Field(default=0.0, ge=0, lt=1)
    proximal: float = Field(default=0.01, ge=0, le=1000)  # RAFL's λ, FedProx's μ
    beta: float = Field(default=1.0, gt=0, le=10)  # RAFL's β, the server learning rate
    leaf_size: int = Field(default=1, ge=1, le=1_000_000)  # scikit-learn's min_samples_leaf
    feature_share: float | None = Field(default=None, gt=0, le=1)  # scikit-learn's max_features
    holdout: float = Field(default=0.1, ge=0, le=0.9)
    evaluate_every: int = Field(default=5, ge=0)

    participation: float = Field(default=1.0, gt=0, le=1)
    selection: Literal["random", "in-turn", "by-data"] = "random"
    weighting: Literal["examples", "equal"] = "examples"
    min_devices: int = Field(default=1, ge=1)
    quorum: float = Field(default=0.5, gt=0, le=1)
    deadline: float = Field(default=600, gt=0, le=7 * 86_400)

    schedule: Literal["sync", "async"] = _make_optional_field("sync")
    buffer_size: int | None = _make_optional_field(None, ge=1, le=100_000)

    adapt_to_speed: bool = True
    merge_every: int = Field(default=1, ge=1)

    auto_cluster: bool = False
    defence: Annotated[str, AfterValidator(validate_defence_name)] = "rafl"
    assumed_attackers: float = Field(default=0.2, ge=0, lt=0.5)
    compression: Compression = "int4"

    protection: Literal["tls", "grouped", "sealed"] = "tls"
    group_size: int = Field(default=DEFAULT_GROUP_SIZE, ge=DEFAULT_GROUP_SIZE, le=1000)
    privacy: Literal["none", "record", "central", "local", "distributed"] = "none"
    epsilon: float | None = Field(default=None, ge=0.01, le=1000)
    delta: float = Field(default=1e-5, ge=1e-15, le=0.01)
    clip: float = Field(default=1.0, ge=1e-6, le=1e6)
    declared: Annotated[Schema | None, BeforeValidator(_expand_declared_classes)] = None

    split: Literal["time", "random"] | None = _make_optional_field(None)
    window: int | None = _make_optional_field(None, ge=2, le=MAX_WINDOW)
    stride: int | None = _make_optional_field(None, ge=1, le=10_000_000)
    group_by: Text | None = _make_optional_field(None)
    horizon: int | None = _make_optional_field(None, ge=1, le=MAX_WINDOW)
    targets: ColumnNames = _make_optional_field(())
    false_alarm_rate: float = _make_optional_field(0.01, ge=1e-6, le=0.5)
    backbone: str = _make_optional_field("", max_length=4096)
    class_weight: Literal["balanced"] | None = _make_optional_field(None)
    weight_decay: float = _make_optional_field(0.0, ge=0, le=100)

    deploy: Literal["auto", "manual"] = _make_optional_field("auto")
    retrain_every: Duration | None = _make_optional_field(None)
    min_round_interval: Duration | None = _make_optional_field(None)

    @model_validator(mode="before")
    @classmethod
    def _apply_derived_defaults(cls, keys: Any) -> Any:
        return _derive_defaults(keys) | keys if isinstance(keys, dict) else keys

    @model_validator(mode="after")
    def _validate_key_combinations(self) -> "Job":
        used_columns = set(map(normalise_column_name, self.columns + self.categorical))
        if conflicts := used_columns.intersection(map(normalise_column_name, self.drop)):
            raise ValueError(f"the column {min(conflicts)!r} is both used and dropped; choose one")
        get_task(self.task).validate_job(self)
        self.family.validate_job(self)
        for message in (*find_schedule_config_errors(self), *find_privacy_config_errors(self)):
            raise ValueError(message)
        return self

    @model_validator(mode="after")
    def _validate_data_dependent_keys(self) -> "Job":
        for key, value in (("split", "time"), ("class_weight", "balanced")):
            if self.privacy == "record" and getattr(self, key) == value:
                raise ValueError(
                    f'with {key} = "{value}", one record changes how other records are used, '
                    f"which voids DP-SGD; remove `{key}`"
                )
        if self.declared and self.declared.has_only_classes and self.is_protected:
            raise ValueError(
                "with `protection` or `privacy`, `declared` must be a whole schema; add shape, "
                "mean and scale"
            )
        if self.retrain_every and self.is_protected:
            raise ValueError(
                "retrain_every cannot be used with `protection` or `privacy`, because repeated "
                "sums over growing data would reveal single records; use a new job with start_from"
            )
        if self.retrain_every and not self.rounds:
            raise ValueError("retrain_every requires rounds >= 1, got 0; raise rounds")
        return self

    @model_validator(mode="after")
    def _validate_window_keys(self) -> "Job":
        if not self.window:
            if self.stride:
                raise ValueError("`stride` requires `window`; add it, or remove `stride`")
            return self
        if self.split == "random":
            raise ValueError('split = "random" would cut every window apart; remove `split`')
        if self.backbone:
            raise ValueError("`window` applies to tables and `backbone` to images; remove one")
        row_count = get_task(self.task).count_window_rows(self)
        if self.privacy == "record" and (self.stride or row_count) < row_count:
            raise ValueError(
                f"under DP-SGD a record is one window of {row_count} rows, so windows must not "
                f"overlap, got stride = {self.stride}; remove `stride`"
            )
        return self

    def _get_wire_exclusions(self) -> dict[str, Any]:
        keys = dict(self)
        derived_defaults = _derive_defaults(keys)
        return {
            name: True
            for name, field in Job.model_fields.items()
            if keys[name] == field.default == derived_defaults.get(name, field.default)
        }

    @property
    def family(self) -> ModelFamily:
        return get_family(self.model)

    @property
    def retrain_interval_seconds(self) -> float:
        return parse_duration(self.retrain_every) if self.retrain_every else 0.0

    @property
    def min_round_interval_seconds(self) -> float:
        return parse_duration(self.min_round_interval) if self.min_round_interval else 0.0

    @property
    def is_masked(self) -> bool:
        """Whether the job uses secure aggregation."""
        return self.protection != "tls"

    @property
    def privacy_unit(self) -> Literal["record", "device"] | None:
        """The unit of differential privacy, or None if the job adds no noise."""
        if self.privacy == "none":
            return None
        return "record" if self.privacy == "record" else "device"

    @property
    def is_protected(self) -> bool:
        """Whether a device's statistics, counts and metrics must be masked or noised."""
        return self.is_masked or self.privacy_unit is not None

    def get_learning_rate(self, round_number: int) -> float:
        """Return the learning rate, which decays linearly over the last `cooldown` rounds."""
        remaining_rounds = max(1, self.rounds + 1 - round_number)
        return self.learning_rate * min(1, remaining_rounds / (self.cooldown + 1))

    @property
    def memory_settings(self) -> tuple[object, ...]:
        """The values of the keys that determine a device's peak memory in training."""
        return tuple(getattr(self, key) for key in self.family.memory_keys)

    @property
    def proximal_coefficient(self) -> float:
        """The effective λ: FedAvg has no proximal term."""
        return 0.0 if self.defence == "fedavg" else self.proximal

    @property
    def server_learning_rate(self) -> float:
        """The effective β: FedAvg applies the mean update unscaled."""
        return 1.0 if self.defence == "fedavg" else self.beta


def _derive_head_defaults(keys: Mapping[str, Any]) -> dict[str, Any]:
    """Short local steps limit the drift of devices with few classes, and momentum restores speed.

    Momentum would also accumulate noise, so a private job does without it.
    """
    defaults: dict[str, Any] = {"model": "logistic"}
    if keys.get("optimiser", "sgd") == "sgd" and derive_privacy_defaults(keys)["privacy"] == "none":
        defaults |= {"learning_rate": 0.01, "server_momentum": 0.8}
    return defaults


def _derive_defaults(keys: Mapping[str, Any]) -> dict[str, Any]:
    """Return the defaults that depend on other keys. `keys` is not validated yet."""
    defaults = _derive_head_defaults(keys) if keys.get("backbone") else {}
    if task := TASKS.get(str(keys.get("task", Job.model_fields["task"].default))):
        defaults |= task.get_default_keys(keys)
    if derive_privacy_defaults(keys)["privacy"] == "record":
        defaults = {key: value for key, value in defaults.items() if key not in _DP_SGD_KEYS}
    elif keys.get("window", defaults.get("window")):
        defaults["split"] = "time"
    with suppress(ValueError):  # the field's own validator reports an invalid model
        if isinstance(model := normalise_model(keys.get("model")), str):
            family = get_family(model)
            defaults = {k: value for k, value in defaults.items() if k not in family.ignored_keys}
            defaults |= family.default_keys
    keys = defaults | dict(keys)
    if learning_rate := DEFAULT_LEARNING_RATES.get(str(keys.get("optimiser"))):
        defaults.setdefault("learning_rate", learning_rate)
    return defaults | derive_privacy_defaults(keys)
