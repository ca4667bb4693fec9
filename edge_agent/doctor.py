"""`edge-agent doctor`: exercises everything that a board needs in order to train."""

import signal
import subprocess
import sys
from collections.abc import Sequence
from contextlib import closing
from functools import cached_property, partial
from pathlib import Path

from edge_agent.data.owner_options import NO_OPTIONS, read_configured_data
from edge_agent.policy import read_policy
from edge_agent.runtime_check import check_onnxruntime
from edge_agent.state_directory import AgentStateDirectory
from edge_agent.telemetry import get_pause_reason, measure_telemetry
from mec_core.diagnostics import (
    CheckWarning,
    DiagnosticCheck,
    check_clock,
    check_disk,
    check_throttling,
    describe_certificate,
    load_verified_identity,
)
from mec_core.errors import MecflError
from mec_core.network.addresses import format_address, parse_address
from mec_core.network.discovery import EXTENDED_BROWSE_TIMEOUT_SECONDS, discover_endpoints
from mec_core.network.endpoints import iter_candidate_endpoints
from mec_core.pki.identity import Endpoint, Identity
from mec_core.wire.enrolment import measure_clock_offset, request_certificate
from mec_core.wire.transport import is_reachable

JETSON_RELEASE_PATH = Path("/etc/nv_tegra_release")
TORCH_TIMEOUT_SECONDS = 300

# Some builds of torch import on a Pi 4, but crash at the first matrix product or convolution.
_TRAINING_STEP_SCRIPT = """
import torch
device = "cuda" if torch.cuda.is_available() else "cpu"
net = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), torch.nn.Flatten(), torch.nn.Linear(288, 32))
net.to(device)(torch.ones(16, 3, 8, 8, device=device)).sum().backward()
net[0].weight.grad.cpu().numpy()
print(torch.__version__, device)
"""


def build_checks(
    state_directory: AgentStateDirectory, server_addresses: Sequence[str]
) -> dict[str, DiagnosticCheck]:
    """Return the checks by name, in the order in which they must run."""
    host_checks: dict[str, DiagnosticCheck] = {
        "torch": check_torch,
        "onnxruntime": check_onnxruntime,
        "policy": partial(_check_policy, state_directory),
        "disk": partial(check_disk, state_directory.path),
        "throttling": check_throttling,
    }
    try:
        settings = state_directory.load_settings()
        identity = load_verified_identity(state_directory.identity_path)
    except (MecflError, OSError):
        return {"certificate": partial(_check_enrolment, state_directory), **host_checks}
    network_checks = _NetworkChecks(identity, server_addresses or settings.servers)
    return {
        "server": network_checks.check_server,
        "multicast": network_checks.check_multicast,
        "certificate": network_checks.check_certificate,
        "clock": network_checks.check_clock,
        "data": partial(_check_data, state_directory),
        **host_checks,
    }


