"""Runs the quality check of a candidate on a cluster's devices."""

from collections import Counter
from collections.abc import Sequence

from mec_core.deployment import ModelCheckReply, ModelInstruction, ModelVersion
from mec_core.errors import MecflError
from mec_core.reasons import ReasonCode
from mec_server.deployment.device_gate import DeviceGate
from mec_server.deployment.device_requests import (
    MAX_PAUSE_SECONDS,
    ModelAssigner,
    ModelRequestBuilder,
    send_between_job_requests,
)
from mec_server.deployment.presence import ClusterPresence
from mec_server.deployment.quality_check import CheckResult, evaluate_replies
from mec_server.deployment.retraining import DataSnapshotStore
from mec_server.deployment.versions import VersionStore
from mec_server.federation.deployment_log import Decision
from mec_server.rounds.checkpoint import Checkpoint
from mec_server.rounds.fleet import Fleet, TooFewDevicesError
from mec_server.rounds.report import REPORT_ADAPTER
from mec_server.rounds.update_validation import get_absence_reason
from mec_server.storage.deployment_events import Candidate

SUSPECT_ROUND_COUNT = 20


class CheckFailedError(MecflError):
    """Devices received the model, and none returned a score."""


class CandidateChecker:
    def __init__(
        self,
        presence: ClusterPresence,
        gate: DeviceGate,
        versions: VersionStore,
        assigner: ModelAssigner,
        snapshots: DataSnapshotStore,
    ) -> None:
        self._presence, self._gate, self._versions = presence, gate, versions
        self._assigner, self._snapshots = assigner, snapshots

    def check_candidate(
        self,
        candidate: Candidate,
        checkpoints: Sequence[Checkpoint],
        deployed: Decision | None,
        fleet: Fleet,
    ) -> CheckResult:
        """Return the first failure among the candidate's models, or else the last result."""
        plan = checkpoints[0].plan
        if deployed:
            if deployed.candidate.versions == candidate.versions:
                return CheckResult(False, "it is already deployed")
            deployed_job = self._versions.load_model(deployed.candidate.models[0]).plan.job
            if not plan.task.is_comparable(plan.job, deployed_job):
                return CheckResult(False, f"it predicts something else than {deployed.candidate}")
        if plan.job.privacy_unit:
            return CheckResult(True, "each board checks it privately, which costs no budget")

        # A round that was retrained after a rollback replaces its earlier result only if better.
        must_improve = deployed is not None and str(deployed.candidate) == str(candidate)
        connections = self._presence.get_local_connections()
        devices = [name for name, connection in connections.items() if not connection.pause_reason]
        indices = self._assigner.get_model_indices(candidate, devices)
        for index, checkpoint in enumerate(checkpoints):
            members = [name for name in indices if indices[name] == index]
            replies = self._collect_scores(candidate, index, checkpoint, members, fleet)
            result = evaluate_replies(checkpoint.plan, replies, must_improve)
            enrolled_count = len(self._presence.list_enrolled_devices())
            if len(checkpoints) == 1 and len(replies) < enrolled_count:
                coverage = f"scored by {len(replies)} of {enrolled_count} boards"
                result = CheckResult(result.passed, f"{result.detail} ({coverage})")
            if not result.passed:
                break
        if len(checkpoints) == 1:
            return result
        return CheckResult(
            result.passed, f"for {candidate.versions[index].model_id}, {result.detail}"
        )

    def _collect_scores(
        self,
        candidate: Candidate,
        index: int,
        checkpoint: Checkpoint,
        devices: Sequence[str],
        fleet: Fleet,
    ) -> list[ModelCheckReply]:
        """Return the replies of `devices`, except those that the defence suspects."""
        version, builder = candidate.versions[index], ModelRequestBuilder(checkpoint)
        snapshots = self._snapshots.load_snapshots(candidate.job)
        trusted = sorted(set(devices) - self._list_suspect_devices(version, checkpoint))
        if devices and not trusted:
            raise CheckFailedError("the defence has rejected the updates of every online board")
        requests = {}
        for name in trusted:
            recent_count = snapshots[name].new_example_count if name in snapshots else 0
            instruction = ModelInstruction(
                action="check", version=version, recent_count=_quantise_count(recent_count)
            )
            requests[name] = builder.build_request(instruction)
        _, replies = send_between_job_requests(
            fleet, self._gate, requests, MAX_PAUSE_SECONDS, checkpoint.plan.job.deadline
        )
        if scores := [reply for reply in replies.values() if isinstance(reply, ModelCheckReply)]:
            return scores
        if not replies:
            raise TooFewDevicesError(f"no board is available to check {version}")
        name = min(replies)
        raise CheckFailedError(
            f"no board could score it ({name}: {get_absence_reason(replies[name])})"
        )

    def _list_suspect_devices(self, version: ModelVersion, checkpoint: Checkpoint) -> set[str]:
        """Return the devices that were mostly distrusted in the rounds that led to `version`."""
        store, first_round = self._versions.checkpoint_store, version.round - SUSPECT_ROUND_COUNT
        page = store.read_report_page(version.model_id, max(0, first_round))
        reports = map(REPORT_ADAPTER.validate_json, page[: SUSPECT_ROUND_COUNT - 1])
        balances = Counter[str]()
        for report in (
            *(each for each in reports if each.round < version.round),
            checkpoint.report,
        ):
            distrusted = report.list_distrusted_devices()
            for name, outcome in report.verdicts.items():
                if outcome.code is not ReasonCode.NOT_SELECTED_BY_KRUM:  # which implies no attack
                    balances[name] += -1 if name in distrusted else 1
        return {name for name, balance in balances.items() if balance < 0}


def _quantise_count(count: int) -> int:
    """Keep three significant bits, because each distinct request encodes a copy of the model."""
    shift = max(0, count.bit_length() - 3)
    return count >> shift << shift
