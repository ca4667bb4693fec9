"""Turns a job's `backbone` into a backbone file, in a cache on the operator's machine."""

import hashlib
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from mec_core.backbones.file import (
    MAX_BACKBONE_BYTES,
    encode_backbone,
    is_content_name,
    read_backbone,
)
from mec_core.errors import ConfigError
from mec_core.system.state_files import write_atomically

_TIMM_NAME = re.compile(r"timm/(\w[\w.-]*)")


def resolve_backbone_path(keys: Mapping[str, Any], directory: Path) -> dict[str, Any]:
    """Return the keys of a job file in `directory`, to which an ONNX `backbone` is relative."""
    backbone = keys.get("backbone")
    if isinstance(backbone, str) and backbone.lower().endswith(".onnx"):
        return {**keys, "backbone": str((directory / backbone).absolute())}
    return dict(keys)


def prepare_job_backbone(
    keys: Mapping[str, Any], upload: Callable[[Path], object] = lambda path: None
) -> dict[str, Any]:
    """Return the job's `keys` with `backbone` replaced by the name of its file, after `upload`."""
    backbone, image_size = str(keys.get("backbone") or ""), keys.get("image_size")
    if not backbone:
        return dict(keys)
    if is_content_name(backbone) and not get_cache_path(backbone).exists():
        return dict(keys)  # the server may have it from an earlier job
    if image_size is not None and not (isinstance(image_size, int) and image_size > 0):
        raise ConfigError(f"image_size must be a positive integer, got {image_size!r}")
    path = get_cache_path(backbone) if is_content_name(backbone) else _convert(backbone, image_size)
    upload(path)
    result = {**keys, "backbone": path.name}
    declared = keys.get("declared")
    is_protected = keys.get("epsilon") or keys.get("protection", "tls") != "tls"
    if is_protected and isinstance(declared, Mapping) and "shape" not in declared:
        from mec_core.backbones.validation import validate_backbone

        count = validate_backbone(read_backbone(path)).feature_count
        result["declared"] = {
            "shape": [count],
            "mean": [0] * count,
            "scale": [1] * count,
            **declared,
        }
    return result


def load_backbone(name: str, download: Callable[[Path], object] | None = None) -> bytes:
    """Return the graph of the backbone file `name`, from the cache or else with `download`."""
    if not is_content_name(name):
        raise ConfigError(f"the model's backbone has the invalid name {name[:80]!r}")
    if not (path := get_cache_path(name)).exists():
        if download is None:
            raise ConfigError(f"the backbone {name} is not in {path.parent}; export the job again")
        with write_atomically(path) as temporary_path:
            download(temporary_path)
    return read_backbone(path)


def store_backbone(graph: bytes) -> Path:
    """Write the backbone file of `graph` to the cache, and return its path."""
    contents = encode_backbone(graph)
    path = get_cache_path(f"{hashlib.sha256(contents).hexdigest()}.safetensors")
    if not path.exists():
        with write_atomically(path) as temporary_path:
            temporary_path.write_bytes(contents)
    return path


def get_cache_path(name: str) -> Path:
    """Return the path of the file `name` in the cache, whose directory is created if necessary."""
    directory = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "mecfl/backbones")
    directory.mkdir(0o700, parents=True, exist_ok=True)
    return directory / name


def _convert(backbone: str, image_size: int | None) -> Path:
    from mecfl.backbones.conversion import convert_onnx_model, convert_timm_model

    if backbone.lower().endswith(".onnx"):
        if not (path := Path(backbone)).is_file():
            raise ConfigError(f"backbone: {path} is not a file; check the path")
        with path.open("rb") as file:
            return store_backbone(convert_onnx_model(file.read(MAX_BACKBONE_BYTES + 1), image_size))
    if not (match := _TIMM_NAME.fullmatch(backbone)):
        raise ConfigError(f'backbone must be "timm/NAME" or an .onnx file, got {backbone[:100]!r}')
    # Another version of torch could export other bytes, which every board would download again.
    link = get_cache_path(f"{match[1]}-{image_size or 'default'}")
    if not link.exists():
        path = store_backbone(convert_timm_model(match[1], image_size))
        link.unlink(missing_ok=True)
        link.symlink_to(path.name)
    return link.resolve()
