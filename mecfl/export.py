"""Export of a job's meta-model as ONNX or safetensors."""

import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np

from edge_agent.training.tracing import trace_model
from mec_core.backbones.composition import prepend_backbone
from mec_core.backbones.file import TENSOR_NAME
from mec_core.errors import MecflError
from mec_core.export.onnx_export import export_onnx
from mec_core.export.serialisation import load_model, save_model
from mec_core.job.plan import Plan
from mec_core.tensors.weights import Weights
from mecfl.backbones.preparation import load_backbone
from mecfl.reporting.output_files import write_output_file


def export_model(download: Callable[[Path], None], file: Path) -> str:
    """Convert the checkpoint that `download` writes to `file`, and return the model's digest."""
    validate_export_path(file)
    with tempfile.TemporaryDirectory(dir=file.parent) as directory:
        download(Path(directory, "checkpoint"))
        model = load_model(Path(directory, "checkpoint"))
    write_model(file, model.plan, model.weights)
    return model.weights.digest


def validate_export_path(file: Path) -> None:
    if file.suffix.lower() not in (".onnx", ".safetensors"):
        raise MecflError(f"{file} has no known extension; use .onnx or .safetensors")
    if not file.parent.is_dir():
        raise MecflError(f"the directory {file.parent} does not exist; create it first")


def write_model(file: Path, plan: Plan, weights: Weights) -> None:
    """Write the model, without the defence's per-device state, in the format of `file`'s suffix."""
    backbone = load_backbone(plan.job.backbone) if plan.job.backbone else b""
    with write_output_file(file) as temporary_path:
        if file.suffix.lower() == ".safetensors":
            arrays = {TENSOR_NAME: np.frombuffer(backbone, np.uint8)} if backbone else {}
            save_model(temporary_path, plan, weights, arrays)
        else:
            graph = export_onnx(plan, weights, trace_model(plan, weights))
            if backbone:
                graph, _ = prepend_backbone(backbone, graph, plan.data)
            temporary_path.write_bytes(graph)