class _NetworkChecks:
    """`check_server` finds the server that the certificate and clock checks then use."""

    def __init__(self, identity: Identity, server_addresses: Sequence[str]) -> None:
        self._identity = identity
        self._configured_addresses = list(map(parse_address, server_addresses))
        self._enrolment_endpoint: Endpoint | None = None
        self._clock_offset = 0.0

    @cached_property
    def _endpoints(self) -> list[Endpoint]:
        identity = self._identity
        return list(
            iter_candidate_endpoints(identity, identity.server_names, self._configured_addresses)
        )

    def check_server(self) -> str:
        """The enrolment port needs no certificate, so it shows whether the server is running."""
        failure = None
        for endpoint in self._endpoints:
            address = format_address(endpoint.host, endpoint.port)
            clock_offset = measure_clock_offset(endpoint, self._identity.root)
            if clock_offset is not None:
                self._enrolment_endpoint, self._clock_offset = endpoint, clock_offset
            if is_reachable(endpoint, self._identity):
                if clock_offset is None:
                    raise CheckWarning(
                        f"{address} responds, but its enrolment port, which renews certificates, "
                        f"does not; open {endpoint.port + 1}/tcp in the server's firewall"
                    )
                return f"{endpoint.server} responds at {address}"
            if clock_offset is not None:
                failure = (
                    f"{endpoint.server} is running, but the connection to {address} fails; if the "
                    f"certificate is valid, open {endpoint.port}/tcp in the server's firewall"
                )
        addresses = dict.fromkeys(format_address(e.host, e.port) for e in self._endpoints)
        raise MecflError(
            failure
            or f"no server responds at {', '.join(addresses)}; run `mec-server doctor` there, open "
            "its ports, or set its address with `servers` in /etc/mecfl/agent.toml"
        )

    def check_multicast(self) -> str:
        endpoints = discover_endpoints(self._identity, EXTENDED_BROWSE_TIMEOUT_SECONDS)
        with closing(endpoints):
            if endpoint := next(endpoints, None):
                return f"mDNS finds {endpoint.server} at {endpoint.host}"
        raise CheckWarning(
            "mDNS finds no server, so the agent cannot follow a change of address; open 5353/udp "
            "and turn off the access point's client isolation, or give the server a fixed address"
        )

    def check_certificate(self) -> str:
        """Ask a server: only it knows of revocations, and its clock determines expiry."""
        endpoint = self._enrolment_endpoint
        if endpoint and request_certificate(endpoint, self._identity):
            return f"{describe_certificate(self._identity)}, and the server accepts it"
        return f"{describe_certificate(self._identity)}; no server could confirm it"

    def check_clock(self) -> str:
        endpoint = self._enrolment_endpoint
        return check_clock({endpoint.server: self._clock_offset} if endpoint else {})


def _check_enrolment(state_directory: AgentStateDirectory) -> str:
    state_directory.load_settings()
    return describe_certificate(load_verified_identity(state_directory.identity_path))


def _check_data(state_directory: AgentStateDirectory) -> str:
    settings = state_directory.load_settings()
    splits = read_configured_data(settings, NO_OPTIONS)
    summary = f"{len(splits.train):,} examples in {settings.data}"
    if skipped_notes := [note for note in splits.notes if "skipped" in note]:
        raise CheckWarning(
            f"{summary}, with {splits.skipped_count:,} records skipped; "
            + "; ".join(skipped_notes[:3])
        )
    return summary


def _check_policy(state_directory: AgentStateDirectory) -> str:
    path = state_directory.policy_path
    if reason := get_pause_reason(measure_telemetry(None), read_policy(path), is_paused=False):
        raise MecflError(f"training is paused, {reason}; correct that, or change {path}")
    return f"{path if path.exists() else 'the default policy'} allows training now"


def check_torch(jetson_release_path: Path = JETSON_RELEASE_PATH) -> str:
    """Run one training step in a subprocess, since an incompatible build may crash."""
    remedy = "run the installer, which selects a build for this board"
    command = [sys.executable, "-c", _TRAINING_STEP_SCRIPT]
    try:
        result = subprocess.run(
            command, capture_output=True, text=True, cwd="/", timeout=TORCH_TIMEOUT_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise MecflError(
            f"torch did not finish one training step in {TORCH_TIMEOUT_SECONDS} s; {remedy}"
        ) from None
    if result.returncode == -signal.SIGILL:
        raise MecflError(f"this torch uses instructions that the processor lacks; {remedy}")
    if result.returncode:
        cause = result.stderr.strip().rpartition("\n")[2] or f"status {result.returncode}"
        raise MecflError(f"torch cannot train ({cause}); {remedy}")
    version, device = result.stdout.split()[-2:]
    if device == "cpu" and jetson_release_path.exists():
        raise CheckWarning(
            f"torch {version} does not use this Jetson's GPU; on JetPack 6, install NVIDIA's torch "
            "for all users, and run the installer again"
        )
    return f"{version} trains on the {'GPU' if device == 'cuda' else 'CPU'}"
