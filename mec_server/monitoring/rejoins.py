"""Finds the device that a board has probably become after joining again with a new key.

A name cannot be reused, so a board that was revoked or reinstalled gets its name with a number.
"""

import re
from collections.abc import Collection, Iterable

from mec_server.monitoring.sources import Row


def find_successor(
    name: str, since: float, audit_entries: Iterable[Row], active_names: Collection[str]
) -> str | None:
    """Return the first device that asked for the same name as `name`, and enrolled after it.

    `since` is the Unix time at which `name` was last in use. Only `active_names` are considered.
    """
    enrolled_at = {e["subject"]: e["time"] for e in audit_entries if e["action"] == "enrolled"}
    requested_name = _get_requested_name(name, enrolled_at)
    since = max(since, enrolled_at.get(name, 0))
    successors = (
        other
        for other, timestamp in enrolled_at.items()
        if timestamp > since
        and other in active_names
        and _get_requested_name(other, enrolled_at) == requested_name
    )
    return next(successors, None)


def _get_requested_name(name: str, enrolled_names: Collection[str]) -> str:
    match = re.fullmatch(r"(.+)-\d+", name)
    return match[1] if match and match[1] in enrolled_names else name
