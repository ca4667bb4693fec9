"""Brings each connected device of a cluster to the current deployment."""

import time
from dataclasses import dataclass

import structlog

from mec_core.deployment import ModelInstruction
from mec_core.messages import Refusal, Request
from mec_core.reasons import ReasonCode
from mec_server.deployment.device_gate import DeviceGate
from mec_server.deployment.device_requests import (
    ModelAssigner,
    ModelRequestBuilder,
    send_between_job_requests,
)
from mec_server.deployment.presence import ClusterPresence
from mec_server.deployment.versions import VersionStore
from mec_server.federation.deployment_log import Decision
from mec_server.rounds.fleet import Fleet
from mec_server.transport.device_connection import DeviceConnection

IDLE_TIMEOUT_SECONDS = 2  # for a busy device; it is then left to the next delivery
MIN_BACKOFF_SECONDS, MAX_BACKOFF_SECONDS = 5, 600

log = structlog.get_logger()


@dataclass(frozen=True)
class _Attempt:
    """The latest of `count` attempts to deliver one deployment over one connection."""

    deployment_id: str
    connected_at: float
    count: int
    retry_at: float  # time.monotonic()


class ModelDelivery:
    def __init__(
        self,
        presence: ClusterPresence,
        gate: DeviceGate,
        versions: VersionStore,
        assigner: ModelAssigner,
    ) -> None:
        self._presence, self._gate = presence, gate
        self._versions, self._assigner = versions, assigner
        self._attempts: dict[str, _Attempt] = {}  # by device name

    def list_outdated_devices(self, deployment: Decision) -> list[str]:
        """Return the devices that have not processed `deployment`, and may be sent it now."""
        now, devices = time.monotonic(), []
        for name, connection in self._presence.get_local_connections().items():
            serving = connection.serving  # None until the first heartbeat
            if serving and serving.deployment_id != deployment.id and not connection.pause_reason:
                attempt = self._find_attempt(connection, deployment)
                if attempt is None or attempt.retry_at <= now:
                    devices.append(name)
        return devices

    def send_deployment(self, deployment: Decision, fleet: Fleet, may_probe: bool) -> None:
        """Send `deployment` once to each outdated device.

        If `may_probe`, a device that is in none of its automatic clusters is first assigned one.
        """
        candidate, connections = deployment.candidate, self._presence.get_local_connections()
        devices = [name for name in self.list_outdated_devices(deployment) if name in connections]
        indices = self._assigner.get_model_indices(candidate, devices)
        if may_probe and (unassigned := [name for name in devices if name not in indices]):
            with self._gate.reserve(unassigned, IDLE_TIMEOUT_SECONDS) as idle_devices:
                self._assigner.assign_devices(candidate, fleet, idle_devices)
            indices = self._assigner.get_model_indices(candidate, devices)
        for name in set(devices) - indices.keys():
            self._record_attempt(connections[name], deployment)
        for index in sorted(set(indices.values())):
            recipients = [connections[name] for name in indices if indices[name] == index]
            self._send_model(deployment, index, recipients, fleet)

    def _send_model(
        self, deployment: Decision, index: int, recipients: list[DeviceConnection], fleet: Fleet
    ) -> None:
        model = deployment.candidate.models[index]
        builder = ModelRequestBuilder(self._versions.load_model(model))
        is_forced = deployment.trigger in ("forced", "reverted")
        is_unchecked = bool(builder.checkpoint.plan.job.privacy_unit) and not is_forced
        instruction = ModelInstruction(
            action="judge" if is_unchecked else "serve",
            version=model.version,
            deployment_id=deployment.id,
            is_forced=is_forced,
        )
        requests: dict[str, Request] = {}
        for connection in recipients:
            # A device keeps its previous model, so a reversion is first tried without the weights.
            is_first_attempt = self._find_attempt(connection, deployment) is None
            is_stored = deployment.trigger == "reverted" and is_first_attempt
            requests[connection.name] = builder.build_request(instruction, not is_stored)

        # Replies need no handling: each connection records the serving status, even a late one.
        devices, replies = send_between_job_requests(
            fleet, self._gate, requests, IDLE_TIMEOUT_SECONDS
        )
        for connection in recipients:
            if connection.name in devices:
                reply = replies.get(connection.name)
                reason = reply.reason if isinstance(reply, Refusal) else None
                lacks_model = reason is not None and reason.code is ReasonCode.MODEL_MISSING
                self._record_attempt(connection, deployment, retry_at_once=lacks_model)
                if reason and not lacks_model:
                    log.warning("model not delivered", device=connection.name, reason=str(reason))

    def _find_attempt(self, connection: DeviceConnection, deployment: Decision) -> _Attempt | None:
        attempt = self._attempts.get(connection.name)
        key = deployment.id, connection.connected_at
        return attempt if attempt and (attempt.deployment_id, attempt.connected_at) == key else None

    def _record_attempt(
        self, connection: DeviceConnection, deployment: Decision, retry_at_once: bool = False
    ) -> None:
        previous = self._find_attempt(connection, deployment)
        count = previous.count + 1 if previous else 1
        backoff = min(MAX_BACKOFF_SECONDS, MIN_BACKOFF_SECONDS * 2 ** min(count - 1, 10))
        retry_at = time.monotonic() + (0 if retry_at_once and count == 1 else backoff)
        attempt = _Attempt(deployment.id, connection.connected_at, count, retry_at)
        self._attempts[connection.name] = attempt
