"""Durations in job keys, such as "90s", "10m", "6h" or "1d"."""

import re
from typing import Annotated, TypeAlias

from pydantic import BeforeValidator

MAX_DURATION_SECONDS = 366 * 86_400
_SECONDS_BY_UNIT = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86_400}


def parse_duration(duration: str) -> float:
    """Return the number of seconds, or raise `ValueError`. A number without a unit is seconds."""
    match = re.fullmatch(r"(\d{1,9}(?:\.\d{1,9})?) ?([smhd]?)", duration.strip(), re.ASCII)
    seconds = float(match[1]) * _SECONDS_BY_UNIT[match[2]] if match else 0
    if not 0 < seconds <= MAX_DURATION_SECONDS:
        raise ValueError('write a duration above 0 and up to "366d", such as "90s", "10m" or "6h"')
    return seconds


def _validate_duration(value: object) -> str:
    parse_duration(duration := str(value))
    return duration


Duration: TypeAlias = Annotated[str, BeforeValidator(_validate_duration)]
