"""Exponential backoff after repeated worker failures, so that they do not delay every round."""

import math
import time

MIN_FAILURE_COUNT = 2  # a single failure only costs the device one round
MIN_PAUSE_SECONDS = 30
MAX_PAUSE_SECONDS = 3600
# The other devices wait for a failing attempt, so this bounds their delay to 1/20 of the time.
PAUSE_TO_ATTEMPT_RATIO = 20


class FailureBackoff:
    def __init__(self) -> None:
        self._failure_count = 0
        self._pause_seconds = self._resume_at = 0.0
        self._last_detail = ""

    def record_failure(self, detail: str, attempt_seconds: float) -> None:
        self._failure_count += 1
        self._last_detail = detail
        if self._failure_count >= MIN_FAILURE_COUNT:
            pause_seconds = max(
                MIN_PAUSE_SECONDS, PAUSE_TO_ATTEMPT_RATIO * attempt_seconds, 2 * self._pause_seconds
            )
            self._pause_seconds = min(pause_seconds, MAX_PAUSE_SECONDS)
            self._resume_at = time.monotonic() + self._pause_seconds

    def reset(self) -> None:
        self._failure_count, self._pause_seconds, self._resume_at = 0, 0.0, 0.0

    def get_pause_reason(self) -> str:
        """Return an empty string unless the device is backing off."""
        if (remaining_seconds := self._resume_at - time.monotonic()) <= 0:
            return ""
        return (
            f"the worker failed {self._failure_count} times in a row, and retries in "
            f"{math.ceil(remaining_seconds)} s: {self._last_detail}"
        )
