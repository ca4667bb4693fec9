"""The features of each image, stored on disk so that a backbone runs once per image.

The file is a sequence of fixed-size records, and each new record is appended at once, so an
interrupted extraction loses nothing. A record's checksum detects what a power cut leaves.
"""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import xxhash

from mec_core.system.state_files import write_atomically
from mec_core.tensors.weights import Floats

_KEY_BYTES = 16
_CHECKSUM_BYTES = 8


class FeatureCache:
    """Maps an image's contents to its `feature_count` features."""

    def __init__(self, path: Path, feature_count: int) -> None:
        self._path = path
        self._record_bytes = _KEY_BYTES + 4 * feature_count + _CHECKSUM_BYTES
        self._offset_by_key: dict[bytes, int] = {}
        self._used_keys: set[bytes] = set()
        path.touch(0o600)
        with path.open("r+b") as file:
            self._size = 0
            while len(record := file.read(self._record_bytes)) == self._record_bytes:
                if record[-_CHECKSUM_BYTES:] == xxhash.xxh3_64_digest(record[:-_CHECKSUM_BYTES]):
                    self._offset_by_key[record[:_KEY_BYTES]] = self._size
                self._size += self._record_bytes
            if record:
                file.truncate(self._size)

    def get_features(self, contents: bytes, compute_features: Callable[[], Floats]) -> Floats:
        """Return the stored features of `contents`, after computing them if there are none."""
        self._used_keys.add(key := xxhash.xxh3_128_digest(contents))
        if key in self._offset_by_key:
            with self._path.open("rb") as file:
                file.seek(self._offset_by_key[key])
                record = file.read(self._record_bytes)
            if record.startswith(key):  # unless another process has rewritten the file
                return np.frombuffer(record[_KEY_BYTES:-_CHECKSUM_BYTES], "<f4")
        features = compute_features()
        record = key + features.astype("<f4").tobytes()
        with self._path.open("ab") as file:
            self._offset_by_key[key] = file.tell()
            file.write(record + xxhash.xxh3_64_digest(record))
        self._size += self._record_bytes
        return features

    def remove_unused(self) -> None:
        """Drop the records that were not requested, once they are most of the file."""
        keys = sorted(
            self._used_keys & self._offset_by_key.keys(), key=self._offset_by_key.__getitem__
        )
        if 2 * len(keys) * self._record_bytes >= self._size:
            return
        with (
            write_atomically(self._path) as temporary_path,
            self._path.open("rb") as source,
            temporary_path.open("wb") as destination,
        ):
            for key in keys:
                source.seek(self._offset_by_key[key])
                destination.write(source.read(self._record_bytes))
        self._offset_by_key = {key: index * self._record_bytes for index, key in enumerate(keys)}
        self._size = len(keys) * self._record_bytes
