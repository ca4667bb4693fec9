"""A board's backbone files, each named by its SHA-256, and their feature caches."""

import hashlib
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from edge_agent.backbones.features import FeatureReader
from edge_agent.data.dataset import DatasetSplits
from edge_agent.data.selection import ColumnSelection
from edge_agent.errors import PolicyRefusalError
from edge_agent.policy import OwnerPolicy
from mec_core.backbones.file import MAX_BACKBONE_BYTES, is_content_name, read_backbone
from mec_core.errors import ConfigError, ProtocolError
from mec_core.messages import BackboneChunk, BackboneProgress
from mec_core.reasons import ReasonCode

if TYPE_CHECKING:
    from edge_agent.backbones.extractor import FeatureExtractor

MAX_STORED_BACKBONES = 3  # in addition to those that stored models require
_BLOCK_BYTES = 1 << 20


class BackboneStore:
    """Receives backbones into `directory`, which is inside the agent's state directory."""

    def __init__(
        self,
        directory: Path,
        get_policy: Callable[[], OwnerPolicy] = OwnerPolicy,
        choose_thread_count: Callable[[], int] = lambda: 1,
    ) -> None:
        self._directory = directory
        self._get_policy, self._choose_thread_count = get_policy, choose_thread_count
        self._reader: tuple[str, FeatureReader] | None = None  # of the last backbone

    def require_backbone(self, name: str) -> Path:
        """Return the file of `name`. Raises `PolicyRefusalError` if it is missing or forbidden."""
        path = self._get_path(name)
        self._check_size(path.stat().st_size if path.exists() else 1)
        if not path.exists():
            raise PolicyRefusalError(ReasonCode.BACKBONE_MISSING)
        return path

    def receive_chunk(self, chunk: BackboneChunk) -> BackboneProgress:
        """Append `chunk` if it continues the partial file, and return the offset to send next."""
        path = self._get_path(chunk.name)
        self._check_size(chunk.size)
        if path.exists():
            return BackboneProgress(chunk.size)
        self._directory.mkdir(0o700, exist_ok=True)
        partial_path = path.with_suffix(".partial")
        if not partial_path.exists():
            self._evict_backbones()
        with partial_path.open("ab") as file:
            if chunk.offset == file.tell() and chunk.offset + len(chunk.data) <= chunk.size:
                file.write(chunk.data)
            if (offset := file.tell()) < chunk.size:
                return BackboneProgress(offset)
            file.flush()
            os.fsync(file)
        try:
            _verify_file(partial_path, path.stem)
            partial_path.replace(path)
        finally:
            partial_path.unlink(missing_ok=True)
        return BackboneProgress(chunk.size)

    def read_features(
        self,
        name: str,
        read: Callable[[ColumnSelection], DatasetSplits],
        selection: ColumnSelection,
    ) -> DatasetSplits:
        """Return `read(selection)` as the features of the backbone `name`."""
        path = self.require_backbone(name)
        if self._reader is None or self._reader[0] != name:
            path.touch()  # eviction goes by modification time
            create_extractor = partial(self._create_extractor, path)
            self._reader = name, FeatureReader(create_extractor, path.with_suffix(".features"))
        return self._reader[1].read_features(read, selection)

    def _create_extractor(self, path: Path) -> "FeatureExtractor":
        from edge_agent.backbones.extractor import FeatureExtractor  # imports onnxruntime

        return FeatureExtractor(read_backbone(path), self._choose_thread_count())

    def _get_path(self, name: str) -> Path:
        if not is_content_name(name):
            raise ProtocolError(f"a backbone's name must be SHA256.safetensors, got {name[:80]!r}")
        return self._directory / name

    def _check_size(self, byte_count: int) -> None:
        max_mib = min(self._get_policy().max_backbone_mib, MAX_BACKBONE_BYTES / 2**20)
        if byte_count > max_mib * 2**20:
            remedy = "use a smaller backbone" if max_mib else "remove `backbone`"
            raise PolicyRefusalError(
                ReasonCode.OWNER_POLICY, f"max_backbone_mib = {max_mib:g}; {remedy}"
            )

    def _evict_backbones(self) -> None:
        """Make room for one more: delete the least recently used that no stored model names."""
        model_headers = b"".join(
            _read_header(path)
            for path in self._directory.parent.rglob("*.safetensors")
            if path.parent != self._directory
        )
        paths = [*self._directory.glob("*.safetensors"), *self._directory.glob("*.partial")]
        unused_paths = [path for path in paths if path.stem.encode() not in model_headers]
        unused_paths.sort(key=lambda path: path.stat().st_mtime_ns, reverse=True)
        for path in unused_paths[MAX_STORED_BACKBONES - 1 :]:
            self._reader = None
            path.unlink()
            path.with_suffix(".features").unlink(missing_ok=True)


def _read_header(path: Path) -> bytes:
    """Return the JSON header of a safetensors file, which contains a model's plan."""
    with path.open("rb") as file:
        return file.read(min(int.from_bytes(file.read(8), "little"), path.stat().st_size))


def _verify_file(path: Path, expected_hash: str) -> None:
    from mec_core.backbones.validation import validate_backbone  # imports `onnx`

    hasher = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(_BLOCK_BYTES):
            hasher.update(block)
    if hasher.hexdigest() != expected_hash:
        raise ConfigError("the received backbone does not match its hash, and was deleted")
    validate_backbone(read_backbone(path))
