"""Backup commands. They run on a server's host, since the root key is never transmitted."""

import time
from pathlib import Path
from typing import Annotated

import typer

from mec_core.errors import MecflError
from mec_core.system.state_files import (
    StateDirectoryLockedError,
    get_default_state_directory,
    lock_state_directory,
)
from mecfl.commands.options import StateOption

RESTORE_TIMEOUT_SECONDS = 60


def backup(
    file: Annotated[Path, typer.Argument(help="The tar file to write.")], state: StateOption = None
) -> None:
    """Save a server's keys, records and models, even while it runs."""
    from mec_server.storage.backup import create_backup
    from mec_server.storage.state_directory import ServerStateDirectory

    create_backup(ServerStateDirectory(state or get_default_state_directory("mec-server")), file)
    print(f"Wrote {file}. It holds private keys, so keep it as safe as the server.")


def restore(
    file: Annotated[Path, typer.Argument(help="From `mecfl backup`.")], state: StateOption = None
) -> None:
    """Replace a server's state with a backup, even while it runs."""
    from mec_server.storage.backup import apply_pending_restore, is_restore_pending, prepare_restore
    from mec_server.storage.state_directory import ServerStateDirectory

    state_directory = ServerStateDirectory(state or get_default_state_directory("mec-server"))
    deadline = time.monotonic() + RESTORE_TIMEOUT_SECONDS
    prepare_restore(state_directory, file)
    while is_restore_pending(state_directory):
        try:
            with lock_state_directory(state_directory.path):
                apply_pending_restore(state_directory)
        except StateDirectoryLockedError:  # a running server applies the restore itself
            if time.monotonic() > deadline:
                raise MecflError(
                    f"the server applied no backup in {RESTORE_TIMEOUT_SECONDS} s; restart it"
                ) from None
            time.sleep(0.1)
    print(
        f"Restored {file}. Any state that it replaced is kept in {state_directory.path}/replaced-*."
    )
