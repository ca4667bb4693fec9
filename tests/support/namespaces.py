"""A small network of hosts, each a network namespace, that touches no real interface."""

import json
import os
import secrets
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from mec_core.errors import MecflError
from mecfl.connection import ServerUnreachableError
from support.testbed import BIN_DIRECTORY, DaemonProcess, ServerProcess
from support.wait import wait_until


def run_process(*command):
    return subprocess.run(
        list(map(str, command)), check=True, capture_output=True, text=True
    ).stdout


@dataclass
class NamespaceHost:
    network: "NamespaceNetwork"
    name: str
    number: int

    @property
    def namespace(self):
        return f"{self.network.prefix}-{self.name}"

    @property
    def prefix(self):
        return ["ip", "netns", "exec", self.namespace]

    def run_ip(self, *arguments):
        run_process("ip", "-n", self.namespace, *arguments)

    def set_address(self, number):
        self.run_ip("addr", "flush", "dev", "eth0")
        self.run_ip("addr", "add", f"10.77.0.{number}/24", "dev", "eth0")

    def connect_to_switch(self, side):
        """Attach the host to the bridge `side`. None drops its traffic while its link stays up."""
        membership = ["master", side] if side else ["nomaster"]
        self.network.run_ip("link", "set", f"port{self.number}", *membership)

    def run(self, program, *arguments):
        return run_process(*self.prefix, BIN_DIRECTORY / program, *arguments)


class NamespaceNetwork:
    def __init__(self, testbed):
        self.testbed, self.prefix = testbed, f"mecfl-{os.getpid()}-{secrets.token_hex(2)}"
        self.hosts = []
        run_process("ip", "netns", "add", self.prefix)
        for side in ("left", "right"):
            self.run_ip("link", "add", side, "up", "type", "bridge", "mcast_snooping", "0")

    def close(self):
        for namespace in [self.prefix, *(host.namespace for host in self.hosts)]:
            run_process("ip", "netns", "delete", namespace)

    def run_ip(self, *arguments):
        run_process("ip", "-n", self.prefix, *arguments)

    def add_host(self, name):
        host = NamespaceHost(self, name, len(self.hosts) + 1)
        run_process("ip", "netns", "add", host.namespace)
        self.hosts.append(host)
        port = f"port{host.number}"
        self.run_ip(
            "link", "add", port, "up", "type", "veth", "peer", "eth0", "netns", host.namespace
        )
        host.connect_to_switch("left")
        host.set_address(host.number)
        host.run_ip("link", "set", "lo", "up")
        host.run_ip("link", "set", "eth0", "up")
        return host

    def join_switches(self, delay, loss):
        """Connect the two bridges. `delay` (seconds) and `loss` apply to each direction."""
        command = ["python", Path(__file__).with_name("packet_loss.py"), delay, loss]
        prefix = ["ip", "netns", "exec", self.prefix]
        self.testbed.start_daemon(DaemonProcess(self.testbed.directory / "wire", command, prefix))

    def start_server(self, host, *options):
        command = ["mec-server", "run", *options]
        return self.testbed.start_daemon(
            NamespacedServer(self.testbed.directory / host.name, command, host)
        )

    def start_peer(self, host, server):
        peer = self.start_server(host, "--join", server.client.token("server"))
        wait_until(lambda: server.is_peer_online(peer) and peer.is_peer_online(server))
        return peer

    def start_fleet(self, host, server, devices, pinned=False):
        """Run several devices in one process. `devices` maps names to (dataset, round seconds)."""
        directory = self.testbed.directory / host.name
        directory.mkdir()
        config = {
            "token": server.client.token(uses=len(devices)),
            "addresses": [f"10.77.0.{server.host.number}"] * pinned,
            "devices": {
                n: [str(self.testbed.write_dataset(n, x)), s] for n, (x, s) in devices.items()
            },
        }
        command = ["python", "-m", "support.slow_devices", json.dumps(config)]
        prefix = [*host.prefix, "env", f"--chdir={Path(__file__).parents[1]}"]
        fleet = self.testbed.start_daemon(DaemonProcess(directory, command, prefix))
        wait_until(lambda: server.get_online_devices() >= set(devices))
        return fleet

    def start_agent(self, host, token, dataset, *options, wrapper=()):
        state, data = (
            self.testbed.directory / host.name,
            self.testbed.write_dataset(host.name, dataset),
        )
        join = ["join", token, "--data", data, "--name", host.name, "--state", state, *options]
        run_process(*host.prefix, *wrapper, BIN_DIRECTORY / "edge-agent", *join)
        return self.testbed.start_daemon(
            DaemonProcess(state, ["edge-agent", "run"], [*host.prefix, *wrapper])
        )


class NamespacedServer(ServerProcess):
    """Its `client` runs inside its namespace, in a process that forwards calls."""

    def __init__(self, state, command, host):
        super().__init__(state, command, host.prefix)
        self.host = host

    def connect(self):
        return getattr(self, "client", None) or NamespacedClient(self.host, self.state)


_FORWARDER = """
import json, sys
from mecfl.client import Client
client = Client(sys.argv[1])
for line in sys.stdin:
    method, arguments, options = json.loads(line)
    try:
        print(json.dumps([None, getattr(client, method)(*arguments, **options)], default=list))
    except Exception as error:
        print(json.dumps([type(error).__name__, str(error)]))
"""


class NamespacedClient:
    def __init__(self, host, state):
        command = [*host.prefix, sys.executable, "-u", "-c", _FORWARDER, state]
        self.process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        host.network.testbed.on_exit(self.process.communicate)

    def __getattr__(self, method):
        def call(*arguments, **options):
            print(json.dumps([method, arguments, options]), file=self.process.stdin, flush=True)
            error, result = json.loads(self.process.stdout.readline())
            if error:
                raise (ServerUnreachableError if error == "ServerUnreachableError" else MecflError)(
                    result
                )
            return result

        return call
