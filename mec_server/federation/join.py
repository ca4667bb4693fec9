"""`mec-server join`: replacing the unused federation that a packaged server creates on install."""

import tempfile
import time
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from mec_core.errors import MecflError
from mec_core.pki.certificates import get_certificate_subject
from mec_core.pki.identity import Identity
from mec_core.system.state_files import LOCK_FILENAME, lock_state_directory
from mec_core.wire.tokens import EnrolmentToken
from mec_server.federation.bootstrap import enrol_as_peer, load_or_create_identity
from mec_server.federation.registry import FederationRegistry, format_host_operator_name
from mec_server.storage.database import Database
from mec_server.storage.state_directory import ServerStateDirectory


def join_federation(
    state_directory: ServerStateDirectory, token: str, addresses: Sequence[str]
) -> str:
    """Enrol with `token`, and return the server's name. No file moves unless enrolment succeeds."""
    root_certificate = EnrolmentToken.decode(token, "server").root
    with lock_state_directory(state_directory.path):
        identity = state_directory.load_server_identity()
        if identity and identity.chain and identity.root != root_certificate:
            _require_unused_federation(state_directory, identity)
            with tempfile.TemporaryDirectory(dir=state_directory.path, prefix=".join") as path:
                staging_directory = ServerStateDirectory(Path(path))
                enrol_as_peer(staging_directory, token, addresses)
                _move_state_to_backup(state_directory)
                staging_directory.identity_file.rename(state_directory.identity_file)
        else:
            enrol_as_peer(state_directory, token, addresses)
        return get_certificate_subject(load_or_create_identity(state_directory).chain).name


def _require_unused_federation(state_directory: ServerStateDirectory, identity: Identity) -> None:
    with closing(Database(state_directory.database_file)) as database:
        registry = FederationRegistry(database, identity)
        local_members = {registry.server_name, format_host_operator_name(registry.server_name)}
        if registry.members.keys() - local_members or registry.jobs:
            raise MecflError(
                f"{state_directory.path} contains another federation, with members or jobs; to "
                "discard it, stop the server and move that directory elsewhere"
            )


def _move_state_to_backup(state_directory: ServerStateDirectory) -> None:
    paths = [path for path in state_directory.path.glob("[!.]*") if path.name != LOCK_FILENAME]
    backup_directory = state_directory.path / f"replaced-{time.strftime('%Y%m%d-%H%M%S')}"
    backup_directory.mkdir(0o700)
    # The identity file moves last, so that an interrupted join can be repeated.
    for path in sorted(paths, key=lambda path: path == state_directory.identity_file):
        path.rename(backup_directory / path.name)
