"""Counting the agent's own traffic, for telemetry and for the owner's daily budget."""

import math
import time
from contextlib import suppress
from pathlib import Path

from mec_core.errors import MecflError
from mec_core.system.state_files import read_state_file, write_state_file

FORMAT_VERSION = 1
SAVE_INTERVAL_BYTES = 256 << 10  # a crash forgets at most this, plus one heartbeat interval
SECONDS_PER_DAY = 86_400


class TrafficMeter:
    """Counts message bytes since the agent started. `path` stores the day's total."""

    def __init__(self, path: Path) -> None:
        self.sent_bytes = self.received_bytes = 0
        self._path = path
        self._day = _get_utc_day()
        self._day_offset_bytes = 0  # the day's total, minus the bytes since the agent started
        with suppress(OSError, MecflError, KeyError, TypeError, ValueError):
            state = read_state_file(path, FORMAT_VERSION)
            if state["day"] == self._day:
                self._day_offset_bytes = int(state["bytes"])
        self._saved_bytes = self._day_offset_bytes

    def get_daily_bytes(self) -> int:
        """Return the bytes sent and received since midnight UTC."""
        total_bytes = self.sent_bytes + self.received_bytes
        if (day := _get_utc_day()) != self._day:
            self._day, self._day_offset_bytes, self._saved_bytes = day, -total_bytes, 0
        return total_bytes + self._day_offset_bytes

    def check_budget(self, max_daily_mib: float) -> str:
        """Return a pause reason if the budget is used up. With a budget, also save the total."""
        daily_bytes = self.get_daily_bytes()
        if max_daily_mib < math.inf and daily_bytes - self._saved_bytes >= SAVE_INTERVAL_BYTES:
            with suppress(OSError):
                state = {"day": self._day, "bytes": daily_bytes}
                write_state_file(self._path, FORMAT_VERSION, state)
                self._saved_bytes = daily_bytes
        if daily_bytes < max_daily_mib * 2**20:
            return ""
        return (
            f"traffic budget used until 00:00 UTC: {daily_bytes / 2**20:,.1f} MiB today, "
            f"and max_daily_traffic_mib is {max_daily_mib:g}"
        )


def _get_utc_day() -> int:
    return int(time.time() // SECONDS_PER_DAY)
