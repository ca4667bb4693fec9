"""Calls whose stream broke, kept for a while in case the device reattaches."""

import threading

from mec_server.transport.device_call import DeviceCall

# The wait is proportional to the work that would be lost. A dead board then delays a short round
# only briefly, while an outage, which takes 8 s to detect, is given at least 24 s more.
WAIT_TO_ELAPSED_RATIO = 3
MAX_WAIT_SECONDS = 60


class SuspendedCalls:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._entry_by_device: dict[str, tuple[DeviceCall, threading.Timer]] = {}

    def add(self, call: DeviceCall) -> None:
        """Keep `call`, and end it without a reply unless `pop` claims it in time."""
        wait_seconds = min(WAIT_TO_ELAPSED_RATIO * call.elapsed_seconds, MAX_WAIT_SECONDS)
        timer = threading.Timer(wait_seconds, self._expire, [call])
        timer.daemon = True
        with self._lock:
            self._entry_by_device[call.device_name] = call, timer
        timer.start()

    def pop(self, device_name: str) -> DeviceCall | None:
        with self._lock:
            entry = self._entry_by_device.pop(device_name, None)
        if entry is None:
            return None
        call, timer = entry
        timer.cancel()
        return call

    def _expire(self, call: DeviceCall) -> None:
        with self._lock:
            if self._entry_by_device.get(call.device_name) != (call, threading.current_thread()):
                return
            del self._entry_by_device[call.device_name]
        call.finish(None)
