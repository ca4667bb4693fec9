"""Reader for Parquet files. Cells are converted to text, and then parsed as CSV cells are."""

from collections.abc import Iterator
from pathlib import Path

import xxhash

from edge_agent.data.readers.issues import IssueLog
from edge_agent.data.readers.number_parsing import ASSUMED_DECIMAL_POINT
from edge_agent.data.readers.raw_table import (
    ReadPosition,
    RowBatch,
    make_names_unique,
    validate_table_size,
)
from edge_agent.data.readers.text_file import ContentChangedError
from edge_agent.errors import make_unreadable_file_error
from mec_core.optional_imports import require_dependency

PARQUET_MAGIC = b"PAR1"
_BATCH_CELL_COUNT = 1 << 16
_BATCHES_PER_QUERY = 16  # each query decodes at least one whole row group


class ParquetTable:
    """A `TableFile`. The file cannot grow, so it is either read whole or not at all."""

    default_decimal_mark = ASSUMED_DECIMAL_POINT
    layout = None

    def __init__(self, path: Path) -> None:
        with require_dependency("Reading Parquet"):
            import polars as pl
        self._path = path
        self._errors = (pl.exceptions.PolarsError, pl.exceptions.PanicException)
        try:
            frame = pl.scan_parquet(path.absolute(), glob=False)
            dtypes = frame.collect_schema()
            self._row_count = frame.select(pl.len()).collect().item()
        except self._errors as error:
            raise make_unreadable_file_error(path, error, "save it again as Parquet") from None
        validate_table_size(path, self._row_count, len(dtypes))
        expressions, self.notes = {}, list[str]()
        for index, (name, dtype) in enumerate(dtypes.items()):
            if dtype.is_nested() or dtype == pl.Binary:
                self.notes.append(f"column {name!r} is not a feature (lists or bytes)")
            elif dtype == pl.Duration:
                expressions[name] = pl.nth(index).dt.total_microseconds() / 1e6
            else:
                expressions[name] = pl.nth(index)
        self._frame = frame.select(e.cast(pl.String).fill_null("") for e in expressions.values())
        self.names = make_names_unique(path, list(expressions))
        hasher = xxhash.xxh3_64()
        with path.open("rb") as file:
            while block := file.read(1 << 20):
                hasher.update(block)
            self.position = ReadPosition(length=file.tell(), digest=hasher.hexdigest())
        self.identity = self.position.digest

    def iter_batches(self, start: ReadPosition, issues: IssueLog) -> Iterator[RowBatch]:
        if start.length and start != self.position:
            raise ContentChangedError
        batch_size = max(64, _BATCH_CELL_COUNT // max(1, len(self.names)))
        query_size = _BATCHES_PER_QUERY * batch_size
        try:
            for offset in range(0, 0 if start.length else self._row_count, query_size):
                batches = self._frame.slice(offset, query_size).collect().iter_slices(batch_size)
                for batch_index, batch in enumerate(batches):
                    first_row = offset + batch_index * batch_size + 1
                    columns = [column.to_list() for column in batch]
                    records = list(map(",".join, zip(*columns, strict=True)))
                    yield RowBatch(range(first_row, first_row + len(batch)), columns, records)
        except self._errors as error:
            raise make_unreadable_file_error(self._path, error, "save it again") from None
