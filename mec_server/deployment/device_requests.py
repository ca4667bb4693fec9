"""Sends a cluster's devices the model that each is to check or serve."""

import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace

from mec_core.deployment import ModelInstruction
from mec_core.messages import DeploymentRequest, ModelTransfer, Reply, Request
from mec_core.tensors.compression import encode_vector
from mec_core.tensors.state import export_state
from mec_server.clustering.assignment import ClusterAssignment, assign_new_devices
from mec_server.clustering.cluster_fleet import ClusterFleet
from mec_server.deployment.device_gate import DeviceGate
from mec_server.rounds.checkpoint import Checkpoint
from mec_server.rounds.fleet import Fleet
from mec_server.storage.checkpoint_store import CheckpointStore
from mec_server.storage.deployment_events import Candidate

MAX_PAUSE_SECONDS = 30  # the longest that one request pauses a running job


class ModelRequestBuilder:
    """Builds the requests for one model. Equal requests are one object, so they encode once."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        plan, weights = checkpoint.plan, checkpoint.weights
        self.checkpoint = checkpoint
        self._digest_only = ModelTransfer(plan.id, weights.digest, weights.digest)
        values = encode_vector(weights.vector, "float32")
        self._full_model = ModelTransfer(plan.id, weights.digest, "", values, plan)

    def build_request(self, instruction: ModelInstruction, with_weights: bool = True) -> Request:
        return DeploymentRequest(
            instruction, self._full_model if with_weights else self._digest_only
        )


def send_between_job_requests(
    fleet: Fleet,
    gate: DeviceGate,
    requests: Mapping[str, Request],
    idle_timeout: float,
    reply_timeout: float = 0,
) -> tuple[list[str], dict[str, Reply]]:
    """Send `requests` to the devices that become idle within `idle_timeout` seconds.

    Return those devices, and their replies. A running job pauses until all have replied, for at
    most `MAX_PAUSE_SECONDS`. The wait then continues until half have, up to `reply_timeout`.
    """
    try:
        with gate.reserve(requests.keys(), idle_timeout) as devices:
            deadline = time.monotonic() + reply_timeout
            fleet.send_requests({device: requests[device] for device in devices})
            replies = dict(fleet.iter_replies(MAX_PAUSE_SECONDS))
        late_replies = fleet.iter_replies(deadline - time.monotonic())
        while 2 * len(replies) < len(devices) and (item := next(late_replies, None)):
            replies[item[0]] = item[1]
        return devices, replies
    finally:
        fleet.cancel_requests()


class ModelAssigner:
    """Maps devices to the models of a candidate, of which `auto_cluster` gives several."""

    def __init__(
        self, checkpoint_store: CheckpointStore, get_secret_seed: Callable[[], int]
    ) -> None:
        self._checkpoint_store, self._get_secret_seed = checkpoint_store, get_secret_seed

    def get_model_indices(self, candidate: Candidate, devices: Collection[str]) -> dict[str, int]:
        """Return each device's index in `candidate.models`, omitting unassigned devices."""
        if len(candidate.models) == 1:
            return dict.fromkeys(devices, 0)
        _, assignment = self._load_assignment(candidate)
        indices = assignment.cluster_by_device
        return {device: indices[device] for device in devices if device in indices}

    def assign_devices(self, candidate: Candidate, fleet: Fleet, devices: Sequence[str]) -> None:
        """Probe `devices`, which joined after the job ended, and store their clusters."""
        initial, assignment = self._load_assignment(candidate)
        if initial is None:
            return
        probe_fleet = ClusterFleet(fleet, lambda: devices)
        extended = assign_new_devices(assignment, initial, probe_fleet, self._get_secret_seed())
        if extended is not assignment:
            checkpoint = replace(initial, state=export_state(extended))
            self._checkpoint_store.commit(candidate.job, checkpoint)

    def _load_assignment(self, candidate: Candidate) -> tuple[Checkpoint | None, ClusterAssignment]:
        initial = self._checkpoint_store.load_latest(candidate.job)
        assignment = ClusterAssignment.from_state(initial.state) if initial else None
        if assignment is None or len(assignment) != len(candidate.models):
            return None, ClusterAssignment()
        return initial, assignment
