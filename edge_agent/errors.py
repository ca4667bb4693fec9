"""The agent's exception classes."""

from pathlib import Path

from mec_core.errors import DataError
from mec_core.reasons import ReasonError


class PolicyRefusalError(ReasonError):
    """A refusal that depends only on the request, the owner's policy or the ledger.

    It reveals nothing about the device's data, so any server may read it.
    """


class PrivateDataError(DataError):
    """An error whose message quotes the device's data.

    Only the device's owner may see the message. A server gets `redacted_message`.
    """

    def __init__(self, message: str, redacted_message: str) -> None:
        super().__init__(message)
        self.redacted_message = redacted_message


def make_cell_error(location: str, column_name: str, cell: str, cause: str) -> PrivateDataError:
    return PrivateDataError(
        f"{location}: {cell[:60]!r} in column {column_name!r} {cause}",
        f"{location}: the cell in column {column_name!r} {cause}",
    )


def make_unreadable_file_error(path: Path, error: Exception, remedy: str) -> PrivateDataError:
    """Wrap a library's `error`, whose message may quote the file's content."""
    cause = (str(error).splitlines() or [type(error).__name__])[0][:200]
    return PrivateDataError(
        f"{path} cannot be read ({cause}); {remedy}", f"{path} cannot be read; {remedy}"
    )
