"""Reads images in one directory per class. A later call decodes only the new files."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from unicodedata import normalize

import numpy as np
import xxhash
from PIL import Image, ImageOps

from edge_agent.data.dataset import Dataset, DatasetSplits
from edge_agent.data.readers.directory_scan import (
    IMAGE_SUFFIXES,
    ScannedFile,
    format_skipped_files,
    get_suffix,
)
from edge_agent.data.readers.image_cache import ImageCache
from edge_agent.data.readers.image_decoding import decode_image, open_image
from edge_agent.data.readers.issues import is_format_in_doubt
from edge_agent.data.selection import ColumnSelection
from edge_agent.data.spill_buffer import require_spill_space
from mec_core.errors import DataError
from mec_core.tensors.weights import Array

DEFAULT_IMAGE_SIZE = 64  # for images that are large, or differ in size
MAX_NATIVE_IMAGE_SIZE = 128  # images of one size are not resized up to this side length
SAMPLE_IMAGE_COUNT = 200  # images from which the shape is inferred

_TEST_SPLIT_NAMES = ("test", "val", "valid", "validation")

LabelledFile = tuple[ScannedFile, str]


class ImageReader:
    """With a `cache_directory` it reads for a device, which has no use for a test split."""

    def __init__(self, directory: Path, cache_directory: Path | None = None) -> None:
        self._directory, self._cache_directory = directory, cache_directory
        self._train_split, self._test_split = _SplitReader(cache_directory), _SplitReader(None)
        self._shape_by_size: dict[int | None, tuple[int, ...]] = {}

    def read(self, files: Sequence[ScannedFile], selection: ColumnSelection) -> DatasetSplits:
        train_files, test_files, skipped_paths = _assign_labels(self._directory, files)
        if not train_files:
            raise DataError(
                f"{self._directory} contains no tables, IDX files or directories of images; "
                "put images in one directory for each class"
            )
        paths, encode_image = [file.path for file, _ in train_files], selection.encode_image
        shape = () if encode_image else self._choose_shape(paths, selection)
        train, errors = self._train_split.read(train_files, shape, encode_image)
        test = None
        if test_files and not self._cache_directory:
            test, test_errors = self._test_split.read(test_files, shape, encode_image)
            errors += test_errors
        notes = []
        if shape:
            size, mode = f"{shape[2]}×{shape[1]}", "greyscale" if shape[0] == 1 else "colour"
            notes.append(f"{self._directory}: images are read at {size}, in {mode}")
        notes += [f"skipped an image: {error}" for error in errors[:3]]
        notes += [f"and {len(errors) - 3:,} more unreadable images"] * (len(errors) > 3)
        notes += format_skipped_files(self._directory, skipped_paths)
        return DatasetSplits(train, test, tuple(notes), len(errors))

    def _choose_shape(self, paths: Sequence[str], selection: ColumnSelection) -> tuple[int, ...]:
        if selection.schema and len(selection.schema.shape) == 3:
            return selection.schema.shape
        if (size := selection.image_size) not in self._shape_by_size:
            self._shape_by_size[size] = _infer_image_shape(paths, size)
        return self._shape_by_size[size]


class _SplitReader:
    def __init__(self, cache_directory: Path | None) -> None:
        self._cache_directory = cache_directory
        self._cache: ImageCache | None = None
        self._cache_key: object = None
        self._error_by_id: dict[int, DataError] = {}

    def read(
        self,
        files: Sequence[LabelledFile],
        shape: tuple[int, ...],
        encode_image: Callable[[Path], Array] | None,
    ) -> tuple[Dataset, list[DataError]]:
        """Return the readable images, and an error for each other one."""
        file_by_id = {_compute_version_id(file): (file.path, label) for file, label in files}
        self._error_by_id = {i: error for i, error in self._error_by_id.items() if i in file_by_id}
        decode = encode_image or partial(decode_image, shape=shape)
        if self._cache is None or self._cache_key != (shape, encode_image):
            self._cache_key = shape, encode_image
            self._cache = (
                ImageCache(None, _find_feature_shape(files, encode_image), is_deep=True)
                if encode_image
                else ImageCache(self._cache_directory, shape, is_deep=False)
            )
        if not self._decode_new_files(self._cache, file_by_id, decode):
            self._cache = ImageCache(self._cache_directory, shape, is_deep=True)
            self._decode_new_files(self._cache, file_by_id, decode)
        errors = list(self._error_by_id.values())
        if is_format_in_doubt(len(errors), len(self._cache.ids)):
            raise errors[0]
        paths, labels = zip(*map(file_by_id.__getitem__, self._cache.ids), strict=True)
        slots = self._cache.map_slots()
        dataset = Dataset(
            slots["pixels"],
            np.array(labels),
            is_resizable=encode_image is None,
            record_keys=np.array(slots["key"]),
            image_paths=np.array(paths, object),
        )
        return dataset, errors

    def _decode_new_files(
        self,
        cache: ImageCache,
        file_by_id: dict[int, tuple[str, str]],
        decode: Callable[[Path], Array],
    ) -> bool:
        """Return False if an image has more bits than the cache's pixels."""
        cache.retain(file_by_id)
        known_ids = {*cache.ids, *self._error_by_id}
        new_files = [(i, path) for i, (path, _) in file_by_id.items() if i not in known_ids]
        if new_files:
            origin, byte_count = Path(new_files[0][1]).parent, len(new_files) * cache.slot_bytes
            require_spill_space(origin, byte_count, self._cache_directory)
        for version_id, path in new_files:
            try:
                pixels = decode(Path(path))
                content_hash = xxhash.xxh3_64_intdigest(Path(path).read_bytes())
            except DataError as error:
                self._error_by_id[version_id] = error
                continue
            if pixels.dtype != np.uint8 and not cache.is_deep:
                return False
            cache.add(version_id, content_hash, pixels)
        return True


