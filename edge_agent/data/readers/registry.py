"""Selects the reader for a path. The table and image readers are imported on first use."""

import fcntl
import os
import weakref
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from edge_agent.data.dataset import DatasetSplits
from edge_agent.data.readers.arrays import ArrayReader, is_array_source
from edge_agent.data.readers.directory_scan import (
    IMAGE_SUFFIXES,
    ScannedFile,
    format_skipped_files,
    get_suffix,
    scan_files,
    select_table_files,
    sort_logs,
)
from edge_agent.data.selection import ColumnSelection
from mec_core.errors import DataError

if TYPE_CHECKING:
    from edge_agent.data.readers.images import ImageReader
    from edge_agent.data.readers.tables import TableReader

DEFAULT_SELECTION = ColumnSelection()
MIN_SHARED_ROW_COUNT = 5  # on a board, a category or a label in fewer rows never leaves it
MAX_READ_ATTEMPTS = 5


def read_dataset(path: Path, selection: ColumnSelection = DEFAULT_SELECTION) -> DatasetSplits:
    """Read `path` once, without a cache."""
    return DatasetSource(path).read(selection)


class DatasetSource:
    """Reads the data at `path` again and again, and each time processes only what is new.

    One source at a time can use `cache_directory`. Any other reads without it.
    """

    def __init__(self, path: Path, cache_directory: Path | None = None) -> None:
        self.path, self._cache_directory = path, None
        self._result: tuple[object, DatasetSplits] | None = None
        self._exit_stack = ExitStack()
        weakref.finalize(self, self._exit_stack.close)
        if cache_directory:
            cache_directory.mkdir(0o700, parents=True, exist_ok=True)
            descriptor = os.open(cache_directory, os.O_RDONLY)
            self._exit_stack.callback(os.close, descriptor)
            with suppress(BlockingIOError):
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                self._cache_directory = cache_directory

    def close(self) -> None:
        """Release the cache for another source."""
        self._exit_stack.close()

    def read(self, selection: ColumnSelection) -> DatasetSplits:
        """Return the same object as before if neither the files nor `selection` have changed."""
        for _ in range(MAX_READ_ATTEMPTS):
            files = scan_files(self.path)
            if self._result and self._result[0] == (files, selection):
                return self._result[1]
            self._result = None  # released first, because two data sets may not fit in memory
            with suppress(FileNotFoundError):  # a file was rotated after the scan
                splits = self._read_files(files, selection)
                if selection.require_consent and splits.train.min_shared_count is None:
                    train = splits.train.with_min_shared_count(MIN_SHARED_ROW_COUNT)
                    splits = replace(splits, train=train)
                self._result = (files, selection), splits
                return splits
        raise DataError(f"the files in {self.path} are removed faster than they can be read")

    def _read_files(
        self, files: Sequence[ScannedFile], selection: ColumnSelection
    ) -> DatasetSplits:
        path, is_directory = self.path, self.path.is_dir()
        if not (files or is_directory):
            raise DataError(f"{path} is not a file or a directory; check --data")
        if is_array_source(path):
            return self._array_reader.read(files, selection)
        if not is_directory:
            if get_suffix(path.name) in IMAGE_SUFFIXES or "-ubyte" in path.name:
                raise DataError(f"{path} is only part of a data set; give the data set's directory")
            return self._table_reader.read(sort_logs(files) or files, selection)
        tables = select_table_files(files)
        image_count = sum(get_suffix(file.path) in IMAGE_SUFFIXES for file in files)
        if not tables or (selection.label is None and image_count > len(tables)):
            return self._image_reader.read(files, selection)
        splits = self._table_reader.read(sort_logs(tables) or tables, selection)
        skipped_paths = sorted(file.path for file in set(files).difference(tables))
        return replace(splits, notes=splits.notes + format_skipped_files(path, skipped_paths))

    @cached_property
    def _array_reader(self) -> ArrayReader:
        return ArrayReader(self.path)

    @cached_property
    def _table_reader(self) -> "TableReader":
        from edge_agent.data.readers.tables import TableReader

        return TableReader(self.path, self._cache_directory)

    @cached_property
    def _image_reader(self) -> "ImageReader":
        from edge_agent.data.readers.images import ImageReader

        return ImageReader(self.path, self._cache_directory)
