"""The backbone file: an ONNX graph, stored as the only tensor of a safetensors file.

That container lets servers store, replicate and back up a backbone as they do uploaded weights.
The graph maps `INPUT_NAME`, float32 pixels from 0 to 255 with shape (examples, channels, height,
width), to `OUTPUT_NAME`, float32 features with shape (examples, features).
"""

import re
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from mec_core.errors import ConfigError

INPUT_NAME = "backbone/pixels"
OUTPUT_NAME = "backbone/features"
TENSOR_NAME = "backbone"
MAX_BACKBONE_BYTES = 1 << 30

_CONTENT_NAME = re.compile(r"[0-9a-f]{64}\.safetensors")


def is_content_name(backbone: str) -> bool:
    """Return whether a job's `backbone` is the SHA-256 name of an uploaded file."""
    return bool(_CONTENT_NAME.fullmatch(backbone))


def encode_backbone(graph: bytes) -> bytes:
    """Return the contents of the backbone file for a serialised `graph`."""
    return save({TENSOR_NAME: np.frombuffer(graph, np.uint8)})


def read_backbone(path: Path) -> bytes:
    """Return the serialised graph in the backbone file at `path`."""
    try:
        with safe_open(path, "numpy") as file:
            return bytes(file.get_tensor(TENSOR_NAME).tobytes())
    except (SafetensorError, TypeError) as error:
        raise ConfigError(f"{path.name} is not a backbone file ({error})") from None
