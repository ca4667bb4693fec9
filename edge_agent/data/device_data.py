"""A device's data during jobs: read incrementally, timed, and reported in the agent's log."""

import re
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TypeAlias

from edge_agent.data.dataset import Dataset, DatasetSplits
from edge_agent.data.readers.registry import DatasetSource
from edge_agent.data.score_store import SplitScoreStore
from edge_agent.data.selection import ColumnSelection
from edge_agent.lazy_logger import get_logger
from edge_agent.state_directory import AgentStateDirectory
from mec_core.data.schema import Schema
from mec_core.job.config import Job

# Takes a backbone's name, a function that reads the data, and the selection.
FeatureReader: TypeAlias = Callable[
    [str, Callable[[ColumnSelection], DatasetSplits], ColumnSelection], DatasetSplits
]


class DeviceData:
    """With a `state_directory`, it follows the settings there, and caches what it has parsed.

    `read_seconds` and `read_cpu_seconds` are running totals, to subtract from training times.
    """

    def __init__(
        self,
        path: Path,
        selection: ColumnSelection,
        state_directory: AgentStateDirectory | None = None,
        read_features: FeatureReader | None = None,
    ) -> None:
        self._read_features = read_features
        self._path, self._selection, self._state_directory = path, selection, state_directory
        self._source: DatasetSource | None = None
        self._logged_notes: set[str] = set()
        self._reported_state: tuple[tuple[str, ...], int] | None = None
        self._settings_path = state_directory.settings_path if state_directory else None
        self._settings_bytes: bytes | None = None
        self.score_store = (
            SplitScoreStore(state_directory.split_directory) if state_directory else None
        )
        self.read_seconds = self.read_cpu_seconds = 0.0

    def load(self, job: Job, schema: Schema | None) -> Dataset:
        """Return the same object as before if nothing has changed."""
        wall_start, cpu_start = time.perf_counter(), time.process_time()
        try:
            source = self._get_source()
            selection = replace(self._selection.restrict_to_job(job), schema=schema)
            if job.backbone and self._read_features:
                splits = self._read_features(job.backbone, source.read, selection)
            else:
                splits = source.read(selection)
        finally:
            self.read_seconds += time.perf_counter() - wall_start
            self.read_cpu_seconds += time.process_time() - cpu_start
        self._report(splits)
        return splits.train

    def _get_source(self) -> DatasetSource:
        self._reload_settings()
        if self._source is None or self._source.path != self._path:
            if self._source:
                self._source.close()
            state = self._state_directory
            self._source = DatasetSource(self._path, state.data_cache_directory if state else None)
        return self._source

    def _reload_settings(self) -> None:
        """Apply `edge-agent configure` without a restart. An unchanged file is not parsed again."""
        if not (self._state_directory and self._settings_path):
            return
        content = None
        with suppress(OSError):  # `load_settings` explains the error
            content = self._settings_path.read_bytes()
        if content is None or content != self._settings_bytes:
            settings = self._state_directory.load_settings()
            self._path, self._settings_bytes = Path(settings.data), content
            self._selection = ColumnSelection.from_settings(settings)

    def _report(self, splits: DatasetSplits) -> None:
        """A note is not logged again if only its numbers have changed."""
        if self._reported_state == (splits.notes, splits.skipped_count):
            return
        note_by_key = {re.sub(r"[\d,]+", "", note): note for note in splits.notes}
        for key, note in note_by_key.items():
            if key not in self._logged_notes:
                get_logger().info("data read", note=note)
        self._logged_notes = set(note_by_key)
        if self._state_directory:
            self._state_directory.save_skipped_count(splits.skipped_count)
        self._reported_state = splits.notes, splits.skipped_count
