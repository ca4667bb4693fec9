"""Converts batches of text cells to fixed-size binary records."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import chain, islice
from unicodedata import normalize

import numpy as np

from edge_agent.data.readers.column_plan import ParsePlan, normalise_time_cells
from edge_agent.data.readers.column_types import ColumnType
from edge_agent.data.readers.issues import IssueLog, ReadIssue
from edge_agent.data.readers.number_parsing import (
    ASSUMED_DECIMAL_POINT,
    MAX_MAGNITUDE,
    NotANumberError,
    infer_decimal_mark,
    parse_number,
    parse_plain_numbers,
)
from edge_agent.data.readers.raw_table import PlainColumns, RowBatch, compute_text_hashes
from edge_agent.data.readers.timestamps import TimestampParser, convert_unix_times
from mec_core.data.categories import normalise_category, normalise_label
from mec_core.data.schema import MAX_TEXT_LENGTH, normalise_column_name
from mec_core.tensors.weights import Array

MAX_VOCABULARY_SIZE = 5000  # distinct values that are told apart in one column
DECIMAL_MARK_SAMPLE_SIZE = 2000  # distinct cells in each batch


def build_record_dtype(plan: ParsePlan) -> np.dtype[np.void]:
    """In `label` and `x`, a missing value is NaN and text is its index in its vocabulary."""
    fields = [("key", "<u8"), ("time", "<f8"), ("label", "<f8"), ("file_id", "<u4")]
    group_field = [("group", "<u8")] if plan.group_by else []
    return np.dtype([*fields, *group_field, ("x", "<f4", (len(plan.types),))])


class Vocabulary:
    """A column's distinct values, each in the spelling that occurred first. Extends `values`."""

    def __init__(self, values: list[str], normalise: Callable[[str], str]) -> None:
        self.values, self._normalise = values, normalise
        self._code_by_value = {value: code for code, value in enumerate(values)}
        self._code_by_key = {normalise(value): code for code, value in enumerate(values)}

    def encode(self, cell: str) -> float:
        if not (value := normalize("NFC", cell.strip())):
            return math.nan
        if len(value) > MAX_TEXT_LENGTH:
            raise ValueError(
                f"has over {MAX_TEXT_LENGTH} characters; shorten it, or drop the column"
            )
        if (code := self._code_by_value.get(value)) is not None:
            return code
        if (key := self._normalise(value)) not in self._code_by_key:
            if len(self.values) >= MAX_VOCABULARY_SIZE:
                raise ValueError(f"follows {MAX_VOCABULARY_SIZE:,} other values; drop the column")
            self._code_by_key[key] = len(self.values)
            self.values.append(value)
        return self._code_by_key[key]


