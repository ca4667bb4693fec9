"""Writing files that the operator opens with other programs, such as reports and exports."""

import os
import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


def sanitise_file_name(name: str) -> str:
    """Return a job's name as one path component, which is neither hidden nor an option."""
    return re.sub(r"^\W|[^\w.-]", "_", name)


@contextmanager
def write_output_file(path: Path) -> Iterator[Path]:
    """Yield a temporary path, and on success rename it to `path`.

    Unlike a state file, it gets the mode that the umask allows and, under sudo, belongs to the
    user who ran sudo.
    """
    temporary_path = path.with_name(f".mecfl-{secrets.token_hex(8)}")
    try:
        temporary_path.touch(exist_ok=False)
        mode = temporary_path.stat().st_mode & 0o777
        yield temporary_path
        # The writer may have replaced the file. A symbolic link in its place is never followed.
        descriptor = os.open(temporary_path, os.O_RDONLY | os.O_NOFOLLOW)
        try:
            with suppress(PermissionError):  # FAT, as on a USB drive, has no modes or owners
                os.fchmod(descriptor, mode)
                _assign_to_sudo_user(descriptor)
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def _assign_to_sudo_user(descriptor: int) -> None:
    user_id, group_id = os.environ.get("SUDO_UID", ""), os.environ.get("SUDO_GID", "")
    if os.geteuid() == 0 and user_id.isdecimal() and group_id.isdecimal():
        os.fchown(descriptor, int(user_id), int(group_id))
