"""The model file: named tensors in safetensors format, with the plan in its metadata."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from safetensors import SafetensorError, deserialize, safe_open

from mec_core.errors import ConfigError, MecflError
from mec_core.job.plan import Plan
from mec_core.job.provenance import describe_provenance
from mec_core.system.state_files import check_format_version, write_atomically
from mec_core.tensors.weights import Array, Weights

FORMAT_VERSION = 1
_EXTRA_PREFIX = "mecfl/"  # marks the arrays that are not weights
_NUMPY_DTYPES = {"BOOL": "?"} | {
    f"{kind.upper()}{8 * size}": f"<{kind}{size}" for kind in "fiu" for size in (1, 2, 4, 8)
}
_DTYPE_NAMES = {np.dtype(code): name for name, code in _NUMPY_DTYPES.items() if name != "F8"}


class CorruptModelError(MecflError):
    """A model file is truncated, altered, or in another format."""


@dataclass(frozen=True)
class ModelFile:
    plan: Plan
    weights: Weights
    arrays: Mapping[str, Array]
    note: str


def save_model(
    path: Path, plan: Plan, weights: Weights, arrays: Mapping[str, Array] = {}, note: str = ""
) -> None:
    """Write a model atomically. `arrays` and `note` are opaque data that is stored with it."""
    extras = {
        _EXTRA_PREFIX + name: np.require(array, requirements="C") for name, array in arrays.items()
    }
    header = {"format_version": str(FORMAT_VERSION), "plan": plan.to_json().decode(), "note": note}
    header["checksum"] = _compute_checksum(header, weights, extras)
    with write_atomically(path) as temporary_path:
        _write_tensors(temporary_path, weights.to_tensors() | extras, header)


def load_model(path: Path) -> ModelFile:
    """Read a model and verify its checksum, or raise `CorruptModelError`."""
    with _wrap_format_errors(path), safe_open(path, "numpy") as file:
        header, names = file.metadata(), file.keys()
        version = int(header["format_version"])
        tensors = {name: file.get_tensor(name) for name in names}
    check_format_version(path, version, FORMAT_VERSION)
    with _wrap_format_errors(path):
        plan = Plan.parse(header["plan"], "its plan")
        weights = Weights.from_tensors(plan.layout, tensors)
        extras = {name: array for name, array in tensors.items() if name.startswith(_EXTRA_PREFIX)}
        if header["checksum"] != _compute_checksum(header, weights, extras):
            raise ValueError("checksum mismatch")
    arrays = {name.removeprefix(_EXTRA_PREFIX): array for name, array in extras.items()}
    return ModelFile(plan, weights, arrays, header["note"])


def load_initial_tensors(path: Path) -> tuple[Plan | None, Mapping[str, Array]]:
    """Read the file of `start_from`: a mecfl model with its plan, or a plain state dict."""
    try:
        with safe_open(path, "numpy") as file:
            header = file.metadata() or {}
        if not {"plan", "checksum"} <= header.keys():
            entries = deserialize(path.read_bytes())  # type: ignore[no-untyped-call]
            return None, {name: _decode_tensor(**entry) for name, entry in entries}
    except (SafetensorError, KeyError) as error:
        raise ConfigError(f"{path} cannot be read ({error}); save float32 safetensors") from None
    model = load_model(path)
    return model.plan, model.weights.to_tensors()


def describe_model(plan: Plan, weights: Weights) -> dict[str, Any]:
    """Return the metadata that a caller needs to build inputs and to interpret outputs."""
    return {
        "job": plan.job.name,
        "model_digest": weights.digest,
        "classes": plan.data.classes,
        "shape": None if plan.data.columns else plan.data.shape,
        "numeric_columns": [column.name for column in plan.data.numeric_columns],
        "categorical_columns": [column.name for column in plan.data.categorical_columns],
        "provenance": describe_provenance(plan),
        **plan.task.describe_outputs(plan.data),
    }


def _write_tensors(path: Path, tensors: Mapping[str, Array], metadata: Mapping[str, str]) -> None:
    """Write contiguous `tensors` in the safetensors format.

    The library either copies them all into one buffer, or writes a randomly named file, which a
    killed process would leave behind.
    """
    # The widest types come first, so that every tensor is aligned.
    ordered = sorted(tensors.items(), key=lambda item: (-item[1].itemsize, item[0]))
    entries: dict[str, object] = {"__metadata__": metadata}
    offset = 0
    for name, tensor in ordered:
        span = offset, (offset := offset + tensor.nbytes)
        dtype_name = _DTYPE_NAMES[tensor.dtype]
        entries[name] = {"dtype": dtype_name, "shape": tensor.shape, "data_offsets": span}
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.writelines(tensor.reshape(-1).view(np.uint8).data for _, tensor in ordered)


def _decode_tensor(dtype: str, shape: list[int], data: bytes) -> Array:
    if dtype == "BF16":  # NumPy lacks bfloat16, which is the upper half of a float32
        return (np.frombuffer(data, "<u2").astype("<u4") << 16).view("<f4").reshape(shape)
    return np.frombuffer(data, _NUMPY_DTYPES[dtype]).reshape(shape)


@contextmanager
def _wrap_format_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (MecflError, SafetensorError, KeyError, TypeError, ValueError) as error:
        raise CorruptModelError(f"{path} is damaged, or not a mecfl model ({error})") from None


def _compute_checksum(
    header: Mapping[str, str], weights: Weights, extras: Mapping[str, Array]
) -> str:
    hasher = xxhash.xxh3_128((header["plan"] + header["note"] + weights.digest).encode())
    for name in sorted(extras):
        hasher.update(name.encode())
        hasher.update(extras[name].reshape(-1).view(np.uint8))
    return hasher.hexdigest()