def _find_feature_shape(
    files: Sequence[LabelledFile], encode_image: Callable[[Path], Array]
) -> tuple[int, ...]:
    for file, _ in files[:-1]:
        with suppress(DataError):
            return encode_image(Path(file.path)).shape
    return encode_image(Path(files[-1][0].path)).shape


def _compute_version_id(file: ScannedFile) -> int:
    """The inode is left out, because FAT and exFAT renumber theirs at each mount."""
    return xxhash.xxh3_64_intdigest(os.fsencode(f"{file.path} {file.version[1]} {file.version[2]}"))


def _assign_labels(
    directory: Path, files: Sequence[ScannedFile]
) -> tuple[list[LabelledFile], list[LabelledFile], list[str]]:
    """Return the training images, the test images and the paths of all other files."""
    prefix_length = len(os.path.join(directory, ""))  # noqa: PTH118
    parts_by_file = [(file, file.path[prefix_length:].split("/")) for file in files]
    split_names = {parts[0].lower() for _, parts in parts_by_file if len(parts) > 2}
    test_name = next((name for name in _TEST_SPLIT_NAMES if name in split_names), None)
    train_files, test_files, skipped_paths = list[LabelledFile](), list[LabelledFile](), list[str]()
    for file, parts in parts_by_file:
        split_name = parts.pop(0).lower() if "train" in split_names else "train"
        is_image = len(parts) > 1 and get_suffix(file.path) in IMAGE_SUFFIXES
        if is_image and split_name in ("train", test_name):
            label = normalize("NFC", parts[0].strip())  # macOS stores NFD
            (train_files if split_name == "train" else test_files).append((file, label))
        else:
            skipped_paths.append(file.path)
    return train_files, test_files, skipped_paths


def _infer_image_shape(paths: Sequence[str], image_size: int | None) -> tuple[int, ...]:
    sizes, channel_count = set(), 1
    for path in paths[:: -(-len(paths) // SAMPLE_IMAGE_COUNT)]:
        with suppress(DataError), open_image(path) as image:
            # Applying the orientation decodes the image, and matters only if its size is kept.
            is_small = max(image.size) <= MAX_NATIVE_IMAGE_SIZE
            sizes.add((ImageOps.exif_transpose(image) if is_small else image).size)
            channel_count = max(channel_count, 1 if Image.getmodebase(image.mode) == "L" else 3)
    width, height = max(sizes, default=(0, 0))
    if image_size or len(sizes) != 1 or max(width, height) > MAX_NATIVE_IMAGE_SIZE:
        width = height = image_size or DEFAULT_IMAGE_SIZE
    return channel_count, height, width
