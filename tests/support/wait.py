"""Polling with a timeout."""

import time
from contextlib import suppress

from mecfl.connection import ServerUnreachableError


def wait_until(condition, timeout_seconds=60):
    """Return the first truthy result of `condition()`, retrying while no server is reachable."""
    deadline = time.monotonic() + timeout_seconds
    while True:
        with suppress(ServerUnreachableError):
            if result := condition():
                return result
        assert time.monotonic() < deadline, f"the condition was false for {timeout_seconds} s"
        time.sleep(0.05)
