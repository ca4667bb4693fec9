"""Accessing a service's state directory as its service user when running as root.

Files that are created under sudo then stay usable by the service, and root does not follow a
symbolic link that the service planted. For any other user or directory, these functions do nothing.
"""

import os
import pwd
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

SERVICE_USERS = "edge-agent", "mec-server"


def _find_service_user(directory: Path) -> pwd.struct_passwd | None:
    with suppress(OSError, KeyError):
        if os.geteuid() == 0:
            owner = pwd.getpwuid(directory.stat().st_uid)
            return owner if owner.pw_name in SERVICE_USERS else None
    return None


@contextmanager
def run_as_directory_owner(directory: Path) -> Iterator[None]:
    """Switch the effective user and group temporarily. This affects every thread."""
    owner, original_group_id = _find_service_user(directory), os.getegid()
    if owner is None:
        yield
        return
    os.setegid(owner.pw_gid)
    os.seteuid(owner.pw_uid)
    try:
        yield
    finally:
        os.seteuid(0)
        os.setegid(original_group_id)


def drop_privileges_to_owner(directory: Path) -> None:
    """Switch the user and groups permanently."""
    if owner := _find_service_user(directory):
        os.initgroups(owner.pw_name, owner.pw_gid)
        os.setgid(owner.pw_gid)
        os.setuid(owner.pw_uid)


def assign_to_directory_owner(tree: Path, directory: Path) -> None:
    """Chown `tree` recursively to the owner of `directory`. Only root may have access to `tree`."""
    if owner := _find_service_user(directory):
        for path in [*tree.rglob("*"), tree]:
            os.chown(path, owner.pw_uid, owner.pw_gid, follow_symlinks=False)
