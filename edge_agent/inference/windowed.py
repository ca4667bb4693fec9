"""Predictions for a log that arrives in batches, by a model that may take windows of it."""

import csv
import math
from collections.abc import Iterable, Iterator
from typing import Any, TextIO

import numpy as np

from edge_agent.data.dataset import Dataset
from edge_agent.data.windows import RowSequence
from edge_agent.inference.csv_cells import escape_formula
from edge_agent.inference.predictor import BATCH_VALUE_COUNT, Predictor
from mec_core.data.sampling import find_period_mismatch
from mec_core.errors import DataError
from mec_core.tensors.weights import Array

MAX_RETAINED_ROW_COUNT = 50_000  # of all recordings together
MIN_PERIOD_ROW_COUNT = 200  # fewer rows do not show the period if their timestamps are coarse
_JSON_KEY_BY_OUTPUT = {"prediction": "predictions", "score": "scores"}


class LogPredictor:
    """Predicts for each row that ends a complete window, or for every row if there is no window.

    It retains each recording's last rows, so that a window can span two batches.
    """

    def __init__(self, predictor: Predictor, row_count: int = 0) -> None:
        self.predictor = predictor
        self.row_count = row_count  # rows are numbered from this plus 1
        self._retained: dict[str, Array] = {}

    def predict_batches(self, batches: Iterable[Dataset]) -> Iterator[tuple[Array, list[Array]]]:
        """Yield row numbers, and the graph's outputs for those rows."""
        for dataset in filter(len, batches):
            row_numbers = self.row_count + 1 + np.arange(len(dataset))
            self.row_count += len(dataset)
            if window := self.predictor.plan.job.window:
                yield from self._predict_windows(dataset, row_numbers, window)
                continue
            for outputs in self.predictor.predict_batches(dataset):
                predicted_rows, row_numbers = np.split(row_numbers, [len(outputs[0])])
                yield predicted_rows, outputs

    def _predict_windows(
        self, dataset: Dataset, row_numbers: Array, window: int
    ) -> Iterator[tuple[Array, list[Array]]]:
        feed, schema = self.predictor.build_feed(dataset), self.predictor.schema
        new_arrays = {"rows": row_numbers, "times": dataset.times, "groups": dataset.groups, **feed}
        arrays = {
            name: np.concatenate([self._retained.get(name, array[:0]), array])
            for name, array in new_arrays.items()
            if array is not None
        }
        rows = arrays["rows"]
        sequence = RowSequence.from_dataset(
            Dataset(rows, rows, times=arrays.get("times"), groups=arrays.get("groups"))
        )
        if dataset.times_are_seconds and sequence.mean_step:
            is_measurable = len(rows) >= (
                window if sequence.mean_step >= 1 else MIN_PERIOD_ROW_COUNT
            )
            mismatch = find_period_mismatch(sequence.mean_step, schema.sample_period)
            if mismatch and is_measurable and not self._retained:
                raise DataError(mismatch.partition(";")[0])
        last_rows = np.sort(sequence.find_windows(np.arange(len(rows)), window, stride=1))
        last_rows = last_rows[rows[last_rows] >= row_numbers[0]]
        retained_rows = sequence.find_last_rows(window - 1)[-MAX_RETAINED_ROW_COUNT:]
        self._retained = {name: array[retained_rows] for name, array in arrays.items()}

        batch_size = max(1, BATCH_VALUE_COUNT // (window * schema.shape[0]))
        for start in range(0, len(last_rows), batch_size):
            indices = sequence.get_window_rows(last_rows[start : start + batch_size], window)
            outputs = self.predictor.run_graph({name: arrays[name][indices] for name in feed})
            yield rows[indices[:, -1]], outputs


class PredictionWriter:
    """Writes CSV, with a new header whenever a new model changes the columns."""

    def __init__(self, stream: TextIO) -> None:
        self._stream, self._writer = stream, csv.writer(stream, lineterminator="\n")
        self._header: list[str] = []
        self.last_row_number = 0

    def write_rows(self, predictor: Predictor, row_numbers: Array, outputs: list[Array]) -> None:
        """Rows up to `last_row_number` are skipped."""
        columns = predictor.plan.task.format_predictions(predictor.schema, outputs)
        if (header := ["row", *map(escape_formula, columns)]) != self._header:
            self._header = header
            self._writer.writerow(header)
        for row in zip(row_numbers.tolist(), *(c.tolist() for c in columns.values()), strict=True):
            if row[0] > self.last_row_number:
                self.last_row_number = row[0]
                self._writer.writerow(
                    f"{cell:.7g}" if isinstance(cell, float) else escape_formula(str(cell))
                    for cell in row
                )
        self._stream.flush()


def write_window_predictions(
    predictor: Predictor, batches: Iterable[Dataset], stream: TextIO
) -> None:
    writer = PredictionWriter(stream)
    for row_numbers, outputs in LogPredictor(predictor).predict_batches(batches):
        writer.write_rows(predictor, row_numbers, outputs)
    if not writer.last_row_number:
        raise _make_short_input_error(predictor)


def collect_window_predictions(
    predictor: Predictor, batches: Iterable[Dataset], max_value_count: float = math.inf
) -> dict[str, Any]:
    """Return the JSON keys: `rows`, each output of the graph, and the task's metadata."""
    result: dict[str, Any] = {}
    value_count = 0
    for row_numbers, outputs in LogPredictor(predictor).predict_batches(batches):
        for name, values in zip(
            ["rows", *predictor.output_names], [row_numbers, *outputs], strict=True
        ):
            result.setdefault(_JSON_KEY_BY_OUTPUT.get(name, name), []).extend(values.tolist())
        if (value_count := value_count + max(output.size for output in outputs)) > max_value_count:
            raise DataError(f"the reply has over {max_value_count:,} values; send fewer rows")
    if not result:
        raise _make_short_input_error(predictor)
    return result | predictor.plan.task.describe_outputs(predictor.schema)


def _make_short_input_error(predictor: Predictor) -> DataError:
    return DataError(
        f"the model requires {predictor.plan.job.window} consecutive rows in ascending time "
        "without a gap, and the input has none; give more rows"
    )
