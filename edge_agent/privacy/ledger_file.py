"""The ledger's files: the entries as JSON, and the unmasked update IDs in a `.unmasked` file.

`FORMAT_VERSION` covers both. The second file changes in every masked round, so it is overwritten in
place: that takes one flush, and spares the file system's journal and the SD card a new file.
"""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from edge_agent.errors import PolicyRefusalError
from edge_agent.privacy.ledger import EMPTY_SLOT, LedgerState
from mec_core.errors import MecflError
from mec_core.reasons import ReasonCode
from mec_core.system.state_files import (
    StateMigration,
    read_state_file,
    write_atomically,
    write_state_file,
)

FORMAT_VERSION = 2
# Version 2 adds fields that start empty, and lengthens the second file.
_MIGRATIONS: dict[int, StateMigration] = {1: dict}
_VERSION_1_UNMASKED_BYTES = 1025 * len(EMPTY_SLOT)


@contextmanager
def open_ledger(path: Path) -> Iterator[LedgerState]:
    """Yield the state stored at `path`, and write back any changes.

    Each call takes a lock and rereads the files, since two worker processes can briefly overlap.
    """
    unmasked_path = path.with_suffix(".unmasked")
    with path.with_suffix(".lock").open("a") as lock_file:
        fcntl.flock(lock_file, fcntl.LOCK_EX)
        stored_state = _read_state(path, unmasked_path)
        yield (state := stored_state.model_copy())
        has_new_fields = any(
            value != getattr(stored_state, name) for name, value in state if name != "unmasked"
        )
        is_new_buffer = state != stored_state and not _has_size(unmasked_path, len(state.unmasked))
        if has_new_fields or is_new_buffer:
            write_state_file(path, FORMAT_VERSION, state.model_dump())
        if state.unmasked != stored_state.unmasked:
            _write_in_place(unmasked_path, state.unmasked)


def _read_state(path: Path, unmasked_path: Path) -> LedgerState:
    try:
        fields = read_state_file(path, FORMAT_VERSION, _MIGRATIONS) if path.exists() else {}
        state = LedgerState.parse(fields, str(path))
        unmasked = unmasked_path.read_bytes() if unmasked_path.exists() else state.unmasked
        if len(unmasked) == _VERSION_1_UNMASKED_BYTES:
            unmasked = _extend_buffer(unmasked, len(state.unmasked))
        if len(unmasked) != len(state.unmasked):
            raise MecflError(f"{unmasked_path} is corrupt; restore it from a backup, or remove it")
    except MecflError as error:
        raise PolicyRefusalError(
            ReasonCode.PRIVACY_REQUIREMENT_UNMET,
            f"the ledger cannot be read, so the device releases nothing: {error}",
        ) from None
    state.unmasked = unmasked
    return state


def _extend_buffer(buffer: bytes, length: int) -> bytes:
    """Insert empty slots at the write position, which keeps the order of eviction."""
    index = max(0, buffer.find(EMPTY_SLOT))
    padding = EMPTY_SLOT * ((length - len(buffer)) // len(EMPTY_SLOT))
    return buffer[:index] + padding + buffer[index:]


def _has_size(path: Path, size: int) -> bool:
    return path.exists() and path.stat().st_size == size


def _write_in_place(path: Path, contents: bytes) -> None:
    if not _has_size(path, len(contents)):
        with write_atomically(path) as temporary_path:
            temporary_path.write_bytes(contents)
        return
    with path.open("r+b") as file:
        file.write(contents)
        file.flush()
        os.fdatasync(file)
