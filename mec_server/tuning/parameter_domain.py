"""The values that one searched parameter may take: a range or a tuple of choices."""

import math
from typing import Any, TypeAlias

from pydantic import model_validator

from mec_core.base_model import FrozenModel
from mec_core.errors import ConfigError

MAX_CHOICE_COUNT = 100


class ParameterRange(FrozenModel):
    """An inclusive range. It holds integers if both bounds are integers."""

    low: int | float
    high: int | float
    log: bool = False
    start: int | float | None = None  # the value in a family's first trial

    @model_validator(mode="after")
    def _validate_bounds(self) -> "ParameterRange":
        if not self.low <= self.initial_value <= self.high or (self.log and self.low <= 0):
            raise ValueError(
                f"low = {self.low}, start = {self.initial_value}, high = {self.high}; "
                "a range requires low ≤ start ≤ high, and low > 0 if log = true"
            )
        return self

    def __contains__(self, value: float) -> bool:
        return self.low <= value <= self.high

    @property
    def is_integer(self) -> bool:
        return isinstance(self.low, int) and isinstance(self.high, int)

    @property
    def initial_value(self) -> float:
        """`start`, or else the midpoint on the range's scale."""
        if self.start is not None:
            return self.start
        midpoint = math.sqrt(abs(self.low * self.high)) if self.log else (self.low + self.high) / 2
        return min(self.high, max(self.low, round(midpoint) if self.is_integer else midpoint))


ParameterDomain: TypeAlias = ParameterRange | tuple[Any, ...]


def get_initial_value(domain: ParameterDomain) -> Any:
    """Return the value that a family's first trial uses."""
    return domain.initial_value if isinstance(domain, ParameterRange) else domain[0]


def parse_domain(name: str, value: Any) -> ParameterDomain:
    """Parse one value, a list of choices or a range table. `name` is for error messages."""
    if isinstance(value, dict):
        return ParameterRange.parse(value, name)
    choices = value if isinstance(value, list | tuple) else [value]
    are_scalars = all(isinstance(choice, str | int | float) for choice in choices)
    if not (0 < len(choices) <= MAX_CHOICE_COUNT and are_scalars):
        raise ConfigError(
            f"{name} = {value!r:.60}: list 1 to {MAX_CHOICE_COUNT} numbers or strings, "
            "or write a range such as {low = 1, high = 9}"
        )
    return tuple(dict.fromkeys(choices))
