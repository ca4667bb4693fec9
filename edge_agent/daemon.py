"""The agent daemon.

`edge-agent run` execs this module, which frees the 17 MiB that its option parser occupies.
"""

import sys

if __name__ == "__main__":
    # Stop structlog from importing Rich, which costs 5 MiB; tracebacks are printed as plain text.
    sys.modules["rich"] = None  # type: ignore[assignment]

import threading
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import structlog

from edge_agent.rpc.session import AgentSession
from edge_agent.rpc.worker_proxy import WORKER_COMMAND, WorkerProxy
from edge_agent.state_directory import AgentStateDirectory
from mec_core.system.log_config import configure_logging
from mec_core.system.process import install_stop_handlers, run_entry_point
from mec_core.system.sd_notify import notify_ready
from mec_core.system.state_files import lock_state_directory

WATCHDOG_INTERVAL_SECONDS = 2
SHUTDOWN_TIMEOUT_SECONDS = 2


def run_agent(
    state_directory: AgentStateDirectory,
    addresses: Sequence[str] = (),
    worker_command: Sequence[str] = WORKER_COMMAND,
) -> None:
    """Run until SIGINT or SIGTERM. `addresses` overrides the server addresses in the settings."""
    configure_logging()
    settings, stop_event = state_directory.load_settings(), install_stop_handlers()
    with lock_state_directory(state_directory.path):
        create_proxy = partial(WorkerProxy, [*worker_command, str(state_directory.path.absolute())])
        session = AgentSession(state_directory, create_proxy, addresses or settings.servers)
        structlog.get_logger().info("agent started", device=settings.name, data=settings.data)
        thread = threading.Thread(target=session.run, daemon=True)
        thread.start()
        while not stop_event.is_set():
            if not session.is_stalled:  # otherwise systemd's watchdog restarts the agent
                notify_ready(session.status)
            stop_event.wait(WATCHDOG_INTERVAL_SECONDS)
        session.stop()
        thread.join(SHUTDOWN_TIMEOUT_SECONDS)


if __name__ == "__main__":
    run_entry_point(lambda: run_agent(AgentStateDirectory(Path(sys.argv[1])), sys.argv[2:]))
