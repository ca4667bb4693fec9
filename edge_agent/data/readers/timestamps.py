"""Parses dates and times to seconds. They order the records, and are never features."""

import math
import re
import warnings
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from functools import lru_cache

import numpy as np

from mec_core.tensors.weights import Array

SECONDS_PER_DAY = 86_400

_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_TIMESTAMP = re.compile(
    rf"(\w+,? )?(\d{{4}}([-/.])\d\d?\3\d\d?|\d\d?([-/.])\d\d?\4\d\d(\d\d)?|\d\d?:\d\d"
    rf"|\d\d?\w*[-. ]+{_MONTH}[-, ]+\d\d|{_MONTH} \d\d?\w*,? \d\d|\d{{8}}t\d{{4}})",
    re.IGNORECASE,
)
_TIME_OF_DAY = re.compile(
    r"(?:^|[ T_])(\d\d?):(\d\d)(?::(\d\d(?:\.\d+)?))? ?([ap]m)? ?(?:Z|UTC|([-+]\d\d):?(\d\d)?)?",
    re.IGNORECASE,
)
_DATE_FORMATS = (
    *("%Y %m %d", "%d %m %Y", "%m %d %Y", "%d %m %y", "%m %d %y", "%Y%m%d"),
    *("%d %b %Y", "%b %d %Y", "%d %b %y", "%d %B %Y", "%B %d %Y", "%a %b %d %Y", "%a %d %b %Y"),
)
_EPOCH = datetime(1970, 1, 1)
_MAX_SECONDS = 200 * 365 * SECONDS_PER_DAY  # from the epoch; a merged line can give any year


def is_timestamp(cell: str) -> bool:
    return bool(_TIMESTAMP.match(cell.strip()[:40]))


def convert_unix_times(values: Array) -> Array | None:
    """Return seconds if most `values` are recent Unix times in s, ms, µs or ns."""
    for unit in (1, 1e3, 1e6, 1e9):
        if 2 * np.count_nonzero((values > 1e9 * unit) & (values < 4e9 * unit)) > len(values):
            return values / unit
    return None


class TimestampParser:
    """Remembers the order of day and month, which a batch with a single date cannot show."""

    def __init__(self) -> None:
        self._date_format = _DATE_FORMATS[0]

    def parse(self, cells: Sequence[str]) -> Array:
        """Return seconds since 1970, or since midnight if there is no date. NaN if invalid."""
        if cells and cells[0][4:5] == "-":
            # NumPy warns that it converts a time zone to UTC, which is what is needed.
            with suppress(ValueError, OverflowError), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                seconds = np.array(cells, "datetime64[us]").astype(np.int64) / 1e6
                return np.where(np.abs(seconds) < _MAX_SECONDS, seconds, np.nan)
        parts = [_split_timestamp(cell.strip()[:60]) for cell in cells]
        seconds_by_date = self._parse_dates({date for date, _ in parts if date})
        return np.array([seconds_by_date.get(date, 0) + seconds for date, seconds in parts])

    def _parse_dates(self, dates: set[str]) -> dict[str, float]:
        """Use the format that parses the most dates and, among those, spans the least time."""
        sample = sorted(dates)[:: max(1, len(dates) // 40)]

        def rank_format(date_format: str) -> tuple[int, float]:
            values = [_parse_date(date, date_format) for date in sample]
            valid = [value for value in values if not math.isnan(value)]
            return -len(valid), max(valid, default=0) - min(valid, default=0)

        self._date_format = min((self._date_format, *_DATE_FORMATS), key=rank_format)
        return {date: _parse_date(date, self._date_format) for date in dates}


def _split_timestamp(cell: str) -> tuple[str, float]:
    """Return the text of the date, and the time of day in seconds, in UTC if it has a zone."""
    if not (match := _TIME_OF_DAY.search(cell)):
        return cell, 0.0 if cell else math.nan
    hour, minute, second, meridiem, zone_hours, zone_minutes = match.groups("")
    hours = int(hour) % 12 + 12 * (meridiem.lower() == "pm") if meridiem else int(hour)
    seconds = 3600 * hours + 60 * int(minute) + float(second or 0)
    if zone_hours:
        seconds -= 3600 * int(zone_hours) + 60 * int(zone_hours[0] + (zone_minutes or "0"))
    return cell[: match.start()] + cell[match.end() :], seconds


@lru_cache(1 << 12)
def _parse_date(date: str, date_format: str) -> float:
    with suppress(ValueError):
        parsed = datetime.strptime(" ".join(re.findall(r"[^\W_]+", date)), date_format)
        return (parsed - _EPOCH) / timedelta(seconds=1)
    return math.nan
