"""Readers for numeric arrays: `.npz` files and directories of IDX files."""

import gzip
import math
import tokenize
import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import replace
from io import BufferedIOBase
from pathlib import Path
from typing import IO

import numpy as np
import xxhash
from numpy.lib import format as npy
from numpy.typing import DTypeLike

from edge_agent.data.dataset import MAX_EXAMPLE_COUNT, Dataset, DatasetSplits
from edge_agent.data.readers.directory_scan import ScannedFile
from edge_agent.data.readers.number_parsing import MAX_MAGNITUDE
from edge_agent.data.selection import ColumnSelection
from edge_agent.data.spill_buffer import SpillBuffer, require_spill_space
from edge_agent.errors import make_unreadable_file_error
from mec_core.data.schema import Schema, TableHeader
from mec_core.errors import DataError
from mec_core.tensors.weights import Array

MAX_SERIES_CHANNEL_COUNT = 16  # with more on both axes, a 3-D array is greyscale images

_SHARD_ROW_ARRAYS = ("times", "groups", "file_ids")
_ARRAY_NAMES = (
    *("x", "y", "x_train", "y_train", "x_test", "y_test"),
    *("header", "is_shard", "times_are_seconds", *_SHARD_ROW_ARRAYS),
)
_DTYPE_BY_IDX_CODE = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}
_CORRUPT_FILE_ERRORS = (
    ValueError,
    KeyError,
    IndexError,
    EOFError,
    OSError,
    RuntimeError,
    SyntaxError,
    tokenize.TokenError,
    zlib.error,
    zipfile.BadZipFile,
)


def is_array_source(path: Path) -> bool:
    return any(path.glob("*-images?idx*")) if path.is_dir() else path.suffix.lower() == ".npz"


