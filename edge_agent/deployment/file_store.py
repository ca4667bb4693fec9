"""The served model on a board's disk.

One file holds the personalised model, the meta-model and their version, so one rename switches
all three.
"""

import shutil
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from edge_agent.deployment.store import ServedModel
from edge_agent.served_model_file import (
    GLOBAL_GRAPH_KEY,
    GLOBAL_WEIGHTS_KEY,
    GRAPH_KEY,
    select_global_model,
)
from edge_agent.state_directory import AgentStateDirectory
from edge_agent.training.tracing import trace_model
from mec_core.base_model import FrozenModel
from mec_core.deployment import ModelVersion, ServingStatus
from mec_core.export.serialisation import CorruptModelError, load_model, save_model
from mec_core.system.state_files import write_atomically
from mec_core.tensors.weights import Array


class _DeploymentNote(FrozenModel):
    version: ModelVersion
    detail: str


class FileModelStore:
    """A `ServedModelStore` in an agent's state directory."""

    def __init__(self, state_directory: AgentStateDirectory) -> None:
        self._current_path = state_directory.personal_model_path
        self._previous_path = state_directory.path / "previous.safetensors"
        self._status_path = state_directory.path / "serving.json"
        self._private_verdict_path = state_directory.path / "private-verdict"

    def load_current(self) -> ServedModel | None:
        return _load_if_valid(self._current_path)

    def load_previous(self) -> ServedModel | None:
        return _load_if_valid(self._previous_path)

    def replace_current(self, model: ServedModel) -> None:
        assert model.version
        assert model.global_weights
        arrays = dict(model.graphs or _trace_graphs(model))
        if model.is_personalised:
            arrays[GLOBAL_WEIGHTS_KEY] = model.global_weights.vector
        note = _DeploymentNote(version=model.version, detail=model.detail).to_json().decode()
        with ExitStack() as stack:
            # The previous file is replaced last, so that a failed write changes neither file.
            if self._current_path.exists():
                temporary_path = stack.enter_context(write_atomically(self._previous_path))
                shutil.copyfile(self._current_path, temporary_path)
            save_model(self._current_path, model.plan, model.weights, arrays, note)

    def save_status(self, status: ServingStatus) -> None:
        with write_atomically(self._status_path) as temporary_path:
            temporary_path.write_bytes(status.to_json())

    def mark_private_verdict(self) -> None:
        with write_atomically(self._private_verdict_path):
            pass

    def has_private_verdict(self) -> bool:
        return self._private_verdict_path.exists()


def _load_if_valid(path: Path) -> ServedModel | None:
    try:
        model = load_model(path)
    except (FileNotFoundError, CorruptModelError):
        return None
    graphs = {
        name: model.arrays[name] for name in (GRAPH_KEY, GLOBAL_GRAPH_KEY) if name in model.arrays
    }
    if not model.note:
        return ServedModel(model.plan, model.weights, None, None, graphs=graphs)
    note = _DeploymentNote.parse(model.note, str(path))
    global_weights = select_global_model(model).weights
    return ServedModel(model.plan, model.weights, global_weights, note.version, note.detail, graphs)


def _trace_graphs(model: ServedModel) -> dict[str, Array]:
    """Return the ONNX graphs that inference needs to run without torch. Most families need none."""
    weights_by_name = {GRAPH_KEY: model.weights}
    if model.is_personalised and model.global_weights:
        weights_by_name[GLOBAL_GRAPH_KEY] = model.global_weights
    return {
        name: np.frombuffer(graph, np.uint8)
        for name, weights in weights_by_name.items()
        if (graph := trace_model(model.plan, weights))
    }
