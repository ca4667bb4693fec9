"""Checks that the current user can read the data. Each error gives the command that allows it."""

import os
import pwd
import shlex
from collections.abc import Iterator
from pathlib import Path

from mec_core.errors import DataError

_PRIVATE_TMP_DIRECTORIES = Path("/tmp"), Path("/var/tmp")  # hidden by systemd's PrivateTmp
# Arguments of setfacl. The default ACL (`d:`) also covers files that are created later.
_GRANT_TRAVERSE = "-m u:{user}:x"
_GRANT_READ_FILE = "-m u:{user}:r"
_GRANT_READ_TREE = "-R -m u:{user}:rX,d:u:{user}:rX"


def reject_temporary_path(data_path: Path) -> None:
    paths = data_path.absolute(), data_path.resolve()
    for directory in _PRIVATE_TMP_DIRECTORIES:
        if any(path.is_relative_to(directory) for path in paths):
            raise DataError(
                f"the service cannot access {directory}; "
                f"move {data_path} to another directory, such as /srv"
            )


def check_read_permissions(data_path: Path) -> None:
    data_path = data_path.absolute()
    for path in _iter_paths(data_path):
        if (path == data_path or path.is_symlink()) and (parent := _find_inaccessible_parent(path)):
            raise _make_permission_error(f"enter {parent}", _GRANT_TRAVERSE, parent)
        if path.is_dir() and not os.access(path, os.R_OK | os.X_OK):
            raise _make_permission_error(f"read {path}", _GRANT_READ_TREE, path)
        if path.is_file() and not os.access(path, os.R_OK):
            if data_path.is_dir() and not path.is_symlink():
                raise _make_permission_error(f"read {path}", _GRANT_READ_TREE, data_path)
            raise _make_permission_error(f"read {path}", _GRANT_READ_FILE, path)


def _iter_paths(root: Path) -> Iterator[Path]:
    """Yield each directory before its entries. Skip what the readers ignore."""
    yield root
    for directory, subdirectories, file_names in os.walk(root):
        subdirectories[:] = [
            name for name in subdirectories if name[0] != "." and name != "lost+found"
        ]
        yield from (Path(directory, name) for name in subdirectories + file_names if name[0] != ".")


def _find_inaccessible_parent(path: Path) -> Path | None:
    parents = [*reversed(path.parents), *reversed(Path(os.path.realpath(path)).parents)]
    return next((p for p in parents if p.is_dir() and not os.access(p, os.X_OK)), None)


def _make_permission_error(action: str, setfacl_arguments: str, path: Path) -> DataError:
    user = pwd.getpwuid(os.getuid()).pw_name
    command = f"sudo setfacl {setfacl_arguments.format(user=user)} {shlex.quote(str(path))}"
    return DataError(f"the user {user} may not {action}; move the data, or run `{command}`")
