"""The options that `demo` and `simulate` share. Each field with a help text is a CLI option."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, TypeVar

from mec_core.errors import ConfigError

MAX_DEVICES = 10_000
MAX_ATTACK_SCALE = 1_000_000
FILES_PARTITION = "files"
ATTACK_HELP = (
    "none, sign-flip, gaussian, alie, zero-gradient, ipm, min-max, mimic, noisy-mimic, bloc, "
    "adaptive, label-flip, backdoor, backdoor-patch, backdoor-stripe, backdoor-pattern, "
    "backdoor-column, noisy-labels or FILE.py:FUNCTION. Without --data: sign-flip."
)
DEFENCE_HELP = (
    "rafl, none, fedavg, median, trimmed-mean, geometric-median, krum, multi-krum, "
    "centred-clipping, arc-nnm or plugin:NAME; in a simulation also oracle, rafl-paper or "
    "FILE.py:FUNCTION."
)

_T = TypeVar("_T")


def _create_option(default: _T, help: str, job_key: bool = False, repr: bool = True) -> _T:
    return field(default=default, repr=repr, metadata={"help": help, "job_key": job_key})


@dataclass(frozen=True)
class Scenario:
    """A study's stored fingerprint hashes this class's `repr`, so keep its name and field order.

    In Python, `model`, `defence` and `attack` also take the function itself.

    Give a new field `repr=False`, which omits it from the `repr` while it has its default value.
    """

    data: list[Path] | None = _create_option(  # noqa: RUF009
        None, "Data to partition; repeat to mix. Default: digits."
    )
    label: str | None = _create_option(None, "The column to predict, in a table.")
    drop: list[str] | None = _create_option(  # noqa: RUF009
        None, "A column that is not a feature; repeatable.", job_key=True, repr=False
    )
    categorical: list[str] | None = _create_option(  # noqa: RUF009
        None, "A column whose values are categories; repeatable.", job_key=True, repr=False
    )
    missing: list[str] | None = _create_option(  # noqa: RUF009
        None, "A value that means missing, such as -200; repeatable.", repr=False
    )
    column_names: str | None = _create_option(
        None, "A,B,...: the columns of a table that has no header.", repr=False
    )
    test_data: Path | None = _create_option(  # noqa: RUF009
        None, "The test split. Default: a fifth of --data.", repr=False
    )
    devices: int = _create_option(10, "The number of devices.")
    partition: str = _create_option(
        "iid", "iid, shards:K, dominant:K, dirichlet:A, unbalanced or files."
    )
    availability: float = _create_option(
        1.0, "The fraction of the time for which each device is online.", repr=False
    )
    attack: str | None = _create_option(None, ATTACK_HELP)
    attackers: float = _create_option(0.3, "The fraction of devices that run the attack.")
    attack_start: int = _create_option(1, "The round in which the attack begins.")
    attack_pause: int = _create_option(0, "Alternate this many rounds with and without the attack.")
    attack_blend: float = _create_option(
        0.0, "The fraction of its true update that an attacker keeps."
    )
    attack_scale: float = _create_option(
        1.0, "The factor by which an attacker multiplies its malicious update.", repr=False
    )

    model: str | None = _create_option(
        None, "logistic, mlp:W[,W...], cnn[:W], ... or FILE.py:FUNCTION.", job_key=True
    )
    task: str | None = _create_option(
        None, "classification, regression, forecast or anomaly.", job_key=True
    )
    window: int | None = _create_option(None, "Rows in one example.", job_key=True, repr=False)
    stride: int | None = _create_option(None, "Rows between examples.", job_key=True, repr=False)
    horizon: int | None = _create_option(None, "Rows to forecast.", job_key=True, repr=False)
    targets: list[str] | None = _create_option(  # noqa: RUF009
        None, "A column to forecast; repeatable.", job_key=True, repr=False
    )
    group_by: str | None = _create_option(
        None, "The column that separates recordings.", job_key=True, repr=False
    )
    rounds: int | None = _create_option(None, "The number of rounds.", job_key=True)
    epochs: int | None = _create_option(None, "Local epochs in each round.", job_key=True)
    batch_size: int | None = _create_option(None, "Examples in each local step.", job_key=True)
    learning_rate: float | None = _create_option(
        None, "The learning rate of local training.", job_key=True
    )
    participation: float | None = _create_option(
        None, "The fraction of devices selected in each round.", job_key=True
    )
    seed: int | None = _create_option(
        None, "Seeds the split, the model and the attack.", job_key=True
    )
    defence: str | None = _create_option(None, DEFENCE_HELP, job_key=True)
    protection: str | None = _create_option(None, "tls, grouped or sealed.", job_key=True)
    privacy: str | None = _create_option(
        None, "record, central, local or distributed.", job_key=True
    )
    epsilon: float | None = _create_option(None, "The privacy budget, ε.", job_key=True)
    delta: float | None = _create_option(
        None, "The δ of (ε, δ)-differential privacy.", job_key=True
    )
    compression: str | None = _create_option(None, "int4, int8, sparse or float32.", job_key=True)
    schedule: str | None = _create_option(None, "sync or async.", job_key=True, repr=False)
    buffer_size: int | None = _create_option(
        None, "Updates in each asynchronous round.", job_key=True, repr=False
    )
    auto_cluster: bool | None = _create_option(
        None, "Train a model for each detected application.", job_key=True
    )

    job_file: Path | None = None
    more_job_keys: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._normalise_python_options()
        if not 1 <= self.devices <= MAX_DEVICES:
            raise ConfigError(
                f"--devices is {self.devices}; give a number from 1 to {MAX_DEVICES:,}"
            )
        if not 0 < self.availability <= 1:
            raise ConfigError(f"--availability is {self.availability}; give above 0 and at most 1")
        if not 0 <= self.attackers < 1:
            raise ConfigError(f"--attackers is {self.attackers}; give at least 0 and under 1")
        if self.attack_start < 1:
            raise ConfigError(f"--attack-start is {self.attack_start}; give 1 or more")
        if self.attack_pause < 0:
            raise ConfigError(f"--attack-pause is {self.attack_pause}; give 0 or more rounds")
        if not 0 <= self.attack_blend <= 1:
            raise ConfigError(f"--attack-blend is {self.attack_blend}; give 0 to 1")
        if not 0 < self.attack_scale <= MAX_ATTACK_SCALE:
            raise ConfigError(
                f"--attack-scale is {self.attack_scale}; "
                f"give above 0 and at most {MAX_ATTACK_SCALE:,}"
            )

    def __repr__(self) -> str:
        values = ((f, getattr(self, f.name)) for f in fields(self))
        shown = (f"{f.name}={value!r}" for f, value in values if f.repr or value != f.default)
        return f"Scenario({', '.join(shown)})"

    def _normalise_python_options(self) -> None:
        """Accept one value for a list, text for a path, and numbers for text."""
        column_names = ",".join(_convert_to_list(self.column_names))
        normalised = {
            "data": [Path(path) for path in _convert_to_list(self.data)],
            "drop": _convert_to_list(self.drop),
            "targets": _convert_to_list(self.targets),
            "categorical": _convert_to_list(self.categorical),
            "missing": [str(value) for value in _convert_to_list(self.missing)],
            "column_names": column_names,
            "test_data": self.test_data and Path(self.test_data),
        }
        for name, value in normalised.items():
            object.__setattr__(self, name, value or None)

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> "Scenario":
        """Treat each option that is not a field as a job key, which is validated later."""
        values = {f.name: options[f.name] for f in fields(cls) if f.name in options}
        return cls(**values, more_job_keys={k: v for k, v in options.items() if k not in values})

    @property
    def job_keys(self) -> dict[str, Any]:
        """The job keys that were given as options."""
        values = {f.name: getattr(self, f.name) for f in fields(self) if f.metadata.get("job_key")}
        return {k: v for k, v in values.items() if v is not None} | dict(self.more_job_keys)

    def read_job_keys(self) -> dict[str, Any]:
        """Return the keys of `job_file`, overridden by those that were given as options."""
        from mec_core.toml_file import read_toml
        from mecfl.backbones.preparation import resolve_backbone_path

        if not self.job_file:
            return dict(self.job_keys)
        path = Path(self.job_file)
        return resolve_backbone_path(read_toml(path), path.parent) | self.job_keys

    @property
    def column_name_list(self) -> tuple[str, ...]:
        names = self.column_names.split(",") if self.column_names else ()
        return tuple(name.strip() for name in names)

    @property
    def has_default_simulation_options(self) -> bool:
        """Whether every option that is not a job key has its default value."""
        options = (f for f in fields(self) if f.metadata and not f.metadata["job_key"])
        return all(getattr(self, f.name) == f.default for f in options)

    @property
    def attack_name(self) -> str | None:
        """The attack to run, if any. The default is `sign-flip` on the bundled digits only."""
        if self.attack is None:
            return "sign-flip" if self.data is None else None
        return None if self.attack == "none" else self.attack


def _convert_to_list(value: Any) -> list[Any]:
    if isinstance(value, Iterable) and not isinstance(value, str):
        return list(value)
    return [] if value is None else [value]
