"""Heartbeat frames: the agent's telemetry, and the reason why it is paused."""

import threading
from contextlib import suppress
from dataclasses import asdict

import structlog

from edge_agent.policy import read_policy
from edge_agent.rpc.failure_backoff import FailureBackoff
from edge_agent.rpc.traffic_meter import TrafficMeter
from edge_agent.state_directory import AgentStateDirectory
from edge_agent.telemetry import get_pause_reason, measure_telemetry
from mec_core.errors import MecflError
from mec_core.wire.v1 import agent_pb2 as pb

MAX_SERVING_STATUS_BYTES = 4096

log = structlog.get_logger()


class HeartbeatSource:
    """Combines the owner's limits, the traffic budget and the failure backoff into one state."""

    def __init__(self, state_directory: AgentStateDirectory) -> None:
        self.traffic = TrafficMeter(state_directory.path / "traffic.json")
        self.backoff = FailureBackoff()
        self.pause_reason = ""
        self.budget_reason = ""  # set while the traffic budget is used up
        self._state_directory = state_directory
        self._host_reason = ""
        self._lock = threading.Lock()

    def build_frame(self, worker_pid: int | None) -> bytes:
        """Read the policy and the sensors, update `pause_reason`, and return a serialised frame."""
        with self._lock:
            telemetry = measure_telemetry(worker_pid)
            is_policy_unreadable = False
            try:
                policy = read_policy(self._state_directory.policy_path)
                self._host_reason = get_pause_reason(telemetry, policy, bool(self._host_reason))
                self.budget_reason = self.traffic.check_budget(policy.max_daily_traffic_mib)
            except (MecflError, OSError) as error:
                self._host_reason = f"the owner's policy cannot be read: {error}"
                is_policy_unreadable = True
            reason = self._host_reason or self.budget_reason or self.backoff.get_pause_reason()
            if bool(reason) != bool(self.pause_reason):
                log.warning("paused" if reason else "resumed", reason=reason)
            self.pause_reason = reason
        heartbeat = pb.Heartbeat(**asdict(telemetry), resting=reason)
        heartbeat.policy_unreadable = is_policy_unreadable
        heartbeat.sent_bytes = self.traffic.sent_bytes
        heartbeat.received_bytes = self.traffic.received_bytes
        heartbeat.skipped_records = self._state_directory.load_skipped_count()
        with suppress(OSError), (self._state_directory.path / "serving.json").open("rb") as file:
            heartbeat.serving_json = file.read(MAX_SERVING_STATUS_BYTES)
        return pb.AgentFrame(heartbeat=heartbeat).SerializeToString()
