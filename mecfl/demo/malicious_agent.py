"""A real agent whose worker replaces its updates with poisoned ones."""

import pickle
import sys
from pathlib import Path

from edge_agent.state_directory import AgentStateDirectory

ADVERSARY_FILE = "adversary.pickle"  # written by the demo itself, in its private directory


def run_worker() -> None:
    from edge_agent.worker.device import Device
    from edge_agent.worker.main import main
    from edge_agent.worker.request_handler import RequestHandler
    from mec_core.messages import Reply, Request, Update

    class MaliciousDevice(Device):
        def __init__(self, state_directory: AgentStateDirectory) -> None:
            super().__init__(state_directory)
            self._adversary = pickle.loads((state_directory.path / ADVERSARY_FILE).read_bytes())

        def _dispatch_request(self, handler: RequestHandler, request: Request) -> Reply:
            if isinstance(reply := handler.compute_unmasked_reply(request), Update):
                assert handler.plan is not None
                reply = self._adversary.craft_independent_update(reply, handler.plan.update_layout)
            return handler.mask_reply(request, reply)

    main(MaliciousDevice)


def run_agent() -> None:
    from edge_agent import daemon

    command = [sys.executable, "-m", "mecfl.demo.malicious_agent", "worker"]
    daemon.run_agent(AgentStateDirectory(Path(sys.argv[-1])), worker_command=command)


if __name__ == "__main__":
    run_worker() if sys.argv[1] == "worker" else run_agent()
