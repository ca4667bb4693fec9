"""A table as batches of text cells, before its columns have types."""

from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import xxhash
from pydantic import BaseModel

from edge_agent.data.dataset import MAX_EXAMPLE_COUNT
from mec_core.data.schema import MAX_COLUMNS, MAX_TEXT_LENGTH, normalise_column_name
from mec_core.errors import DataError
from mec_core.tensors.weights import Array

MAX_CELL_COUNT = 1 << 30


class PlainColumns(Sequence[Sequence[str]]):
    """The columns of lines that have no quotes and `width` cells each, split only on demand."""

    def __init__(self, lines: Sequence[str], delimiter: str, width: int) -> None:
        self._lines, self._delimiter, self._width = lines, delimiter, width
        self._cells_by_index: dict[int, list[str]] = {}

    def __len__(self) -> int:
        return self._width

    def __getitem__(self, index: Any) -> Any:
        index = range(self._width)[index]
        return self._cells_by_index.get(index) or self._all_cells[index :: self._width]

    def load_numbers(self, numeric_indices: set[int], text_indices: set[int]) -> dict[int, Array]:
        """Parse columns in C, which takes half the time of making a string for each cell.

        Return nothing unless every numeric cell is a plain number with a decimal point.
        """
        indices = sorted(numeric_indices | text_indices)
        dtype = [(str(index), float if index in numeric_indices else object) for index in indices]
        with suppress(ValueError):
            table = np.loadtxt(self._lines, dtype, None, self._delimiter, usecols=indices, ndmin=1)
            self._cells_by_index = {
                index: table[str(index)].tolist() for index in text_indices - numeric_indices
            }
            return {index: table[str(index)] for index in numeric_indices}
        return {}

    @cached_property
    def _all_cells(self) -> list[str]:
        return self._delimiter.join(self._lines).split(self._delimiter)


@dataclass(frozen=True)
class RowBatch:
    line_numbers: Sequence[int]
    columns: Sequence[Sequence[str]]
    records: Sequence[str]  # each row's text, which identifies it


class ReadPosition(BaseModel):
    """How much of a file has been read. `digest` is the hash of that part."""

    length: int = 0  # in characters of text, or in bytes of Parquet
    line_count: int = 0
    digest: str = ""


def compute_text_hashes(texts: Iterable[str]) -> Iterable[int]:
    return map(xxhash.xxh3_64_intdigest, map(str.encode, texts))


def make_names_unique(origin: object, names: Sequence[str]) -> list[str]:
    """Strip the names, and number the repeats of a name: "heat", "heat (2)"."""
    if len(names) > MAX_COLUMNS or max(map(len, names), default=0) > MAX_TEXT_LENGTH - 10:
        raise DataError(
            f"{origin} has over {MAX_COLUMNS:,} columns, or a name of over "
            f"{MAX_TEXT_LENGTH - 10} characters; check its header"
        )
    unique_names, counts = [], Counter[str]()
    for name in map(str.strip, names):
        counts[key := normalise_column_name(name)] += 1
        unique_names.append(f"{name} ({counts[key]})" if name and counts[key] > 1 else name)
    return unique_names


def validate_table_size(origin: object, row_count: int, column_count: int) -> None:
    if row_count > MAX_EXAMPLE_COUNT or row_count * column_count > MAX_CELL_COUNT:
        raise DataError(
            f"{origin}: the table exceeds {MAX_EXAMPLE_COUNT:,} rows or {MAX_CELL_COUNT:,} cells; "
            "keep only recent rows"
        )
