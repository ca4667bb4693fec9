"""JSON objects as rows. A nested object's keys become columns named "outer.inner"."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

from edge_agent.data.readers.issues import IssueLog
from edge_agent.data.readers.raw_table import RowBatch
from mec_core.data.schema import normalise_column_name

# Numbers stay text, so that they are parsed exactly as the cells of a CSV file are.
JSON_DECODER = json.JSONDecoder(parse_float=str, parse_int=str, parse_constant=str)

_normalise_name = lru_cache(1 << 14)(normalise_column_name)


def find_json_names(lines: Sequence[str]) -> list[str]:
    """Return the keys that occur in `lines`, or none unless most lines are JSON objects."""
    rows = [_parse_object(line) for line in lines if line.strip()]
    if 2 * sum(row is not None for row in rows) < len(rows):
        return []
    name_by_key = {_normalise_name(name): name for row in rows for name in row or ()}
    return list(name_by_key.values())


def split_json_lines(
    lines: Sequence[str], first_line_number: int, names: Sequence[str], issues: IssueLog
) -> RowBatch:
    line_numbers, rows, records = [], [], []
    for line_number, line in enumerate(lines, first_line_number):
        if (row := _parse_object(line)) is not None:
            line_numbers.append(line_number)
            rows.append({_normalise_name(name): cell for name, cell in row.items()})
            records.append(line)
        elif line.strip():
            issues.record_damage(line_number, "is not a JSON object")
    columns = [[row.get(key, "") for row in rows] for key in map(_normalise_name, names)]
    return RowBatch(line_numbers, columns, records)


def flatten_object(value: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    """Yield column names and cells. A list is not a cell, and is omitted."""
    for key, item in value.items():
        name = f"{prefix}{key}".encode(errors="replace").decode()  # JSON allows lone surrogates
        if isinstance(item, dict):
            yield from flatten_object(item, f"{name}.")
        elif isinstance(item, str):
            yield name, item.encode(errors="replace").decode()
        elif not isinstance(item, list):
            yield name, "" if item is None else json.dumps(item)


def _parse_object(line: str) -> dict[str, str] | None:
    with suppress(ValueError, RecursionError):
        if isinstance(value := JSON_DECODER.decode(line), dict):
            return dict(flatten_object(value))
    return None
