"""Real servers and agents for tests, driven through the commands that users type."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np
import psutil

from edge_agent.state_directory import AgentStateDirectory
from edge_agent.training.learner import InMemoryLearner
from edge_agent.worker.device import create_privacy_enforcer
from edge_agent.worker.request_handler import RequestHandler
from mec_core.pki.identity import Identity
from mec_core.wire.enrolment import enrol_with_token
from mec_core.wire.tokens import EnrolmentToken
from mecfl.client import Client
from support.datasets import make_blobs
from support.threaded_agent import start_threaded_agent
from support.wait import wait_until

BIN_DIRECTORY = Path(sys.executable).parent


def run_command(*command, check=True, prefix=(), **options):
    program, *arguments = map(str, command)
    result = subprocess.run(
        [*prefix, BIN_DIRECTORY / program, *arguments], capture_output=True, text=True, **options
    )
    assert not check or result.returncode == 0, result.stderr
    return result


def get_error_line(result):
    """Return the error of a failed command, asserting that it is one line (no traceback)."""
    assert result.returncode != 0
    (line,) = result.stderr.splitlines()
    return line


class DaemonProcess:
    """A process that can be killed and started again. `prefix` is prepended to its command."""

    def __init__(self, state, command, prefix=()):
        self.state, self.command, self.prefix = state, command, prefix
        self.log_path = state.with_suffix(".log")
        self.process = None

    def start(self):
        program, *arguments = map(str, self.command)
        with self.log_path.open("ab") as log:
            command = [*self.prefix, BIN_DIRECTORY / program, *arguments, "--state", self.state]
            self.process = subprocess.Popen(command, stdout=log, stderr=log)
        return self

    def kill(self):
        if self.process.poll() is None:
            for process in [*self.list_children(), self.process]:
                with suppress(psutil.Error):
                    process.kill()
        self.process.wait()

    def list_children(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def read_log_events(self, name):
        lines = (
            json.loads(line) for line in self.log_path.read_text().splitlines() if line[:1] == "{"
        )
        return [line for line in lines if line["event"] == name]


class ServerProcess(DaemonProcess):
    def start(self):
        start_count = len(self.read_log_events("serving")) if self.log_path.exists() else 0
        super().start()

        def is_up():
            assert self.process.poll() is None, self.log_path.read_text()
            return (
                len(self.read_log_events("serving")) > start_count
                and (self.state / "operator.json").exists()
            )

        wait_until(is_up)
        serving = self.read_log_events("serving")[-1]
        self.name, self.dashboard = serving["server"], serving["dashboard"]
        self.command = [
            serving["at"] if argument == "127.0.0.1:0" else argument for argument in self.command
        ]
        self.client = self.connect()
        return self

    def connect(self):
        return Client(self.state)

    @property
    def endpoint(self):
        return Identity.load(self.state / "operator.json").endpoints[0]

    @property
    def address(self):
        return f"{self.endpoint.host}:{self.endpoint.port}"

    def run_mecfl(self, *arguments, check=True):
        return run_command(
            "mecfl", *arguments, check=check, env=os.environ | {"MECFL_STATE": str(self.state)}
        )

    def get_job(self, name):
        """Return the job's status row, or a placeholder at round 0 if the server lacks the job."""
        rows = (row for row in self.client.status()["jobs"] if row["name"] == name)
        return next(rows, {"state": "unknown", "round": 0, "detail": ""})

    def get_device(self, name):
        return next(
            (device for device in self.client.status()["devices"] if device["name"] == name), {}
        )

    def is_peer_online(self, peer):
        return any(
            server["name"] == peer.name and server["online"]
            for server in self.client.status()["servers"]
        )

    def get_model_digest(self, job):
        return self.get_job(job)["tracks"][0]["model_digest"]

    def get_online_devices(self):
        return {device["name"] for device in self.client.status()["devices"] if device["online"]}

    def run_job(self, name, **keys):
        """Run a job to its end, and return its reports."""
        self.client.submit({"name": name, "model": "logistic", "rounds": 3, **keys})
        wait_until(lambda: self.get_job(name)["state"] in ("done", "failed"))
        assert self.get_job(name)["state"] == "done", self.get_job(name)
        return list(self.client.history(name))


class Testbed:
    __test__ = False

    def __init__(self, directory):
        self.directory, self._exit_stack = directory, ExitStack()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._exit_stack.close()

    def on_exit(self, action):
        self._exit_stack.callback(action)

    def start_daemon(self, daemon):
        self.on_exit(lambda: daemon.process and daemon.kill())
        return daemon.start()

    def start_server(self, name="server", *options):
        command = ["mec-server", "run", "--listen", "127.0.0.1:0", *options]
        return self.start_daemon(ServerProcess(self.directory / name, command))

    def start_peer(self, server, name="peer"):
        peer = self.start_server(name, "--join", server.client.token("server"))
        wait_until(lambda: server.is_peer_online(peer) and peer.is_peer_online(server))
        return peer

    def write_dataset(self, name, dataset):
        path = self.directory / f"{name}.npz"
        np.savez(path, x=dataset.x, y=dataset.y)
        return path

    def start_agent(self, server, name, data, *options):
        """Enrol and start an `edge-agent` process. Its worker takes seconds to import torch."""
        state, token = self.directory / name, server.client.token()
        run_command(
            "edge-agent", "join", token, "--data", data, "--name", name, "--state", state, *options
        )
        agent = self.start_daemon(DaemonProcess(state, ["edge-agent", "run"]))
        wait_until(lambda: name in server.get_online_devices())
        return agent

    def enrol(self, server, name, cluster="", role="device"):
        token, state_directory = (
            EnrolmentToken.decode(server.client.token(role), role),
            AgentStateDirectory(self.directory / name),
        )
        return enrol_with_token(
            token, state_directory.identity_path, name, cluster, [server.address]
        )

    def start_device(self, server, name, dataset, cluster="", tamper=lambda request, reply: reply):
        """Run an agent's real session and request handler as threads of this process."""
        self.enrol(server, name, cluster)
        handler = RequestHandler(
            name,
            InMemoryLearner(name, dataset),
            create_privacy_enforcer(AgentStateDirectory(self.directory / name), name),
        )

        def handle_request(request):
            return tamper(request, handler.handle_request(request))

        session = start_threaded_agent(
            AgentStateDirectory(self.directory / name), handle_request, [server.address]
        )
        self.on_exit(session.stop)
        wait_until(lambda: name in server.get_online_devices())
        return session

    def start_devices(self, server, count, cluster="", prefix="d"):
        return [
            self.start_device(server, f"{prefix}{index}", make_blobs(index), cluster)
            for index in range(count)
        ]
