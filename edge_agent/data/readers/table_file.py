"""One table file, in any format, as batches of text cells."""

import difflib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Protocol

from edge_agent.data.readers.csv_header import MAX_HEADER_LINE_NUMBER, CsvLayout, detect_layout
from edge_agent.data.readers.csv_reader import split_csv_lines
from edge_agent.data.readers.issues import IssueLog
from edge_agent.data.readers.json_lines import find_json_names, split_json_lines
from edge_agent.data.readers.number_parsing import ASSUMED_DECIMAL_POINT
from edge_agent.data.readers.parquet import PARQUET_MAGIC, ParquetTable
from edge_agent.data.readers.raw_table import (
    ReadPosition,
    RowBatch,
    compute_text_hashes,
    make_names_unique,
)
from edge_agent.data.readers.text_file import MAX_LINE_LENGTH, TextFile
from edge_agent.data.selection import ColumnSelection
from edge_agent.errors import PrivateDataError
from mec_core.data.schema import normalise_column_name
from mec_core.errors import DataError


class TableFile(Protocol):
    names: list[str]
    notes: list[str]
    identity: str  # a hash of the first record, which neither renaming nor compression changes

    @property
    def default_decimal_mark(self) -> str:
        """The mark to assume if no number shows it. Empty if no assumption is safe."""

    @property
    def layout(self) -> CsvLayout | None: ...

    @property
    def position(self) -> ReadPosition:
        """Where `iter_batches` has stopped."""

    def iter_batches(self, start: ReadPosition, issues: IssueLog) -> Iterator[RowBatch]:
        """Yield the rows after `start`. Raise `ContentChangedError` if those before it changed."""


def open_table_file(
    path: Path,
    selection: ColumnSelection,
    sibling_layout: CsvLayout | None = None,
    may_grow: bool = True,
) -> TableFile:
    """Unless the file `may_grow`, a last line is read even if it has no line terminator."""
    with path.open("rb") as file:
        if file.read(len(PARQUET_MAGIC)) == PARQUET_MAGIC:
            return ParquetTable(path)
    return TextTable(path, selection, sibling_layout, may_grow)


def require_columns(origin: object, names: Sequence[str], required_names: Sequence[str]) -> None:
    keys = set(map(normalise_column_name, names))
    for name in required_names:
        if (key := normalise_column_name(name)) not in keys:
            raise make_column_error(origin, names, f"has no column {name!r}; check the name", key)


def make_column_error(
    origin: object, names: Sequence[str], problem: str, key: str = ""
) -> PrivateDataError:
    """List the names most similar to `key`. They are private: the header may be a data row."""

    def compute_similarity(name: str) -> float:
        return difflib.SequenceMatcher(None, key, normalise_column_name(name)).ratio()

    names = sorted(filter(None, names), key=compute_similarity, reverse=True)
    listing = ", ".join(map(repr, names[:12])) + (", ..." if names[12:] else "")
    return PrivateDataError(f"{origin} {problem} (it has {listing})", f"{origin} {problem}")


class TextTable:
    """A `TableFile` of delimited text or JSON Lines."""

    def __init__(
        self,
        path: Path,
        selection: ColumnSelection,
        sibling_layout: CsvLayout | None,
        may_grow: bool,
    ) -> None:
        self._file, self._may_grow = TextFile(path), may_grow
        head = self._file.read_head(2 * MAX_HEADER_LINE_NUMBER)
        lines = [line.rstrip("\n").rpartition("\0")[2] for line in head]
        self.layout: CsvLayout | None = None
        self.notes: list[str] = []
        self._skipped_line_count = 0
        if not (names := find_json_names(lines)):
            if "".join(line.strip()[:2] for line in lines[:2]).startswith(("[{", "{")):
                raise DataError(f"{path} is not JSON Lines; write one JSON object on each line")
            expected_names = filter(None, [selection.label, *selection.required_columns])
            expected_keys = set(map(normalise_column_name, expected_names))
            self.layout = detect_layout(
                str(path), lines, expected_keys, selection.column_names, sibling_layout
            )
            names, self._skipped_line_count = self.layout.names, self.layout.skipped_line_count
            if self._skipped_line_count > 1:
                self.notes.append(
                    f"the first {self._skipped_line_count} lines are titles, names or units"
                )
        self.names = make_names_unique(path, names)
        self.notes += [
            f"the repeated column {name.strip()!r} is renamed {unique_name!r}"
            for name, unique_name in zip(names, self.names, strict=True)
            if name.strip() != unique_name
        ]
        first_record = next(filter(str.strip, lines[self._skipped_line_count :]), "")
        self.identity = str(*compute_text_hashes([first_record]))
        self._header_notes = tuple(self.notes)

    @property
    def default_decimal_mark(self) -> str:
        """Spreadsheets write semicolons in locales whose decimal mark is the comma."""
        return "" if self.layout and self.layout.delimiter == ";" else ASSUMED_DECIMAL_POINT

    @property
    def position(self) -> ReadPosition:
        return self._file.position

    def iter_batches(self, start: ReadPosition, issues: IssueLog) -> Iterator[RowBatch]:
        previous_columns: Sequence[Sequence[str]] = [()]
        for line_number, lines in self._file.iter_chunks(start, issues):
            if (batch := self._split_lines(lines, line_number, issues)).records:
                previous_columns = batch.columns
                yield batch
        if not (line := self._file.unterminated_line).strip():
            return
        line_number = self.position.line_count + 1
        batch = self._split_lines([line], line_number, IssueLog() if self._may_grow else issues)
        if batch.records and (
            not self._may_grow
            or not self.layout
            or (
                not start.length
                and _is_complete_cell(batch.columns[-1][0], line, previous_columns[-1])
            )
        ):
            self._file.accept_unterminated_line()
            yield batch
        elif self._may_grow:
            self.notes = [
                *self._header_notes,
                f"line {line_number} may be unfinished, and waits until it has a line terminator",
            ]

    def _split_lines(self, lines: list[str], line_number: int, issues: IssueLog) -> RowBatch:
        skipped_count = max(0, self._skipped_line_count + 1 - line_number)
        lines, line_number = lines[skipped_count:], line_number + skipped_count
        text = "".join(lines)
        if "\0" in text or "\ufffd" in text or len(text) >= MAX_LINE_LENGTH:
            lines = [_clean_line(line, n, issues) for n, line in enumerate(lines, line_number)]
        if self.layout:
            return split_csv_lines(lines, line_number, self.layout, issues)
        return split_json_lines(lines, line_number, self.names, issues)


def _clean_line(line: str, line_number: int, issues: IssueLog) -> str:
    """After a power cut, the file system leaves NUL bytes, and the logger's next record follows."""
    if "\0" in line:
        issues.record_damage(line_number, "contains NUL bytes")
        line = line.rpartition("\0")[2]
    if "\ufffd" in line:
        issues.record_damage(line_number, "is not valid text in the file's encoding")
    elif len(line) >= MAX_LINE_LENGTH:
        issues.record_damage(line_number, "is over 1 MiB")
    else:
        return line
    return ""


def _is_complete_cell(cell: str, line: str, previous_cells: Sequence[str]) -> bool:
    """Whether the last cell of an unterminated `line` is evidently whole, as editors save it."""
    if line.endswith('"'):
        return True
    distinct_cells = set(previous_cells)
    if any(other != cell and other.startswith(cell) for other in distinct_cells):
        return False
    decimal_counts = {len(other.partition(".")[2]) for other in {cell, *distinct_cells}}
    return cell in distinct_cells or (
        len(distinct_cells) > 1 and max(decimal_counts) == min(decimal_counts) > 0
    )
