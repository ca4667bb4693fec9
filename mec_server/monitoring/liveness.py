"""The server's liveness check: whether its housekeeping loop has succeeded recently."""

import time

LIVENESS_TIMEOUT_SECONDS = 30


class LivenessMonitor:
    def __init__(self) -> None:
        self._last_success_time = time.monotonic()

    def record_success(self) -> None:
        self._last_success_time = time.monotonic()

    @property
    def is_healthy(self) -> bool:
        return time.monotonic() - self._last_success_time < LIVENESS_TIMEOUT_SECONDS
