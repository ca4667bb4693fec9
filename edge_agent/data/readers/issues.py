"""Counts the records that were skipped and the cells that could not be parsed."""

from collections.abc import Iterable
from typing import TypeAlias

from pydantic import BaseModel

from edge_agent.errors import PrivateDataError

MAX_DAMAGED_FRACTION = 0.25  # of the records; with more, the format is in doubt
TOLERATED_DAMAGED_COUNT = 5  # even in a file that has only just begun


class ReadIssue(BaseModel):
    """All occurrences of one problem in one file. `line_number` and `cell` are of the first."""

    cause: str
    line_number: int
    count: int = 1
    column: str = ""  # empty if the whole record was skipped
    cell: str = ""
    is_format_error: bool = True  # false if any number of occurrences is acceptable

    def describe(self, origin: str, is_redacted: bool = False) -> str:
        location = f"{origin}, line {self.line_number}"
        if not self.column:
            return f"{location} {self.cause}"
        cell = "the cell" if is_redacted else repr(self.cell)
        return f"{location}: {cell} in column {self.column!r} {self.cause}"

    def format_note(self, origin: str) -> str:
        action = "read as missing" if self.column else "skipped"
        return f"{self.describe(origin)} ({self.count:,} {action})"

    def to_error(self, origin: str, explanation: str = "") -> PrivateDataError:
        return PrivateDataError(
            self.describe(origin) + explanation, self.describe(origin, True) + explanation
        )


class IssueLog(BaseModel):
    issue_by_key: dict[str, ReadIssue] = {}

    def record(self, issue: ReadIssue) -> None:
        first_issue = self.issue_by_key.setdefault(f"{issue.column}: {issue.cause}", issue)
        if first_issue is not issue:
            first_issue.count += issue.count

    def record_damage(self, line_number: int, cause: str) -> None:
        self.record(ReadIssue(cause=cause, line_number=line_number))

    @property
    def issues(self) -> Iterable[ReadIssue]:
        return self.issue_by_key.values()


LocatedIssue: TypeAlias = tuple[str, ReadIssue]  # with the name of its file


def is_format_in_doubt(damaged_count: int, valid_count: int) -> bool:
    if damaged_count and not valid_count:
        return True
    limit = max(TOLERATED_DAMAGED_COUNT, MAX_DAMAGED_FRACTION * (damaged_count + valid_count))
    return damaged_count > limit
