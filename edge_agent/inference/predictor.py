"""Runs a saved model with onnxruntime, and reloads it when the worker saves a newer one."""

import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
import xxhash

from edge_agent.data.dataset import Dataset
from edge_agent.inference.typed_rows import TypedRowParser
from edge_agent.onnx_session import create_inference_session
from edge_agent.served_model_file import select_global_model
from mec_core.errors import DataError, MecflError
from mec_core.export.serialisation import ModelFile, describe_model, load_model
from mec_core.tensors.weights import Array

BATCH_VALUE_COUNT = 1 << 15  # a convolution's activations are many times larger than its input
_CHECKSUM_BYTES = 16


class Predictor:
    def __init__(
        self, model_path: Path, cache_path: Path | None = None, use_global_model: bool = False
    ) -> None:
        model = load_model(model_path)
        if use_global_model:
            model = select_global_model(model)
            cache_path = cache_path and cache_path.with_stem(f"{cache_path.stem}-global")
        self.plan, self.schema = model.plan, model.plan.data
        self.output_count = model.plan.output_count
        self.description = describe_model(model.plan, model.weights)
        graph = _load_cached_graph(model, cache_path) if cache_path else _build_graph(model)
        if model.plan.job.backbone:
            from edge_agent.backbones.inference import attach_backbone  # imports `onnx`

            graph, self.schema = attach_backbone(model, model_path, graph)
            self.description["shape"] = self.schema.shape
        self.typed_row_parser = TypedRowParser(self.schema)
        self._session = create_inference_session(graph)
        self.output_names = [output.name for output in self._session.get_outputs()]

    def predict_batches(self, dataset: Dataset) -> Iterator[list[Array]]:
        """Yield the graph's outputs for each batch: predictions, then any class probabilities."""
        self._validate_inputs(dataset)
        batch_size = max(1, BATCH_VALUE_COUNT // math.prod(self.schema.shape))
        for start in range(0, len(dataset), batch_size):
            rows = np.arange(start, min(start + batch_size, len(dataset)))
            yield self.run_graph(self._select_features(dataset, rows))

    def build_feed(self, dataset: Dataset) -> dict[str, Array]:
        """Return the raw features of every row, by the name of the graph's input."""
        self._validate_inputs(dataset)
        return self._select_features(dataset, np.arange(len(dataset)))

    def run_graph(self, feed: dict[str, Array]) -> list[Array]:
        outputs: list[Array] = self._session.run(None, feed)
        if not np.isfinite(outputs[-1]).all():
            raise DataError("the model's output is not finite; check the input's units")
        return outputs

    def _validate_inputs(self, dataset: Dataset) -> None:
        if mismatch := dataset.find_input_mismatch(self.schema):
            cause = mismatch.partition(";")[0]  # the remedy applies only to training
            raise DataError(f"the input does not match the model: {cause}")

    def _select_features(self, dataset: Dataset, rows: Array) -> dict[str, Array]:
        feed = {"x": dataset.get_numeric_features(rows, self.schema)} if self.schema.mean else {}
        if self.schema.categorical_columns:
            feed["categories"] = dataset.get_categorical_features(rows, self.schema)
        return feed


class ReloadingPredictor:
    """Follows the file at `model_path`. The worker replaces it atomically."""

    def __init__(
        self, model_path: Path, cache_path: Path | None = None, use_global_model: bool = False
    ) -> None:
        self._model_path, self._cache_path = model_path, cache_path
        self._use_global_model = use_global_model
        self._file_version: tuple[int, int] | None = None
        self._predictor: Predictor | None = None

    def get_predictor(self) -> Predictor:
        try:
            stat = self._model_path.stat()
        except FileNotFoundError:
            raise MecflError(
                f"no model is deployed to {self._model_path.parent} yet; see `mecfl models`"
            ) from None
        file_version = stat.st_ino, stat.st_mtime_ns
        if self._predictor is None or self._file_version != file_version:
            self._predictor = Predictor(self._model_path, self._cache_path, self._use_global_model)
            self._file_version = file_version
        return self._predictor


def _build_graph(model: ModelFile) -> bytes:
    from mec_core.export.onnx_export import export_onnx

    traced_graph = model.arrays["graph"].tobytes() if "graph" in model.arrays else b""
    return export_onnx(model.plan, model.weights, traced_graph)


def _load_cached_graph(model: ModelFile, cache_path: Path) -> bytes:
    """Avoid importing `onnx`, which takes longer than the rest of a short `predict`.

    The file starts with a checksum of the graph and its model, so a stale or truncated cache is
    rebuilt.
    """

    def compute_checksum(graph: bytes) -> bytes:
        return xxhash.xxh3_128_digest(f"{model.plan.id}{model.weights.digest}".encode() + graph)

    with suppress(OSError), cache_path.open("rb") as file:
        if file.read(_CHECKSUM_BYTES) == compute_checksum(graph := file.read()):
            return graph
    graph = _build_graph(model)
    with suppress(OSError):  # the directory may be read-only, or the disk full
        cache_path.touch(0o600)
        cache_path.write_bytes(compute_checksum(graph) + graph)
    return graph