class RecordParser:
    """Parses one file's batches. `vocabularies` is keyed by column name, and grows."""

    def __init__(
        self,
        plan: ParsePlan,
        vocabularies: dict[str, list[str]],
        column_names: Sequence[str],
        default_decimal_mark: str,
        issues: IssueLog,
    ) -> None:
        self.plan, self._issues, self._dtype = plan, issues, build_record_dtype(plan)
        self._index_by_key = {normalise_column_name(n): i for i, n in enumerate(column_names) if n}
        self._default_decimal_mark = default_decimal_mark
        self.decimal_mark = ""  # empty until a number shows it
        self._types = plan.types | ({plan.label: plan.label_type} if plan.label else {})
        self._vocabularies = {
            name: Vocabulary(
                vocabularies.setdefault(name, []),
                normalise_label if name == plan.label else normalise_category,
            )
            for name, column_type in self._types.items()
            if column_type is ColumnType.CATEGORICAL
        }
        self._missing_keys = set(map(normalise_category, plan.missing))
        self._missing_numbers = []
        for code in plan.missing:
            with suppress(ValueError):
                self._missing_numbers.append(parse_number(code, infer_decimal_mark([code]) or "."))
        self._timestamp_parsers = {name: TimestampParser() for name in plan.time.names}

    def list_absent_columns(self) -> list[str]:
        """The plan's features that this file lacks. They are read as missing."""
        return [n for n in self.plan.types if normalise_column_name(n) not in self._index_by_key]

    def parse(self, batch: RowBatch) -> Array:
        plan, row_count = self.plan, len(batch.records)
        self.decimal_mark = self.decimal_mark or self._infer_decimal_mark(batch)
        numbers = self._load_plain_numbers(batch)
        records = np.zeros(row_count, self._dtype)
        records["key"] = np.fromiter(compute_text_hashes(batch.records), np.uint64, row_count)
        records["time"] = self._parse_times(batch)
        records["label"] = self._parse_column(batch, plan.label, numbers)
        for index, name in enumerate(plan.types):
            records["x"][:, index] = self._parse_column(batch, name, numbers)
        if plan.group_by:
            hashes = compute_text_hashes(map(str.strip, self._get_cells(batch, plan.group_by)))
            records["group"] = np.fromiter(hashes, np.uint64, row_count)
        return records

    def _load_plain_numbers(self, batch: RowBatch) -> dict[int, Array]:
        """Return the numeric columns by index, if the fastest parser can read all of them."""
        mark = self.decimal_mark or self._default_decimal_mark
        numeric_indices = self._find_indices(self._types.keys() - self._vocabularies.keys())
        if not (isinstance(batch.columns, PlainColumns) and numeric_indices):
            return {}
        if mark not in (".", ASSUMED_DECIMAL_POINT):
            return {}
        text_names = [*self._vocabularies, *self.plan.time.names, self.plan.group_by]
        return batch.columns.load_numbers(numeric_indices, self._find_indices(text_names))

    def _find_indices(self, names: Iterable[str]) -> set[int]:
        keys = map(normalise_column_name, names)
        return {self._index_by_key[key] for key in keys if key in self._index_by_key}

    def _get_cells(self, batch: RowBatch, name: str) -> Sequence[str]:
        index = self._index_by_key.get(normalise_column_name(name))
        return [""] * len(batch.records) if index is None else batch.columns[index]

    def _infer_decimal_mark(self, batch: RowBatch) -> str:
        columns = (self._get_cells(batch, n) for n in self._types if n not in self._vocabularies)
        candidates = (cells for cells in columns if "." in (text := "".join(cells)) or "," in text)
        distinct_cells = dict.fromkeys(chain.from_iterable(zip(*candidates, strict=True)))
        return infer_decimal_mark(islice(distinct_cells, DECIMAL_MARK_SAMPLE_SIZE))

    def _parse_times(self, batch: RowBatch) -> Array:
        time, seconds = self.plan.time, np.zeros(len(batch.records))
        for name, parser in self._timestamp_parsers.items():
            cells = self._get_cells(batch, name)
            if not time.is_numeric:
                seconds += parser.parse(normalise_time_cells(name, cells))
                continue
            mark = "," if "," in "".join(cells) else "."
            seconds = self._parse_numbers(batch, name, cells, mark, IssueLog())
            if time.is_clock and (converted := convert_unix_times(seconds)) is not None:
                seconds = converted
        return seconds

    def _parse_column(self, batch: RowBatch, name: str, numbers: dict[int, Array]) -> Array:
        if vocabulary := self._vocabularies.get(name):
            value_by_cell = dict.fromkeys(self._get_cells(batch, name), math.nan)
            return self._parse_cells(
                batch, name, value_by_cell, {}, vocabulary.encode, self._issues
            )
        if (values := numbers.get(self._index_by_key.get(normalise_column_name(name), -1))) is None:
            mark = self.decimal_mark or self._default_decimal_mark
            values = self._parse_numbers(
                batch, name, self._get_cells(batch, name), mark, self._issues
            )
        values[np.abs(values) >= MAX_MAGNITUDE] = np.nan
        for code in self._missing_numbers:
            values[values == code] = np.nan
        return values

    def _parse_numbers(
        self, batch: RowBatch, name: str, cells: Sequence[str], mark: str, issues: IssueLog
    ) -> Array:
        if (values := parse_plain_numbers(cells, mark)) is not None:
            return values
        # Usually a few words are the only obstacle, so the other cells still take the fast path.
        distinct_cells = dict.fromkeys(cells, math.nan)
        plain_cells = [cell for cell in distinct_cells if cell[-1:].isdigit()]
        values = parse_plain_numbers(plain_cells, mark)
        parsed = {} if values is None else dict(zip(plain_cells, values.tolist(), strict=True))
        return self._parse_cells(
            batch, name, distinct_cells, parsed, lambda cell: parse_number(cell, mark), issues
        )

    def _parse_cells(
        self,
        batch: RowBatch,
        name: str,
        value_by_cell: dict[str, float],
        parsed: dict[str, float],
        parse_cell: Callable[[str], float],
        issues: IssueLog,
    ) -> Array:
        """Parse each key of `value_by_cell` that is not in `parsed`. An invalid one stays NaN."""
        cells, errors = self._get_cells(batch, name), dict[str, ValueError]()
        for cell in value_by_cell:
            try:
                value_by_cell[cell] = parsed[cell] if cell in parsed else parse_cell(cell)
            except ValueError as error:
                if normalise_category(cell) not in self._missing_keys:
                    errors[cell] = error
        if errors:
            counts = Counter(cells)
            line_by_cell = dict(zip(reversed(cells), reversed(batch.line_numbers), strict=True))
            for cell, cause in errors.items():
                issue = ReadIssue(
                    cause=str(cause),
                    line_number=line_by_cell[cell],
                    count=counts[cell],
                    column=name,
                    cell=cell[:60],
                    is_format_error=not isinstance(cause, NotANumberError),
                )
                issues.record(issue)
        return np.fromiter(map(value_by_cell.__getitem__, cells), float, len(cells))
