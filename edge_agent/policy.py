"""The limits that a board's owner sets in `policy.toml`. No server can override them."""

import math
from dataclasses import dataclass, fields
from pathlib import Path

from mec_core.errors import ConfigError
from mec_core.toml_file import describe_unknown_key, read_toml

PROTECTION_LEVELS = "tls", "grouped", "sealed"  # from weakest to strongest

_CHOICES_BY_KEY = {"min_protection": PROTECTION_LEVELS, "unit": ("record", "device")}
# The values of a job's `privacy` under which the device adds the noise itself.
_PRIVACY_MODES_BY_UNIT = {
    "record": ("record", "local", "distributed"),
    "device": ("local", "distributed"),
}


@dataclass(frozen=True)
class OwnerPolicy:
    """The field names are the keys of policy.toml."""

    max_celsius: float = 80  # the temperature at which a Raspberry Pi begins to throttle
    min_battery_percent: float = 20
    min_free_memory_mib: float = 64
    max_threads: float = math.inf
    max_daily_traffic_mib: float = math.inf
    max_backbone_mib: float = 256  # 0 refuses backbones

    min_protection: str = "tls"
    min_devices_in_sum: float = 3
    epsilon: float = math.inf  # for all jobs together
    delta: float = 1e-5
    unit: str = "record"  # the privacy unit of the budget
    share_class_counts: bool = False

    @property
    def has_budget(self) -> bool:
        return self.epsilon < math.inf

    def find_violation(self, protection: str, privacy: str) -> str:
        """Return how a job with these keys violates the policy, or an empty string."""
        if PROTECTION_LEVELS.index(protection) < PROTECTION_LEVELS.index(self.min_protection):
            return (
                f'protection = "{protection}" is below min_protection; '
                f'set protection = "{self.min_protection}"'
            )
        allowed_modes = _PRIVACY_MODES_BY_UNIT[self.unit]
        if self.has_budget and privacy not in allowed_modes:
            return (
                "the device has a privacy budget, so it must add its own noise; "
                f'set privacy = "{allowed_modes[0]}", and epsilon'
            )
        return ""


def read_policy(path: Path) -> OwnerPolicy:
    """Return the default policy if `path` does not exist."""
    values = read_toml(path) if path.exists() else {}
    known_keys = [field.name for field in fields(OwnerPolicy)]
    for key, value in values.items():
        if key not in known_keys:
            raise ConfigError(f"{path}: {describe_unknown_key(key, known_keys)}")
        if expected := _describe_expected_value(key, value):
            raise ConfigError(f"{path}: {key} = {value!r:.60}; write {expected}")
    return OwnerPolicy(**values)


def _describe_expected_value(key: str, value: object) -> str:
    """Return an empty string if `value` is valid for `key`."""
    if choices := _CHOICES_BY_KEY.get(key):
        return "" if value in choices else " or ".join(f'"{choice}"' for choice in choices)
    if isinstance(getattr(OwnerPolicy, key), bool):
        return "" if isinstance(value, bool) else "true or false"
    if isinstance(value, bool) or not isinstance(value, int | float) or not value >= 0:
        return "a number, 0 or more"
    if key == "delta" and not 0 < value < 1:
        return "a probability between 0 and 1, such as 1e-5"
    return ""
