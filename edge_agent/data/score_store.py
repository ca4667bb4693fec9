"""Stores each record's split score, so that no growth or rotation of the data can change it."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from mec_core.system.state_files import write_atomically
from mec_core.tensors.weights import Array

MAX_ABSENT_RECORD_COUNT = 500_000  # remembered after they leave the data, in case they return

_ENTRY_DTYPE = np.dtype([("key", "<u8"), ("score", "<f8")])
_OCCURRENCE_STEP = np.uint64(0x9E3779B97F4A7C15)  # odd, so each occurrence has its own key


@dataclass
class _LoadedScores:
    entries: Array
    # The previous result, of which a log that has only grown reuses all.
    record_keys: Array = field(default_factory=lambda: np.empty(0, np.uint64))
    scores: Array = field(default_factory=lambda: np.empty(0))


class SplitScoreStore:
    """Has one append-only file of (key, score) entries for each kind of split."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._loaded_by_name: dict[str, _LoadedScores] = {}

    def get_scores(
        self, name: str, record_keys: Array, assign_scores: Callable[[Array], Array]
    ) -> Array:
        """Return the score of each record. New scores are durable before they are returned.

        `assign_scores` receives the scores with NaN for each new record, and fills those in.
        """
        path = self._directory / f"{name}.v1"
        loaded = self._load(name, path)
        start = _count_common_prefix(record_keys, loaded.record_keys)
        unique_keys = _make_keys_unique(record_keys, start)
        scores = np.concatenate([loaded.scores[:start], _find_scores(loaded.entries, unique_keys)])
        if (is_new := np.isnan(scores[start:])).any():
            scores = assign_scores(scores)
            new_entries = _build_entries(unique_keys[is_new], scores[start:][is_new])
            _append_entries(path, new_entries)
            loaded.entries = np.concatenate([loaded.entries, new_entries])
        if len(loaded.entries) > 2 * (len(record_keys) + MAX_ABSENT_RECORD_COUNT):
            present_entries = _build_entries(_make_keys_unique(record_keys, 0), scores)
            recent_entries = loaded.entries[-MAX_ABSENT_RECORD_COUNT:]
            loaded.entries = np.concatenate([recent_entries, present_entries])
            with write_atomically(path) as temporary_path:
                temporary_path.write_bytes(loaded.entries.tobytes())
        loaded.record_keys, loaded.scores = np.array(record_keys), scores
        return scores

    def _load(self, name: str, path: Path) -> _LoadedScores:
        self._directory.mkdir(0o700, parents=True, exist_ok=True)
        if not path.exists():
            path.touch(0o600)
        entry_count, torn_bytes = divmod(path.stat().st_size, _ENTRY_DTYPE.itemsize)
        if torn_bytes:
            os.truncate(path, entry_count * _ENTRY_DTYPE.itemsize)
        loaded = self._loaded_by_name.get(name)
        if loaded is None or len(loaded.entries) != entry_count:
            loaded = self._loaded_by_name[name] = _LoadedScores(np.fromfile(path, _ENTRY_DTYPE))
        return loaded


def _build_entries(keys: Array, scores: Array) -> Array:
    entries = np.empty(len(keys), _ENTRY_DTYPE)
    entries["key"], entries["score"] = keys, scores
    return entries


def _append_entries(path: Path, entries: Array) -> None:
    with path.open("ab") as file:
        file.write(entries.tobytes())
        file.flush()
        os.fsync(file.fileno())


def _count_common_prefix(keys: Array, other_keys: Array) -> int:
    length = min(len(keys), len(other_keys))
    differs = keys[:length] != other_keys[:length]
    return int(differs.argmax()) if differs.any() else length


def _make_keys_unique(record_keys: Array, start: int) -> Array:
    """Return a distinct key for each record from `start` on. Identical records are numbered."""
    if start == len(record_keys):
        return record_keys[:0]
    _, is_repeated = _search_keys(np.sort(record_keys[start:]), record_keys[:start])
    keys = np.concatenate([record_keys[:start][is_repeated], record_keys[start:]])
    order = np.argsort(keys, kind="stable")
    occurrences = np.arange(len(keys)) - np.searchsorted(keys[order], keys[order])
    keys[order] += occurrences.astype(np.uint64) * _OCCURRENCE_STEP
    return keys[int(is_repeated.sum()) :]


def _find_scores(entries: Array, keys: Array) -> Array:
    scores = np.full(len(keys), np.nan)
    if len(keys):
        order = np.argsort(keys)
        indices, is_found = _search_keys(keys[order], entries["key"])
        scores[order[indices[is_found]]] = entries["score"][is_found]
    return scores


def _search_keys(sorted_keys: Array, keys: Array) -> tuple[Array, Array]:
    """Return the index of each of `keys` in `sorted_keys`, and whether it is there."""
    indices = np.searchsorted(sorted_keys, keys).clip(max=len(sorted_keys) - 1)
    return indices, sorted_keys[indices] == keys
