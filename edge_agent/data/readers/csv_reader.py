"""Splits lines of delimited text into cells, and skips the damaged records."""

import csv
import re
from collections.abc import Iterator, Sequence
from itertools import islice, repeat

from edge_agent.data.readers.csv_header import CsvLayout
from edge_agent.data.readers.issues import IssueLog
from edge_agent.data.readers.raw_table import PlainColumns, RowBatch
from edge_agent.data.readers.text_file import MAX_RECORD_LINE_COUNT

_TOTALS_LABEL = re.compile(r"((grand |sub-?)?totals?|sum|summe|gesamt):?", re.IGNORECASE)


def split_csv_lines(
    lines: Sequence[str], first_line_number: int, layout: CsvLayout, issues: IssueLog
) -> RowBatch:
    delimiter, width = layout.delimiter, len(layout.names)
    text = delimiter.join(lines)
    is_regular = (
        delimiter != " "
        and not any(marker in text for marker in ('"', *layout.header_lines))
        and set(map(str.count, lines, repeat(delimiter))) == {width - 1}
        and delimiter * (width - 1) not in lines
    )
    if is_regular:  # several times faster than the csv module
        line_numbers = range(first_line_number, first_line_number + len(lines))
        batch = RowBatch(line_numbers, PlainColumns(lines, delimiter, width), lines)
    else:
        batch = _split_irregular_lines(lines, first_line_number, layout, issues)
    return _drop_totals_row(batch, issues)


def _split_irregular_lines(
    lines: Sequence[str], first_line_number: int, layout: CsvLayout, issues: IssueLog
) -> RowBatch:
    indices, rows, width = [], [], len(layout.names)
    header = tuple(layout.header_lines[:1])
    for index, cells in _iter_rows(lines, layout):
        line, cause = lines[index], ""
        if cells is None:
            cause = "has an unmatched quotation mark"
        elif line.lstrip("\ufeff") in layout.header_lines or not "".join(cells).strip():
            continue
        elif len(cells) < width or "".join(cells[width:]).strip() or line.endswith(header):
            cause = f"does not have {width} cells"
        else:
            indices.append(index)
            rows.append(cells)
        if cause:
            issues.record_damage(first_line_number + index, cause)
    return RowBatch(
        [first_line_number + index for index in indices],
        list(zip(*rows, strict=False))[:width] or [()] * width,
        [lines[index] for index in indices],
    )


def _iter_rows(lines: Sequence[str], layout: CsvLayout) -> Iterator[tuple[int, list[str] | None]]:
    """Yield each row's index in `lines`, and its cells, or None if its quotes are malformed.

    A line that was cut inside quotes must not swallow the next ones, so parsing resumes after it.
    """
    start = 0
    while (offset := start) < len(lines):
        reader = csv.reader(
            (lines[index] + "\n" for index in range(start, len(lines))),
            delimiter=layout.delimiter,
            skipinitialspace=True,
            strict=True,
        )
        try:
            for cells in reader:
                line_count = offset + reader.line_num - start
                is_plausible = line_count <= MAX_RECORD_LINE_COUNT and (
                    0 <= len(cells) - len(layout.names) <= 1
                )
                if line_count > 1 and not is_plausible:
                    raise csv.Error
                yield start, cells
                start += line_count
        except csv.Error:
            yield start, None
            start += 1


def _drop_totals_row(batch: RowBatch, issues: IssueLog) -> RowBatch:
    """A spreadsheet's totals row is not an example. A "Total" that recurs is a category."""
    if len(batch.records) < 2 or not _TOTALS_LABEL.search(batch.records[-1]):
        return batch
    for cells in islice(batch.columns, 3):
        if _TOTALS_LABEL.fullmatch(cells[-1].strip()) and cells.count(cells[-1]) == 1:
            issues.record_damage(batch.line_numbers[-1], "is a row of totals")
            columns = [column[:-1] for column in batch.columns]
            return RowBatch(batch.line_numbers[:-1], columns, batch.records[:-1])
    return batch
