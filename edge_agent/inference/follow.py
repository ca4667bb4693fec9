"""Predictions for a log as it grows, as `tail -F` would print its lines."""

import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TextIO

from edge_agent.data.readers.raw_table import ReadPosition, RowBatch
from edge_agent.data.readers.table_file import TableFile, open_table_file
from edge_agent.data.readers.text_file import ContentChangedError
from edge_agent.data.selection import ColumnSelection
from edge_agent.inference.inputs import InputParser, restrict_to_schema
from edge_agent.inference.predictor import Predictor
from edge_agent.inference.windowed import LogPredictor, PredictionWriter
from mec_core.errors import DataError

POLL_SECONDS = 0.2


def follow_log(
    path: Path,
    get_predictor: Callable[[], Predictor],
    selection: ColumnSelection,
    stream: TextIO,
    stop: threading.Event,
) -> None:
    """Write a prediction for each row of `path`, present or future, until `stop` is set.

    Row numbers continue when the log is rotated or truncated. A newly deployed model takes over
    from the next row.
    """
    if not get_predictor().schema.columns or not path.is_file():
        raise DataError(f"--follow requires a model of a table and a log file, got {path}")
    writer, log_predictor = PredictionWriter(stream), LogPredictor(get_predictor())
    while not stop.is_set():
        predictor, previous_row_count = log_predictor.predictor, log_predictor.row_count
        file_selection = restrict_to_schema(
            replace(selection, group_by=predictor.plan.job.group_by), predictor.schema
        )
        if (table := _open_if_complete(path, file_selection)) is None:
            stop.wait(POLL_SECONDS)
            continue
        parser = InputParser(
            str(path), file_selection, table.names, table.default_decimal_mark, False
        )

        def iter_rows(
            table: TableFile, parser: InputParser, model: Predictor
        ) -> Iterator[RowBatch]:
            position, inode = ReadPosition(), path.stat().st_ino
            while path.stat().st_ino == inode and get_predictor() is model:
                yield from table.iter_batches(position, parser.issues)
                position = table.position
                if stop.wait(POLL_SECONDS):
                    return

        with suppress(ContentChangedError, FileNotFoundError):  # the log was rotated
            batches = parser.parse_batches(iter_rows(table, parser, predictor), allow_empty=True)
            for row_numbers, outputs in log_predictor.predict_batches(batches):
                writer.write_rows(predictor, row_numbers, outputs)
            if get_predictor() is not predictor:  # it reads the file again, for its first window
                log_predictor = LogPredictor(get_predictor(), previous_row_count)


def _open_if_complete(path: Path, selection: ColumnSelection) -> TableFile | None:
    """Return None until the file has a header and one whole row, which show its format."""
    with suppress(FileNotFoundError), path.open("rb") as file:
        if file.readline(1 << 20).endswith(b"\n") and file.readline(1 << 20).endswith(b"\n"):
            return open_table_file(path, selection)
    return None
