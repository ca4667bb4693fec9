"""Lets a model with a backbone take raw images."""

from pathlib import Path

from mec_core.backbones.composition import prepend_backbone
from mec_core.backbones.file import TENSOR_NAME, is_content_name, read_backbone
from mec_core.data.schema import Schema
from mec_core.errors import MecflError
from mec_core.export.serialisation import ModelFile


def attach_backbone(model: ModelFile, model_path: Path, head_graph: bytes) -> tuple[bytes, Schema]:
    """Return the whole graph and its input schema.

    An exported file contains its backbone. On a board, it is in the directory beside the model.
    """
    name = model.plan.job.backbone
    if TENSOR_NAME in model.arrays:
        backbone_graph = model.arrays[TENSOR_NAME].tobytes()
    elif is_content_name(name) and (path := model_path.parent / "backbones" / name).exists():
        backbone_graph = read_backbone(path)
    else:
        raise MecflError(f"the backbone of {model_path} is missing; deploy the model again")
    return prepend_backbone(backbone_graph, head_graph, model.plan.data)
