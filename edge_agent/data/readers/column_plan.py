"""Decides how each column is parsed, and which columns are a job's features."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from pydantic import BaseModel

from edge_agent.data.readers.column_types import (
    ColumnType,
    infer_column_type,
    infer_content_type,
    infer_label_type,
    is_mostly_increasing,
    parse_sequence,
)
from edge_agent.data.readers.number_parsing import is_numeral
from edge_agent.data.readers.timestamps import (
    SECONDS_PER_DAY,
    TimestampParser,
    convert_unix_times,
    is_timestamp,
)
from edge_agent.data.selection import ColumnSelection
from mec_core.data.schema import normalise_column_name
from mec_core.errors import DataError

# Why a column is not a feature, besides its type.
DROPPED, NOT_SELECTED = "dropped", "not selected"
NO_CONSENT = "text that the owner has not allowed with --categorical"


class TimeColumns(BaseModel):
    """The columns whose sum is a record's time: a timestamp, or a date and a time of day."""

    names: list[str] = []
    is_numeric: bool = False
    is_clock: bool = False  # seconds since 1970


class ParsePlan(BaseModel):
    """Everything that determines the result of parsing a record. Types are keyed by name."""

    types: dict[str, ColumnType]  # NUMERIC or CATEGORICAL
    label: str = ""
    label_type: ColumnType = ColumnType.NUMERIC
    time: TimeColumns = TimeColumns()
    group_by: str = ""
    missing: tuple[str, ...] = ()
    column_names: tuple[str, ...] = ()

    def is_subset_of(self, other: "ParsePlan") -> bool:
        """Whether records that were parsed with `other` contain all that this plan would give."""
        shared_fields = {"label", "label_type", "time", "missing", "column_names"}
        return (
            self.types.items() <= other.types.items()
            and self.group_by in ("", other.group_by)
            and self.model_dump(include=shared_fields) == other.model_dump(include=shared_fields)
        )


@dataclass(frozen=True)
class TableProfile:
    """What a sample of rows shows about each column, by name. It does not depend on any job."""

    types: dict[str, ColumnType]
    content_types: dict[str, ColumnType]  # of the sequences, if a job selects them nevertheless
    label_type: ColumnType
    time: TimeColumns
    row_count: int

    @classmethod
    def from_sample(cls, sample: Mapping[str, Sequence[str]], label: str | None) -> "TableProfile":
        label_key = normalise_column_name(label) if label else None
        label_cells = [c for name, c in sample.items() if normalise_column_name(name) == label_key]
        columns = {n: cells for n, cells in sample.items() if normalise_column_name(n) != label_key}
        types = {name: infer_column_type(name, cells) for name, cells in columns.items()}
        time = _find_time_columns(columns, types)
        if time.names:
            for name in (n for n, kind in types.items() if kind in _MONOTONIC_CANDIDATES):
                if name not in time.names:
                    types[name] = infer_column_type(name, columns[name], is_log=True)
        return cls(
            types,
            {name: infer_content_type(columns[name]) for name in types if types[name].is_sequence},
            infer_label_type(label_cells[0] if label_cells else ()),
            time,
            max(map(len, sample.values()), default=0),
        )


_MONOTONIC_CANDIDATES = ColumnType.NUMERIC, ColumnType.ELAPSED_TIME


@dataclass(frozen=True)
class FeatureSelection:
    plan: ParsePlan
    names: list[str]  # of the features, in the order of their normalised names
    unused: dict[str, str]  # why each other column is not a feature


def select_features(
    origin: object,
    profile: TableProfile,
    selection: ColumnSelection,
    revised_types: Mapping[str, ColumnType],
) -> FeatureSelection:
    """`revised_types` replaces inferred types that the rows after the sample have disproved."""
    types, unused = dict[str, ColumnType](), dict[str, str]()
    keys = _SelectedKeys(selection)
    if keys.selected.isdisjoint(map(normalise_column_name, profile.types)):
        keys.selected = set()  # the server then sees the columns, and refuses the job
    for name, inferred_type in profile.types.items():
        key, column_type = normalise_column_name(name), revised_types.get(name, inferred_type)
        if key in keys.categorical:
            column_type = ColumnType.CATEGORICAL
        elif key in keys.selected and column_type.is_sequence:
            column_type = profile.content_types[name]
        if column_type in (ColumnType.NUMERIC, ColumnType.EMPTY):
            types[name] = ColumnType.NUMERIC
        elif column_type is ColumnType.CATEGORICAL:
            types[name] = column_type
        elif key in keys.selected:
            raise DataError(
                f"{origin}: {name!r} contains {column_type.value}; remove it from `columns`"
            )
        if reason := keys.find_exclusion(name, column_type):
            unused[name] = reason
    names = [name for name in types if name not in unused]
    if selection.schema and selection.schema.columns:
        names = _apply_schema(selection, profile, keys, types)
    if not names:
        reasons = ", ".join(f"{name!r}: {reason}" for name, reason in list(unused.items())[:5])
        raise DataError(f"{origin} has no feature column ({reasons}); add one, or drop fewer")
    plan = ParsePlan(
        types=types,
        label=normalise_column_name(selection.label or ""),
        label_type=_choose_label_type(profile, selection, revised_types),
        time=profile.time,
        group_by=normalise_column_name(selection.group_by or ""),
        missing=selection.missing,
        column_names=selection.column_names,
    )
    unused = {name: reason for name, reason in unused.items() if name not in names}
    return FeatureSelection(plan, sorted(names, key=normalise_column_name), unused)


