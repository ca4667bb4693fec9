"""Parsed records, and how far each file has been read. With a directory, it survives restarts.

The cache can always be rebuilt from the data, so nothing is synced to disk: a checksum detects the
effects of a power cut.
"""

import os
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import xxhash
from pydantic import BaseModel

from edge_agent.data.readers.column_plan import ParsePlan
from edge_agent.data.readers.column_types import ColumnType
from edge_agent.data.readers.csv_header import CsvLayout
from edge_agent.data.readers.directory_scan import FileVersion
from edge_agent.data.readers.issues import IssueLog
from edge_agent.data.readers.raw_table import ReadPosition
from edge_agent.data.readers.record_parser import build_record_dtype
from edge_agent.data.spill_buffer import SpillBuffer
from mec_core.tensors.weights import Array

SAVE_INTERVAL_SECONDS = 60  # of the manifest, while few records arrive; spares the SD card
_BLOCK_BYTES = 1 << 20
_MAX_IN_MEMORY_BYTES = 8 << 20


class CachedFile(BaseModel):
    """One file's content, under any name: rotation renames it and compresses it."""

    id: int
    identity: str
    versions: list[FileVersion] = []  # of the paths that are known to have this content
    position: ReadPosition = ReadPosition()
    row_count: int = 0
    first_time: float | None = None
    decimal_mark: str = ""
    absent_columns: list[str] = []
    issues: IssueLog = IssueLog()
    notes: list[str] = []


class Manifest(BaseModel):
    plan: ParsePlan | None = None
    files: list[CachedFile] = []
    vocabularies: dict[str, list[str]] = {}
    next_file_id: int = 0
    byte_count: int = 0
    checksum: str = ""
    # These two outlast a change of the plan.
    layout: CsvLayout | None = None  # for files whose header has been rotated away
    revised_types: dict[str, ColumnType] = {}


class TableCache:
    def __init__(self, directory: Path | None) -> None:
        self._path = directory / "table.v1.records" if directory else None
        self._buffer, self._hasher = SpillBuffer(_MAX_IN_MEMORY_BYTES), xxhash.xxh3_64()
        self._saved_time, self._saved_byte_count = time.monotonic(), 0
        self.manifest = Manifest()
        self.generation = 0  # changes whenever existing records move
        if self._path:
            self._load(self._path)

    def reset(self, plan: ParsePlan | None) -> None:
        manifest = self.manifest
        self.manifest = Manifest(
            plan=plan, layout=manifest.layout, revised_types=manifest.revised_types
        )
        self._clear_records()

    def append(self, records: Array) -> None:
        data = records.tobytes()
        if self._path:
            with self._path.open("ab") as file:
                file.write(data)
        else:
            self._buffer.write(data)
        self._hasher.update(data)
        self.manifest.byte_count += len(data)

    def get_records(self) -> Array:
        assert self.manifest.plan
        dtype = build_record_dtype(self.manifest.plan)
        if self._path and self.manifest.byte_count:
            return np.asarray(np.memmap(self._path, dtype, "r"))
        return self._buffer.to_array(dtype)

    def compact(self) -> None:
        """Remove the records of deleted files, once they are most of the cache."""
        records = self.get_records()
        if len(records) <= 2 * sum(file.row_count for file in self.manifest.files):
            return
        self._clear_records()  # `records` still maps the old file
        file_ids, step = [file.id for file in self.manifest.files], _BLOCK_BYTES // records.itemsize
        for start in range(0, len(records), step + 1):
            block = records[start : start + step + 1]
            self.append(block[np.isin(block["file_id"], file_ids)])

    def save(self) -> None:
        is_recent = time.monotonic() - self._saved_time < SAVE_INTERVAL_SECONDS
        if not self._path or (
            is_recent and self.manifest.byte_count < 1.01 * self._saved_byte_count
        ):
            return
        self.manifest.checksum = self._hasher.hexdigest()
        temporary_path = self._path.with_suffix(".tmp")
        temporary_path.write_text(self.manifest.model_dump_json(), "utf-8")
        temporary_path.replace(self._path.with_suffix(".json"))
        self._saved_time, self._saved_byte_count = time.monotonic(), self.manifest.byte_count

    def _clear_records(self) -> None:
        self._buffer, self._hasher = SpillBuffer(_MAX_IN_MEMORY_BYTES), xxhash.xxh3_64()
        self.manifest.byte_count = self._saved_byte_count = 0
        self.generation += 1
        if self._path:
            self._path.unlink(missing_ok=True)

    def _load(self, path: Path) -> None:
        with suppress(OSError, ValueError):
            self.manifest = Manifest.model_validate_json(path.with_suffix(".json").read_bytes())
            os.truncate(path, self.manifest.byte_count)
            with path.open("rb") as file:
                while block := file.read(_BLOCK_BYTES):
                    self._hasher.update(block)
        if self._hasher.hexdigest() != self.manifest.checksum:
            self.reset(None)
        self._saved_byte_count = self.manifest.byte_count