class ArrayReader:
    """Array files are not appended to, so they are read again in full if they change."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._result: tuple[Sequence[ScannedFile], DatasetSplits] | None = None

    def read(self, files: Sequence[ScannedFile], selection: ColumnSelection) -> DatasetSplits:
        schema = selection.schema
        if (
            self._result
            and self._result[0] == files
            and not (schema and self._result[1].train.find_input_mismatch(schema))
        ):
            return self._result[1]
        self._result = None
        if self._path.is_dir():
            splits = read_idx(self._path)
        else:
            splits = read_npz(self._path, selection.require_labels, schema)
        if selection.require_consent:  # a board remembers each record's split score
            train = replace(splits.train, record_keys=_compute_row_hashes(splits.train))
            splits = replace(splits, train=train)
        self._result = files, splits
        return splits


def _compute_row_hashes(dataset: Dataset) -> Array:
    hashes = (xxhash.xxh3_64_intdigest(row.tobytes()) for row in np.asarray(dataset.x))
    return np.fromiter(hashes, np.uint64, len(dataset))


def read_npz(
    path: Path, require_labels: bool = True, schema: Schema | None = None
) -> DatasetSplits:
    try:
        with zipfile.ZipFile(path) as archive:
            names = [name.removesuffix(".npy") for name in archive.namelist()]
            arrays = {
                name: _read_npy_array(path, archive.open(f"{name}.npy"))
                for name in _ARRAY_NAMES
                if name in names
            }
    except _CORRUPT_FILE_ERRORS as error:
        remedy = "save numeric arrays with numpy.savez"
        raise make_unreadable_file_error(path, error, remedy) from None
    header = None
    if "header" in arrays:
        header = TableHeader.parse(arrays["header"].tobytes(), str(path), DataError)

    def build_split(suffix: str) -> Dataset | None:
        x, y = arrays.get(f"x{suffix}"), arrays.get(f"y{suffix}")
        if x is None or (y is None and require_labels):
            return None
        if "is_shard" not in arrays:
            return build_validated_dataset(path, x, y, header, schema)
        _validate_arrays(path, x, y := np.zeros(len(x)) if y is None else y, allow_nan=True)
        return Dataset(
            x,
            y,
            header,
            times=arrays.get("times"),
            times_are_seconds=bool(arrays.get("times_are_seconds")),
            groups=arrays.get("groups"),
            file_ids=arrays.get("file_ids"),
            min_shared_count=1,
        )

    train = build_split("") or build_split("_train")
    if train is None:
        raise DataError(
            f"{path} contains the arrays {sorted(names)[:9]}; save x and y, or x_train and y_train"
        )
    return DatasetSplits(train, build_split("_test"))


def write_npz(path: Path, dataset: Dataset) -> None:
    """Write a shard for the demo, which reads back exactly as a simulated device would hold it."""
    arrays = {name: getattr(dataset, name) for name in ("x", "y", *_SHARD_ROW_ARRAYS)}
    arrays |= {"is_shard": True, "times_are_seconds": dataset.times_are_seconds}
    if dataset.header:
        arrays["header"] = np.frombuffer(dataset.header.to_json(), np.uint8)
    np.savez(path, **{name: array for name, array in arrays.items() if array is not None})


def read_idx(directory: Path) -> DatasetSplits:
    def read_split(*prefixes: str) -> Dataset | None:
        for prefix in prefixes:
            images_path = min(directory.glob(f"*{prefix}-images?idx*"), default=None)
            labels_path = min(directory.glob(f"*{prefix}-labels?idx*"), default=None)
            if images_path and labels_path:
                x, y = _read_idx_array(images_path), _read_idx_array(labels_path)
                return build_validated_dataset(images_path, x, y)
        return None

    train = read_split("train")
    if train is None:
        raise DataError(
            f"{directory} lacks train-images-idx3-ubyte or train-labels-idx1-ubyte; copy both there"
        )
    return DatasetSplits(train, read_split("t10k", "test"))


def build_validated_dataset(
    origin: object,
    x: Array,
    y: Array | None,
    header: TableHeader | None = None,
    schema: Schema | None = None,
) -> Dataset:
    """Validate untrusted arrays, and put the channels first. `y` is None for prediction inputs."""
    y = np.zeros(x.shape[:1], np.uint8) if y is None else y
    if y.ndim == 2 and y.shape[1] == 1:
        y = y[:, 0]
    elif y.ndim == 2 and y.size and y.dtype.kind in "biuf" and _is_one_hot(y):
        y = y.argmax(axis=1)
    _validate_arrays(origin, x, y, allow_nan=header is not None)
    if y.dtype.kind == "S":
        y = np.char.decode(y.astype(np.bytes_), "utf-8", "backslashreplace")
    return Dataset(_move_channels_first(x, schema), y, header)


def _is_one_hot(y: Array) -> bool:
    return bool(((y == 0) | (y == 1)).all() and (y.sum(axis=1) == 1).all())


def _move_channels_first(x: Array, schema: Schema | None) -> Array:
    """A 3-D array is windows of a few channels, or else greyscale images."""
    if x.ndim == 3:
        shorter, longer = sorted(x.shape[1:])
        is_series = x.dtype != np.uint8 and shorter < longer and shorter <= MAX_SERIES_CHANNEL_COUNT
        if len(schema.shape) == 3 if schema else not is_series:
            return x[:, None]
        is_last = x.shape[1:] != schema.shape if schema else x.shape[2] == shorter
        x = x.transpose(0, 2, 1) if is_last else x
    elif x.ndim == 4 and x.shape[3] <= 4 < x.shape[1]:  # channels last, as in Keras
        x = x.transpose(0, 3, 1, 2)
    return x if isinstance(x, np.memmap) else np.ascontiguousarray(x)


def _validate_arrays(origin: object, x: Array, y: Array, allow_nan: bool) -> None:
    if y.ndim != 1 or not 2 <= x.ndim <= 4 or len(x) != len(y) or not x.size:
        raise DataError(
            f"{origin}: x has shape {x.shape} and y has shape {y.shape}; "
            "give one row or image, and one label, for each example"
        )
    if len(y) > MAX_EXAMPLE_COUNT:
        raise DataError(f"{origin} has over {MAX_EXAMPLE_COUNT:,} examples; use fewer")
    if x.dtype.kind not in "biuf" or not (allow_nan or _is_within_range(x)):
        raise DataError(f"{origin}: x contains values that are not finite numbers; replace them")
    if y.dtype.kind not in "biufUS" or (
        y.dtype.kind == "f" and not (allow_nan or _is_within_range(y))
    ):
        raise DataError(f"{origin}: y must contain strings or finite numbers; label every example")


def _is_within_range(array: Array) -> bool:
    return float(array.min()) > -MAX_MAGNITUDE and float(array.max()) < MAX_MAGNITUDE


def _read_npy_array(path: Path, stream: IO[bytes]) -> Array:
    is_version_1 = npy.read_magic(stream) == (1, 0)
    read_header = npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0
    shape, is_fortran_order, dtype = read_header(stream)
    if dtype.hasobject:
        raise ValueError("it contains pickled objects")
    values = _read_values(path, stream, dtype, math.prod(shape))
    return values.reshape(shape, order="F" if is_fortran_order else "C")


def _read_idx_array(path: Path) -> Array:
    try:
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as stream:
            _, _, type_code, axis_count = stream.read(4)
            shape = np.frombuffer(stream.read(4 * axis_count), ">u4", count=axis_count).tolist()
            dtype = _DTYPE_BY_IDX_CODE[type_code]
            return _read_values(path, stream, dtype, math.prod(shape)).reshape(shape)
    except _CORRUPT_FILE_ERRORS as error:
        raise DataError(f"{path} is not a valid IDX file ({error}); copy it again") from None


def _read_values(
    path: Path, stream: IO[bytes] | BufferedIOBase, dtype: DTypeLike, value_count: int
) -> Array:
    buffer, remaining_bytes = SpillBuffer(), value_count * np.dtype(dtype).itemsize
    require_spill_space(path, remaining_bytes)
    while remaining_bytes > 0 and (chunk := stream.read(min(remaining_bytes, 1 << 20))):
        buffer.write(chunk)
        remaining_bytes -= len(chunk)
    if remaining_bytes or stream.read(1):
        raise ValueError("its length does not match its header")
    return buffer.to_array(dtype)