class _SelectedKeys:
    def __init__(self, selection: ColumnSelection) -> None:
        self._selection = selection
        self.dropped, self.selected, self.categorical = (
            set(map(normalise_column_name, names))
            for names in (selection.drop, selection.columns, selection.categorical)
        )

    def is_dropped(self, name: str) -> bool:
        """A repeat of a dropped column or of the label is dropped too."""
        key = normalise_column_name(name)
        original_key = re.sub(r" \(\d+\)$", "", key)
        label_key = normalise_column_name(self._selection.label or "")
        return bool(name) and (
            original_key == label_key or bool({key, original_key} & self.dropped)
        )

    def find_exclusion(self, name: str, column_type: ColumnType) -> str:
        key = normalise_column_name(name)
        if not name:
            return "it has no name"
        if self.is_dropped(name):
            return DROPPED
        if key == normalise_column_name(self._selection.group_by or ""):
            return "it separates recordings"
        if self.selected and key not in self.selected:
            return NOT_SELECTED
        if column_type is ColumnType.CATEGORICAL:
            is_allowed = key in self.categorical or not self._selection.require_consent
            return "" if is_allowed else NO_CONSENT
        return "" if column_type in (ColumnType.NUMERIC, ColumnType.EMPTY) else column_type.value


def _apply_schema(
    selection: ColumnSelection,
    profile: TableProfile,
    keys: _SelectedKeys,
    types: dict[str, ColumnType],
) -> list[str]:
    """Set the types of the schema's columns in `types`, and return their local names."""
    assert selection.schema
    name_by_key, names = {normalise_column_name(name): name for name in profile.types}, []
    for column in selection.schema.columns:
        if keys.is_dropped(column.name):
            raise DataError(f"the model requires the column {column.name!r}, which is dropped")
        if column.categories:
            selection.check_consent(column.name)
        names.append(name := name_by_key.get(column.key, column.name))
        types[name] = ColumnType.CATEGORICAL if column.categories else ColumnType.NUMERIC
    return names


def _choose_label_type(
    profile: TableProfile, selection: ColumnSelection, revised_types: Mapping[str, ColumnType]
) -> ColumnType:
    if selection.schema and not all(map(is_numeral, filter(None, selection.schema.classes))):
        return ColumnType.CATEGORICAL
    return revised_types.get(normalise_column_name(selection.label or ""), profile.label_type)


def normalise_time_cells(name: str, cells: Sequence[str]) -> Sequence[str]:
    """Some locales write a time of day as 18.00.00, which in another column is a date."""
    if "time" in name.lower() and cells and re.fullmatch(r"\d\d?\.\d\d\.\d\d", cells[0]):
        return [cell.replace(".", ":") for cell in cells]
    return cells


def _find_time_columns(
    columns: Mapping[str, Sequence[str]], types: Mapping[str, ColumnType]
) -> TimeColumns:
    """Prefer a date, then a number that increases, then a time of day alone."""
    dates, times_of_day, numeric = list[tuple[str, bool]](), list[str](), list[TimeColumns]()
    for name in sorted(columns, key=normalise_column_name):
        cells = columns[name]
        if types[name] not in (ColumnType.TIMESTAMP, ColumnType.ELAPSED_TIME):
            continue
        if 2 * sum(map(is_timestamp, cells[:100])) > len(cells[:100]):
            seconds = TimestampParser().parse(normalise_time_cells(name, cells))
            seconds = seconds[np.isfinite(seconds)]
            if len(seconds) and np.median(np.abs(seconds)) > SECONDS_PER_DAY:
                dates.append((name, bool((seconds % SECONDS_PER_DAY).any())))
            else:
                times_of_day.append(name)
        elif (values := parse_sequence(cells)) is not None:
            is_clock = convert_unix_times(values) is not None
            if is_clock or is_mostly_increasing(values):
                numeric.append(TimeColumns(names=[name], is_numeric=True, is_clock=is_clock))
    if dates:
        name, has_time_of_day = max(dates, key=lambda date: date[1])
        names = [name] if has_time_of_day else [name, *times_of_day[:1]]
        return TimeColumns(names=names, is_clock=True)
    if numeric:
        return max(numeric, key=lambda time: time.is_clock)
    # Timestamps in an unknown format still show that the rows are a log.
    other_names = [name for name in columns if types[name] is ColumnType.TIMESTAMP]
    return TimeColumns(names=[*times_of_day, *other_names][:1])
