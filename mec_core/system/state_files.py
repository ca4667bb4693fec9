"""State files and directories: atomic writes, format versions, migrations and locking."""

import fcntl
import json
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeAlias

from mec_core.errors import MecflError
from mec_core.system.file_ownership import run_as_directory_owner

CONFIG_DIRECTORY = Path("/etc/mecfl")
LOCK_FILENAME = "lock"

StateMigration: TypeAlias = Callable[[dict[str, Any]], dict[str, Any]]


class StateDirectoryLockedError(MecflError):
    """Another process holds the state directory's lock."""


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path with mode 0600, and on success fsync it and rename it to `path`."""
    temporary_path = path.with_name(f".{path.name}.draft")
    try:
        temporary_path.touch(0o600)
        yield temporary_path
        _sync_to_disk(temporary_path)
        temporary_path.replace(path)
        _sync_to_disk(path.parent)
    except BaseException:
        temporary_path.unlink(missing_ok=True)
        raise


def write_state_file(path: Path, version: int, state: Mapping[str, Any]) -> None:
    """Write `state` atomically as JSON, with its format `version`."""
    with run_as_directory_owner(path.parent), write_atomically(path) as temporary_path:
        temporary_path.write_text(json.dumps({"version": version, **state}, indent=2))


def read_state_file(
    path: Path, version: int, migrations: Mapping[int, StateMigration] | None = None
) -> dict[str, Any]:
    """Return the state in `path`, migrated to format `version`.

    `migrations[n]` converts a state of version n to version n + 1. The file changes only at the
    next `write_state_file`: a reader may hold no lock, so a write here could undo a newer one.
    """
    try:
        state: dict[str, Any] = json.loads(path.read_bytes())
        stored_version = state.pop("version")
        check_format_version(path, stored_version, version)
        for source_version in range(stored_version, version):
            state = (migrations or {})[source_version](state)
    except (ValueError, KeyError, TypeError, AttributeError):
        raise MecflError(f"{path} is damaged; restore it from a backup, or remove it") from None
    return state


def check_format_version(path: Path, stored_version: int, supported_version: int) -> None:
    if stored_version > supported_version:
        raise MecflError(
            f"{path} was written by a newer mecfl (format version {stored_version}; this release "
            f"supports up to {supported_version}); upgrade mecfl"
        )


@contextmanager
def lock_state_directory(directory: Path) -> Iterator[None]:
    """Create `directory` if necessary and lock it, since two daemons would corrupt its state."""
    directory.mkdir(0o700, parents=True, exist_ok=True)
    with run_as_directory_owner(directory):
        lock_file = (directory / LOCK_FILENAME).open("w")
    with lock_file:
        try:
            fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise StateDirectoryLockedError(
                f"{directory} is in use by another process; stop it, or choose another --state"
            ) from None
        yield


def get_service_state_directory(program: str) -> Path:
    return Path("/var/lib", program)


def get_default_state_directory(program: str) -> Path:
    """Return the service's state directory for root, and the XDG one for any other user."""
    if os.geteuid() == 0:
        return get_service_state_directory(program)
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state", program)


def _sync_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
