"""Inputs for prediction: files in the training formats, without labels, or JSON."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from edge_agent.data.dataset import Dataset
from edge_agent.data.readers.arrays import build_validated_dataset, read_npz
from edge_agent.data.readers.column_plan import TableProfile, select_features
from edge_agent.data.readers.directory_scan import (
    IMAGE_SUFFIXES,
    format_skipped_files,
    get_suffix,
    scan_files,
)
from edge_agent.data.readers.issues import IssueLog
from edge_agent.data.readers.json_lines import JSON_DECODER, flatten_object
from edge_agent.data.readers.number_parsing import ASSUMED_DECIMAL_POINT
from edge_agent.data.readers.raw_table import ReadPosition, RowBatch
from edge_agent.data.readers.record_parser import RecordParser
from edge_agent.data.readers.registry import DEFAULT_SELECTION
from edge_agent.data.readers.table_assembly import fill_times, raise_if_damaged
from edge_agent.data.readers.table_file import open_table_file, require_columns
from edge_agent.data.selection import ColumnSelection
from mec_core.data.schema import Schema, TableHeader, normalise_column_name
from mec_core.errors import DataError

PROFILE_ROW_COUNT = 500  # rows from which the time column is found


@dataclass(frozen=True)
class InferenceInputs:
    """A table is parsed lazily, so `notes` is complete only once `batches` is exhausted."""

    batches: Iterable[Dataset]
    image_paths: Sequence[Path] = ()  # one for each example, if the inputs are images
    notes: Sequence[str] = ()


def read_inputs(
    path: Path,
    schema: Schema,
    selection: ColumnSelection = DEFAULT_SELECTION,
    is_strict: bool = False,
) -> InferenceInputs:
    """Of `selection`, `missing`, `column_names` and `group_by` apply.

    If `is_strict`, a damaged row or an invalid cell is an error, and otherwise a note.
    """
    if not (path.is_file() or path.is_dir()):
        raise DataError(f"{path} is not a file or a directory; check the path")
    if path.suffix.lower() == ".npz":
        return InferenceInputs([read_npz(path, require_labels=False, schema=schema).train])
    if not schema.columns:
        return _read_images(path, schema)
    if path.is_dir():
        raise DataError(f"{path} is a directory; give one table at a time")
    selection = restrict_to_schema(selection, schema)
    try:
        table = open_table_file(path, replace(selection, column_names=()), may_grow=False)
        require_columns(path, table.names, selection.required_columns)
    except DataError:
        if not selection.column_names:
            raise
        table = open_table_file(path, selection, may_grow=False)
    parser = InputParser(str(path), selection, table.names, table.default_decimal_mark, is_strict)
    parser.notes += [f"{path}: {note}" for note in table.notes]
    batches = table.iter_batches(ReadPosition(), parser.issues)
    return InferenceInputs(parser.parse_batches(batches), notes=parser.notes)


def parse_json_inputs(
    body: bytes, schema: Schema, selection: ColumnSelection = DEFAULT_SELECTION
) -> InferenceInputs:
    """Parse a list of examples: objects keyed by column name for a table, else nested lists."""
    try:
        if not schema.columns:
            x = np.array(json.loads(body), np.float64)
            return InferenceInputs([build_validated_dataset("the body", x, None, schema=schema)])
        rows = JSON_DECODER.decode(body.decode("utf-8-sig"))
        rows = [rows] if isinstance(rows, dict) else rows
        if not (isinstance(rows, list) and rows and all(isinstance(row, dict) for row in rows)):
            raise DataError("the body is not a list of objects; send one object for each row")
        rows = [{normalise_column_name(k): v for k, v in flatten_object(row)} for row in rows]
    except (ValueError, TypeError, OverflowError, RecursionError) as error:
        raise DataError(f"the body is not a JSON list of examples ({error!s:.100})") from None
    selection = restrict_to_schema(selection, schema)
    for column in schema.columns:
        if (index := next((i for i, row in enumerate(rows) if column.key not in row), -1)) >= 0:
            raise DataError(f"row {index + 1} has no value for {column.name!r}; send one, or null")
    other_names = [name for name in rows[0] if name not in {c.key for c in schema.columns}]
    names = [*(column.key for column in schema.columns), *other_names[:100]]
    columns = [[row.get(name, "") for row in rows] for name in names]
    parser = InputParser("the body", selection, names, ASSUMED_DECIMAL_POINT, is_strict=True)
    batch = RowBatch(range(1, len(rows) + 1), columns, [""] * len(rows))
    return InferenceInputs(parser.parse_batches([batch]), notes=parser.notes)


def restrict_to_schema(selection: ColumnSelection, schema: Schema) -> ColumnSelection:
    return ColumnSelection(
        schema=schema,
        missing=selection.missing,
        column_names=selection.column_names,
        group_by=selection.group_by,
    )


def _read_images(path: Path, schema: Schema) -> InferenceInputs:
    from edge_agent.data.readers.image_decoding import decode_images

    paths, skipped_paths = list[str](), list[str]()
    for file in scan_files(path) if path.is_dir() else ():
        (paths if get_suffix(file.path) in IMAGE_SUFFIXES else skipped_paths).append(file.path)
    if not (image_paths := list(map(Path, paths)) if path.is_dir() else [path]):
        raise DataError(f"{path} contains no images; give an image, a directory of them or an .npz")
    dataset = Dataset(decode_images(image_paths, schema.shape), np.zeros(len(image_paths)))
    return InferenceInputs([dataset], image_paths, format_skipped_files(path, skipped_paths))


class InputParser:
    """Parses a table batch by batch, so that its length does not affect the memory used."""

    def __init__(
        self,
        origin: str,
        selection: ColumnSelection,
        names: Sequence[str],
        default_decimal_mark: str,
        is_strict: bool,
    ) -> None:
        require_columns(origin, names, selection.required_columns)
        assert selection.schema
        self._origin, self._selection, self._names = origin, selection, names
        self._columns, self._decimal_mark = selection.schema.columns, default_decimal_mark
        self._is_strict = is_strict
        self._vocabularies = {column.name: list(column.categories) for column in self._columns}
        self.issues, self.notes = IssueLog(), list[str]()

    def parse_batches(
        self, batches: Iterable[RowBatch], allow_empty: bool = False
    ) -> Iterator[Dataset]:
        header, row_count = TableHeader(columns=self._columns), 0
        code_limits = [len(column.categories) or np.inf for column in self._columns]
        parser = None
        for batch in batches:
            parser = parser or self._create_parser(batch)
            records, plan = parser.parse(batch), parser.plan
            self._raise_if_invalid(row_count := row_count + len(records))
            yield Dataset(
                np.where(records["x"] < code_limits, records["x"], np.nan),
                np.zeros(len(records)),
                header,
                times=fill_times(records["time"], plan) if plan.time.names else None,
                times_are_seconds=plan.time.is_clock,
                groups=records["group"] if plan.group_by else None,
            )
        self._raise_if_invalid(row_count)
        if not (row_count or allow_empty):
            raise DataError(f"{self._origin} has a header and no rows; add at least one row")
        self.notes += [issue.format_note(self._origin) for issue in self.issues.issues]
        for column in self._columns:
            if unknown := sorted(self._vocabularies[column.name][len(column.categories) :]):
                listing = ", ".join(map(repr, unknown[:5]))
                self.notes.append(
                    f"column {column.name!r}: the model has no category {listing}; read as missing"
                )

    def _create_parser(self, batch: RowBatch) -> RecordParser:
        keys = {column.key for column in self._columns}
        other_columns = {
            name: cells[:PROFILE_ROW_COUNT]
            for name, cells in zip(self._names, batch.columns, strict=True)
            if normalise_column_name(name) not in keys
        }
        profile = TableProfile.from_sample(other_columns, None)
        plan = select_features(self._origin, profile, self._selection, {}).plan
        plan.types = {column.name: plan.types[column.name] for column in self._columns}
        return RecordParser(plan, self._vocabularies, self._names, self._decimal_mark, self.issues)

    def _raise_if_invalid(self, row_count: int) -> None:
        """A number in an ambiguous format is always an error: the prediction would be wrong."""
        for issue in self.issues.issues:
            is_frequent = issue.count > 0.1 * row_count
            if self._is_strict or (issue.column and issue.is_format_error and is_frequent):
                raise issue.to_error(self._origin)
        raise_if_damaged([(self._origin, issue) for issue in self.issues.issues], row_count)
