"""Predictions as CSV and as JSON."""

import csv
import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any, TextIO

from edge_agent.inference.csv_cells import escape_formula
from edge_agent.inference.inputs import InferenceInputs
from edge_agent.inference.predictor import Predictor
from edge_agent.inference.windowed import collect_window_predictions, write_window_predictions
from mec_core.errors import DataError
from mec_core.tensors.weights import Array


def write_predictions_csv(predictor: Predictor, inputs: InferenceInputs, stream: TextIO) -> None:
    if predictor.plan.job.window:
        write_window_predictions(predictor, inputs.batches, stream)
        return
    cell_by_class = {name: escape_formula(name) for name in predictor.schema.classes}
    file_names = [escape_formula(str(path)) for path in inputs.image_paths]
    row_names = iter(file_names) if file_names else map(str, itertools.count(1))
    writer = csv.writer(stream, lineterminator="\n")
    for batch_index, (predictions, *probabilities) in enumerate(_predict_all(predictor, inputs)):
        if batch_index == 0:  # so that nothing is written if the input does not match the model
            header = ["file" if file_names else "row", "prediction"]
            writer.writerow([*header, "confidence"] if probabilities else header)
        if probabilities:
            confidences = probabilities[0].max(axis=1).astype(float).round(4).tolist()
            rows = zip(map(cell_by_class.__getitem__, predictions), confidences, strict=True)
            writer.writerows((next(row_names), *row) for row in rows)
        else:
            writer.writerows((next(row_names), f"{value:.7g}") for value in predictions.tolist())


def build_predictions_json(
    predictor: Predictor, inputs: InferenceInputs, max_example_count: float = math.inf
) -> dict[str, Any]:
    if predictor.plan.job.window:
        max_value_count = max_example_count * predictor.output_count
        result = format_outputs_json(predictor, [])
        result |= collect_window_predictions(predictor, inputs.batches, max_value_count)
    else:
        result = format_outputs_json(predictor, _predict_all(predictor, inputs), max_example_count)
    return result | {"notes": inputs.notes}


def format_outputs_json(
    predictor: Predictor, batches: Iterable[list[Array]], max_example_count: float = math.inf
) -> dict[str, Any]:
    """Return the model's identity, and the graph's outputs for each of `batches` as lists."""
    result = {key: predictor.description[key] for key in ("job", "model_digest", "classes")}
    for outputs in batches:
        for key, values in zip(("predictions", "probabilities"), outputs, strict=False):
            result.setdefault(key, []).extend(values.tolist())
        if len(result["predictions"]) > max_example_count:
            raise DataError(f"there are over {max_example_count:,} examples; send fewer at a time")
    return result


def _predict_all(predictor: Predictor, inputs: InferenceInputs) -> Iterator[list[Array]]:
    return itertools.chain.from_iterable(map(predictor.predict_batches, inputs.batches))
