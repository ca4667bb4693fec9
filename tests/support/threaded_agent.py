"""An agent's real session, with a thread in place of its worker process."""

import threading
from contextlib import suppress
from multiprocessing import Pipe

from edge_agent.rpc.session import AgentSession
from edge_agent.worker.main import serve_requests


class ThreadWorkerProxy:
    pid, is_idle = None, True

    def __init__(self, handle_request, send):
        self._pipe, worker_pipe = Pipe()
        threading.Thread(
            target=serve_requests, args=[worker_pipe, handle_request], daemon=True
        ).start()
        threading.Thread(target=self._forward_replies, args=[send], daemon=True).start()

    def _forward_replies(self, send):
        with suppress(EOFError, OSError):
            while True:
                send(self._pipe.recv_bytes())

    def submit_frame(self, call_id, frame):
        self._pipe.send_bytes(frame)

    def stop_worker(self, min_idle_seconds=0):
        pass

    def mark_idle(self):
        pass


def start_threaded_agent(state_directory, handle_request, addresses=()):
    session = AgentSession(
        state_directory, lambda send: ThreadWorkerProxy(handle_request, send), addresses
    )
    threading.Thread(target=session.run, daemon=True).start()
    return session
