"""The buffered updates of an asynchronous job, as one file each."""

import json
from collections.abc import Collection
from pathlib import Path

import numpy as np
import structlog
import xxhash

from mec_core.messages import Update
from mec_core.system.state_files import write_atomically
from mec_core.tensors.compression import EncodedVector
from mec_server.rounds.update_buffer import UpdateBufferStore

# A file has three parts: a line with the checksum of the rest, a line of JSON, and the vector.
_FILE_SUFFIX = ".v1.update"

log = structlog.get_logger()


class FileUpdateBufferStore(UpdateBufferStore):
    """Stores one model's buffers in `directory`.

    `history_id` must change when the model is rolled back or initialised again. Files with another
    ID are then ignored, and deleted with the expired ones.
    """

    def __init__(self, directory: Path, history_id: str) -> None:
        self._directory, self._history_hash = directory, _hash_text(history_id)

    def save_update(self, round_number: int, update: Update) -> None:
        header = {
            "sender": update.sender,
            "round_number": update.round_number,
            "base_digest": update.base_digest,
            "example_count": update.example_count,
            "train_loss": update.train_loss,
            "class_indices": update.class_indices,
            "encoding": update.delta.encoding,
            "size": update.delta.size,
        }
        header_line = json.dumps(header).encode() + b"\n"
        checksum = xxhash.xxh3_64(header_line)
        checksum.update(update.delta.data)
        self._directory.mkdir(0o700, parents=True, exist_ok=True)
        name = self._get_prefix(round_number) + _hash_text(update.sender) + _FILE_SUFFIX
        with write_atomically(self._directory / name) as path, path.open("wb") as file:
            file.write(checksum.hexdigest().encode() + b"\n" + header_line)
            file.write(update.delta.data.data)

    def load_updates(self, round_number: int) -> list[Update]:
        paths = self._directory.glob(f"{self._get_prefix(round_number)}*{_FILE_SUFFIX}")
        return [update for path in paths if (update := _read_update(path))]

    def delete_updates(self, kept_rounds: Collection[int] = ()) -> None:
        kept_prefixes = tuple(map(self._get_prefix, kept_rounds))
        for path in self._directory.glob("*"):  # includes temporary files left by a crash
            if not path.name.startswith(kept_prefixes):
                path.unlink(missing_ok=True)

    def _get_prefix(self, round_number: int) -> str:
        return f"{self._history_hash}-{round_number}-"


def _read_update(path: Path) -> Update | None:
    """Return None for a damaged file. Its device is then asked to train again."""
    checksum, _, contents = path.read_bytes().partition(b"\n")
    if checksum != xxhash.xxh3_64_hexdigest(contents).encode():
        log.warning("buffered update is damaged", path=str(path))
        return None
    header_line, _, data = contents.partition(b"\n")
    header = json.loads(header_line)
    return Update(
        header["round_number"],
        header["base_digest"],
        frozenset({header["sender"]}),
        header["example_count"],
        EncodedVector(header["encoding"], header["size"], np.frombuffer(data, np.uint8)),
        train_loss=header["train_loss"],
        class_indices=tuple(header.get("class_indices", ())),
    )


def _hash_text(text: str) -> str:
    return xxhash.xxh3_64_hexdigest(text.encode())
