"""Finds the delimiter, the header and any rows of units in the first lines of delimited text."""

import csv
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress

from pydantic import BaseModel

from edge_agent.data.readers.number_parsing import is_missing, is_numeral
from edge_agent.data.readers.timestamps import is_timestamp
from mec_core.data.schema import normalise_column_name
from mec_core.errors import DataError

MAX_HEADER_LINE_NUMBER = 50
MAX_UNIT_ROW_COUNT = 2
DELIMITERS = (",", ";", "\t", "|", " ")


class CsvLayout(BaseModel):
    delimiter: str
    names: list[str]
    header_lines: list[str] = []  # the header and its unit rows, which a restarted logger repeats
    skipped_line_count: int = 0  # before the first record


def detect_layout(
    origin: str,
    lines: Sequence[str],
    expected_keys: Collection[str],
    column_names: Sequence[str] = (),
    sibling_layout: CsvLayout | None = None,
) -> CsvLayout:
    """`expected_keys` are normalised names that the header should have.

    A rotated log often has no header. It then has the layout of its sibling.
    """
    if column_names:
        return _fit_column_names(origin, lines, list(column_names))
    if sibling_layout:
        expected_keys = {*expected_keys, *map(normalise_column_name, sibling_layout.names)} - {""}
    match_count, delimiter, index, header = _find_header(lines, expected_keys)
    is_data = 2 * sum(map(_is_value, header)) >= len(header)
    if sibling_layout and not match_count and (is_data or _has_layout(lines, sibling_layout)):
        return sibling_layout.model_copy(update={"skipped_line_count": 0})
    if is_data and not match_count:
        raise DataError(
            f"{origin} has no header; start it with a row of column names, "
            "or give --column-names A,B,..."
        )
    while not header[-1].strip():
        header.pop()
    rows = [split_line(line, delimiter) for line in lines[index + 1 :]]
    end = index + 1 + _count_unit_rows(rows)
    layout = CsvLayout(
        delimiter=delimiter,
        names=["", *header] if _has_row_names(rows, len(header)) else header,
        header_lines=list(lines[index:end]),
        skipped_line_count=end,
    )
    if sibling_layout and _has_layout(lines[:index], layout):  # records, then a logger's restart
        layout.skipped_line_count = 0
    return layout


def split_line(line: str, delimiter: str) -> list[str]:
    """Return no cells if the line is malformed."""
    with suppress(csv.Error):
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True, strict=True))
    return []


def _is_value(cell: str) -> bool:
    return is_numeral(cell) or is_timestamp(cell)


def _iter_candidates(lines: Sequence[str]) -> Iterator[tuple[str, int, list[str]]]:
    for index, line in enumerate(lines[:MAX_HEADER_LINE_NUMBER]):
        for delimiter in (d for d in DELIMITERS if d == "," or d in line):
            if "".join(cells := split_line(line, delimiter)).strip():
                yield delimiter, index, cells


def _find_header(
    lines: Sequence[str], expected_keys: Collection[str]
) -> tuple[int, str, int, list[str]]:
    """Return the row with the most expected names, then the most words, after its match count.

    Titles contain spaces, so the space ranks below every other delimiter.
    """
    best_rank, best_candidate = (0, False, False, -1), (",", 0, list[str]())
    for candidate in _iter_candidates(lines):
        delimiter, _, cells = candidate
        match_count = sum(normalise_column_name(cell) in expected_keys for cell in cells)
        if match_count < best_rank[0]:
            continue
        word_count = sum(bool(cell.strip()) and not _is_value(cell) for cell in cells)
        if (rank := (match_count, len(cells) > 1, delimiter != " ", word_count)) > best_rank:
            best_rank, best_candidate = rank, candidate
    return best_rank[0], *best_candidate


def _count_cells(cells: Sequence[str]) -> int:
    return len(cells) - (not cells[-1].strip()) if cells else 0


def _has_layout(lines: Sequence[str], layout: CsvLayout) -> bool:
    """Whether most of `lines` are records in `layout`."""
    rows = [split_line(line, layout.delimiter) for line in lines]
    width = len(layout.names)
    return 2 * sum(_count_cells(row) == width and any(map(_is_value, row)) for row in rows) > len(
        rows
    )


def _fit_column_names(origin: str, lines: Sequence[str], names: list[str]) -> CsvLayout:
    def count_fitting_lines(delimiter: str) -> int:
        rows = (split_line(line, delimiter) for line in lines)
        return sum(len(names) in (len(row), _count_cells(row)) for row in rows)

    delimiter = max(DELIMITERS, key=count_fitting_lines)
    if lines and not count_fitting_lines(delimiter):
        width = max(_count_cells(split_line(lines[0], other)) for other in DELIMITERS)
        raise DataError(
            f"{origin} has {width} columns, and --column-names gives {len(names)}; name each one"
        )
    count = _count_unit_rows([split_line(line, delimiter) for line in lines])  # or its own header
    return CsvLayout(
        delimiter=delimiter, names=names, header_lines=list(lines[:count]), skipped_line_count=count
    )


def _count_unit_rows(rows: Sequence[Sequence[str]]) -> int:
    """Count the leading rows that have no value, and a word above a column of numbers."""
    count = next((index for index, row in enumerate(rows) if any(map(_is_value, row))), 0)
    if not 0 < count <= MAX_UNIT_ROW_COUNT:
        return 0
    pairs = zip(rows[0], rows[count], strict=False)
    return count if any(not is_missing(cell) and is_numeral(below) for cell, below in pairs) else 0


def _has_row_names(rows: Sequence[Sequence[str]], header_width: int) -> bool:
    """R starts each row with a unique name, and omits that column from the header."""
    rows = [row for row in rows if row]
    wider_count = sum(len(row) > header_width and bool(row[header_width].strip()) for row in rows)
    return 2 * wider_count > len(rows) == len({row[0] for row in rows})
