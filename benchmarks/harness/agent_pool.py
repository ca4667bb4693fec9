"""Complete agents, with their data and ledgers on disk, as threads of one process."""

import sys
import threading
import time
from functools import partial
from pathlib import Path

from support.threaded_agent import start_threaded_agent

from benchmarks.harness.no_op_agent import POOL_LIFETIME_SECONDS
from edge_agent.state_directory import AgentStateDirectory
from edge_agent.worker.device import Device

_request_lock = threading.Lock()  # concurrent requests would spend their time on the GIL


def handle_request(device, request):
    with _request_lock:
        return device.handle_request(request)


def main():
    for directory in sys.argv[1:]:
        state_directory = AgentStateDirectory(Path(directory))
        start_threaded_agent(state_directory, partial(handle_request, Device(state_directory)))
    time.sleep(POOL_LIFETIME_SECONDS)


if __name__ == "__main__":
    main()
