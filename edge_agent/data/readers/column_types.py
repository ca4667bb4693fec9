"""Infers what a column contains from its name and a sample of its cells."""

import re
from collections.abc import Sequence
from enum import Enum

import numpy as np

from edge_agent.data.readers.number_parsing import (
    has_unit,
    is_missing,
    is_numeral,
    parse_plain_numbers,
)
from edge_agent.data.readers.timestamps import convert_unix_times, is_timestamp
from mec_core.data.schema import MAX_CATEGORIES, normalise_column_name
from mec_core.tensors.weights import Array

SAMPLE_CELL_COUNT = 200  # cells that are tested for being numbers or timestamps
MIN_SAMPLE_SIZE = 20  # in fewer cells, a sequence or a lack of repeats may be chance
MIN_COUNTER_LENGTH = 100  # a reading may well rise for fewer rows

_ROW_NUMBER_NAME = re.compile(
    r"|#|no\.|nr\.?|id|idx|index|row([ _.]?(id|no|num|number|names?))?"
    r"|unnamed: \d+|\.\.\.\d+|__index_level_\d+__"
)
_TIMESTAMP_NAME = re.compile(
    r"ts|time|(.*[ _])?(date|date[ _]?time|time[ _]?stamp)([ _(].*)?|unix.?time"
)
_ELAPSED_NAME = re.compile(r"t|.*(elapsed|time|millis|micros|seconds|ticks).*|t[ _(\[]+m?s\W?")
_COUNTER_NAME = re.compile(r".*(count|total|cumul|seq|odometer).*")


class ColumnType(str, Enum):
    """The values are shown to users."""

    NUMERIC = "numbers"
    CATEGORICAL = "categories"
    ROW_NUMBER = "row numbers"
    TIMESTAMP = "timestamps"
    ELAPSED_TIME = "elapsed time"
    COUNTER = "a counter"
    FREE_TEXT = "free text"
    EMPTY = "no values"

    @property
    def is_sequence(self) -> bool:
        """Whether the column records a row's position, which a model must not learn from."""
        return self.name in ("ROW_NUMBER", "TIMESTAMP", "ELAPSED_TIME", "COUNTER")


def infer_column_type(name: str, cells: Sequence[str], is_log: bool = False) -> ColumnType:
    """`is_log` says that the rows are in time order, and not sorted by this column."""
    key = normalise_column_name(name)
    if _ROW_NUMBER_NAME.fullmatch(key):
        return ColumnType.ROW_NUMBER
    if _TIMESTAMP_NAME.fullmatch(key):
        return ColumnType.TIMESTAMP
    content_type = infer_content_type(cells)
    if content_type is not ColumnType.NUMERIC or (values := parse_sequence(cells)) is None:
        return content_type
    return _infer_sequence_type(key, values, is_log)


def infer_content_type(cells: Sequence[str]) -> ColumnType:
    """Ignore the column's name and the order of its cells."""
    present_cells = [cell for cell in cells if not is_missing(cell)]
    if not present_cells:  # "none" in every row is more likely a category than a failed sensor
        return ColumnType.CATEGORICAL if "none" in cells else ColumnType.EMPTY
    sample = present_cells[:: max(1, len(present_cells) // SAMPLE_CELL_COUNT)]
    if 2 * sum(map(is_timestamp, sample)) > len(sample):
        return ColumnType.TIMESTAMP
    if is_mostly_numeric(sample):
        return ColumnType.NUMERIC
    distinct_count = len({cell.strip().casefold() for cell in present_cells})
    is_mostly_unique = distinct_count >= MIN_SAMPLE_SIZE and distinct_count > 0.9 * len(
        present_cells
    )
    if is_mostly_unique or distinct_count > MAX_CATEGORIES:
        return ColumnType.FREE_TEXT
    return ColumnType.CATEGORICAL


def is_mostly_numeric(cells: Sequence[str]) -> bool:
    """A word that a sensor writes while it is offline may outnumber its readings."""
    numerals = [cell for cell in cells if is_numeral(cell) or has_unit(cell)]
    word_count = len(set(cells)) - len(set(numerals))
    return 2 * len(numerals) >= len(cells) or len(set(numerals)) >= max(10, 2 * word_count)


def infer_label_type(cells: Sequence[str]) -> ColumnType:
    """Numeric labels are numbers, so that 1 and 1.0 are one class. 007 stays text."""
    labels = [cell.strip() for cell in dict.fromkeys(cells) if not is_missing(cell)]
    text_count = sum(not is_numeral(label) or bool(re.match(r"0\d", label)) for label in labels)
    # Class names may mix words and numbers, but one word among many numbers is an error.
    is_categorical = labels and MIN_SAMPLE_SIZE * text_count >= len(labels)
    return ColumnType.CATEGORICAL if is_categorical else ColumnType.NUMERIC


def parse_sequence(cells: Sequence[str]) -> Array | None:
    """Return the cells that are plain numbers, unless they are too few to show an order."""
    cells = [cell for cell in cells if cell[-1:].isdigit() and cell.count(".") < 2]
    values = parse_plain_numbers(cells, "," if "," in "".join(cells) else ".")
    return values if values is not None and len(values) >= MIN_SAMPLE_SIZE else None


def is_mostly_increasing(values: Array) -> bool:
    """Allow the occasional step back of a reboot or a damaged record."""
    steps = np.diff(values)
    return bool(np.count_nonzero(steps < 0) <= 0.02 * len(steps) and (steps > 0).any())


def _infer_sequence_type(key: str, values: Array, is_log: bool) -> ColumnType:
    steps = np.diff(values)
    is_increasing = is_mostly_increasing(values)
    if convert_unix_times(values) is not None and (is_increasing or is_mostly_increasing(-values)):
        return ColumnType.TIMESTAMP
    if is_increasing and _ELAPSED_NAME.fullmatch(key):
        return ColumnType.ELAPSED_TIME
    if (steps == 1).all() or (steps == -1).all():
        return ColumnType.ROW_NUMBER
    if is_increasing and _COUNTER_NAME.fullmatch(key):
        return ColumnType.COUNTER
    if len(values) < MIN_COUNTER_LENGTH or (steps < 0).any() or np.mean(steps > 0) < 0.5:
        return ColumnType.NUMERIC
    is_regular = np.mean(np.abs(steps - np.median(steps)) < np.median(steps) / 2) > 0.9
    if is_log:
        return ColumnType.COUNTER
    return ColumnType.ELAPSED_TIME if is_regular else ColumnType.NUMERIC
