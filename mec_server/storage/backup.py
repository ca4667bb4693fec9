"""Backup and restore of a server's state as one tar file. Both work while the server runs."""

import os
import shutil
import tarfile
import tempfile
import time
from contextlib import closing, suppress
from pathlib import Path, PurePosixPath

from mec_core.errors import MecflError
from mec_core.pki.identity import Identity
from mec_core.system.file_ownership import assign_to_directory_owner
from mec_core.system.state_files import read_state_file, write_atomically, write_state_file
from mec_server.storage.checkpoint_store import CheckpointStore
from mec_server.storage.database import Database
from mec_server.storage.events import AuditEvent, MemberEnrolled, MemberStatusChanged, ServerRevoked
from mec_server.storage.state_directory import ServerStateDirectory

FORMAT_VERSION = 1
MANIFEST_FILE = "backup.json"

# Subdirectories of the state directory during a restore.
_STAGED_DIRECTORY = "restore"  # the unpacked and verified backup
_SWAPPING_DIRECTORY = "restoring"  # the same, once the previous state has been moved out
_REPLACED_DIRECTORY = "replaced"  # the previous state


class InvalidBackupError(MecflError):
    """The file is truncated, or is not a backup."""

    def __init__(self, backup_file: Path) -> None:
        super().__init__(
            f"{backup_file} is not a complete mecfl backup; give a file written by `mecfl backup`"
        )


def create_backup(state: ServerStateDirectory, backup_file: Path) -> None:
    """Write a consistent snapshot of `state` to `backup_file`."""
    if not state.database_file.exists():
        raise MecflError(
            f"{state.path} holds no server state; run this on the server's host, or set MECFL_STATE"
        )
    with tempfile.TemporaryDirectory(dir=state.path, prefix=".backup") as temporary_directory:
        snapshot = ServerStateDirectory(Path(temporary_directory))
        # Hard links preserve the files that the server prunes meanwhile. The database is copied
        # afterwards, and is then truncated to the rounds whose files were linked.
        _create_hard_links(state, snapshot)
        _copy_database(state, snapshot)
        manifest = {"created_at": time.time()}
        write_state_file(snapshot.path / MANIFEST_FILE, FORMAT_VERSION, manifest)
        with write_atomically(backup_file) as tar_path, tarfile.open(tar_path, "w") as tar:
            for path in sorted(snapshot.path.iterdir()):
                tar.add(path, path.name)


def prepare_restore(state: ServerStateDirectory, backup_file: Path) -> None:
    """Unpack and verify a backup inside `state`, for `apply_pending_restore` to activate."""
    state.path.mkdir(0o700, parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=state.path, prefix=".restore") as temporary_directory:
        unpacked = ServerStateDirectory(Path(temporary_directory, _STAGED_DIRECTORY))
        _unpack_archive(backup_file, unpacked.path)
        manifest_file = unpacked.path / MANIFEST_FILE
        required_files = (manifest_file, unpacked.identity_file, unpacked.database_file)
        if not all(path.exists() for path in required_files):
            raise InvalidBackupError(backup_file)
        read_state_file(manifest_file, FORMAT_VERSION)
        with closing(Database(unpacked.database_file)) as database:
            _copy_membership_records(state, database, Identity.load(unpacked.identity_file).root)
        assign_to_directory_owner(unpacked.path, state.path)
        os.sync()
        shutil.rmtree(state.path / _STAGED_DIRECTORY, ignore_errors=True)
        unpacked.path.rename(state.path / _STAGED_DIRECTORY)


def is_restore_pending(state: ServerStateDirectory) -> bool:
    return (state.path / _STAGED_DIRECTORY).exists() or (state.path / _SWAPPING_DIRECTORY).exists()


def apply_pending_restore(state: ServerStateDirectory) -> None:
    """Replace the state with the prepared backup, if any. The caller holds the directory's lock.

    After a crash at any point, calling this again completes the restore.
    """
    staged, swapping = state.path / _STAGED_DIRECTORY, state.path / _SWAPPING_DIRECTORY
    if staged.exists():
        (staged / _REPLACED_DIRECTORY).mkdir(exist_ok=True)
        database_files = state.path.glob(f"{state.database_file.name}*")  # with -wal and -shm
        for path in [*_list_backed_up_paths(state), *database_files]:
            if path.exists():
                path.rename(staged / _REPLACED_DIRECTORY / path.name)
        staged.rename(swapping)
    if swapping.exists():
        for path in swapping.iterdir():
            if path.name == _REPLACED_DIRECTORY and any(path.iterdir()):
                suffix = f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"
                path.rename(state.path / f"{_REPLACED_DIRECTORY}-{suffix}")
            elif path.name not in (_REPLACED_DIRECTORY, MANIFEST_FILE):
                path.rename(state.path / path.name)
        shutil.rmtree(swapping)


def _list_backed_up_paths(state: ServerStateDirectory) -> list[Path]:
    """Return the files and directories that a backup holds besides the database."""
    return [
        state.root_identity_file,
        state.identity_file,
        state.operator_identity_file,
        state.checkpoint_directory,
        state.weight_upload_directory,
    ]


def _create_hard_links(state: ServerStateDirectory, snapshot: ServerStateDirectory) -> None:
    for top_path in _list_backed_up_paths(state):
        for path in [top_path, *top_path.rglob("[!.]*")]:  # temporary files start with a dot
            if path.is_file():
                link_path = snapshot.path / path.relative_to(state.path)
                link_path.parent.mkdir(parents=True, exist_ok=True)
                with suppress(FileNotFoundError):  # pruned since it was listed
                    os.link(path, link_path)


def _copy_database(state: ServerStateDirectory, snapshot: ServerStateDirectory) -> None:
    with (
        closing(Database(state.database_file, migrate=False)) as source,
        closing(Database(snapshot.database_file, migrate=False)) as destination,
    ):
        source.copy_to(destination)
    with closing(Database(snapshot.database_file)) as database:  # reopening migrates the copy
        database.delete_all_tokens()  # a restore would make used tokens valid again
        CheckpointStore(snapshot.checkpoint_directory, database).truncate_all_to_files()


def _unpack_archive(backup_file: Path, output_directory: Path) -> None:
    """Extract regular files only, and skip any whose path leaves `output_directory`."""
    try:
        with tarfile.open(backup_file, "r:") as tar:
            for member in tar:
                name = PurePosixPath(member.name)
                is_inside = not name.is_absolute() and ".." not in name.parts
                if member.isfile() and is_inside and (source := tar.extractfile(member)):
                    path = output_directory / name
                    path.parent.mkdir(0o700, parents=True, exist_ok=True)
                    path.touch(0o600)
                    with path.open("wb") as destination:
                        shutil.copyfileobj(source, destination)
    except tarfile.TarError:
        raise InvalidBackupError(backup_file) from None


def _copy_membership_records(
    state: ServerStateDirectory, restored_database: Database, root_certificate: str
) -> None:
    """Carry over enrolments, revocations and audit events that are newer than the backup.

    Otherwise a restore would readmit revoked devices and lose those that enrolled since.
    """
    event_types = MemberEnrolled | MemberStatusChanged | ServerRevoked | AuditEvent
    # The current state may be unreadable: that is a common reason to restore.
    with suppress(MecflError, FileNotFoundError):
        if not state.database_file.exists():
            return
        if Identity.load(state.identity_file).root != root_certificate:
            return  # it belongs to another federation
        with closing(Database(state.database_file, migrate=False)) as current_database:
            restored_database.add_records(
                record
                for record in current_database.list_records()
                if isinstance(record.parse_record().event, event_types)
            )
