"""Connects a `RequestHandler` to a board's files: its data, identity, policy, ledger and model."""

import hashlib
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

from edge_agent.backbones.store import BackboneStore
from edge_agent.data.selection import ColumnSelection
from edge_agent.deployment.file_store import FileModelStore
from edge_agent.lazy_logger import get_logger
from edge_agent.policy import read_policy
from edge_agent.privacy.enforcer import PrivacyEnforcer
from edge_agent.privacy.ledger_file import open_ledger
from edge_agent.state_directory import AgentStateDirectory
from edge_agent.training.file_backed_learner import FileBackedLearner
from edge_agent.training.registry import get_trainer
from edge_agent.training.threads import set_thread_count
from edge_agent.worker.request_handler import RequestHandler
from edge_agent.worker.resource_monitor import ResourceMonitor
from edge_agent.worker.thread_policy import CoreMonitor, is_parallelisable
from mec_core.backbones.transfer import find_request_job
from mec_core.errors import MecflError
from mec_core.job.plan import Plan
from mec_core.messages import (
    BackboneChunk,
    DeploymentRequest,
    EvaluateRequest,
    MeasureRequest,
    Refusal,
    Reply,
    Request,
    TrainRequest,
    Update,
)
from mec_core.pki.identity import Identity
from mec_core.reasons import Reason

if TYPE_CHECKING:
    from edge_agent.privacy.secagg_client import KeySigner


class Device:
    """Handles a board's requests. Training writes no model: only a deployment does."""

    def __init__(self, state_directory: AgentStateDirectory) -> None:
        self._state_directory = state_directory
        self._get_policy = partial(read_policy, state_directory.policy_path)
        self._resource_monitor, self._core_monitor = ResourceMonitor(), CoreMonitor()
        self._backbones = BackboneStore(
            state_directory.backbone_directory, self._get_policy, self._choose_thread_count
        )

    def handle_request(self, request: Request) -> Reply:
        """Return the reply to `request`, or a `Refusal` if a file cannot be read or written."""
        try:
            if isinstance(request, BackboneChunk):
                return self._backbones.receive_chunk(request)
            if (job := find_request_job(request)) and job.backbone:
                self._backbones.require_backbone(job.backbone)
            if isinstance(request, MeasureRequest):
                return self._resource_monitor.collect_usage(request, self._handler)
            if isinstance(request, DeploymentRequest):  # not part of the running job's cost
                self._set_thread_count(request.model.plan)
                return self._dispatch_request(self._handler, request)
            if isinstance(request, TrainRequest | EvaluateRequest):
                self._set_thread_count(request.model.plan or self._handler.plan)
                if plan := request.model.plan:  # a restarted worker gets no `DescribeRequest`
                    get_trainer(plan.job).import_dependencies(plan.job)
            return self._dispatch_measured_request(request)
        except (MecflError, OSError) as error:
            return Refusal(Reason.from_error(error))

    def _dispatch_measured_request(self, request: Request) -> Reply:
        """Count the request's time, except for reading data, which is no cost of the model."""
        handler, data = self._handler, self._learner.data
        wall_start, cpu_start = data.read_seconds, data.read_cpu_seconds
        with self._resource_monitor.measure_time():
            reply = self._dispatch_request(handler, request)
        read_seconds = data.read_seconds - wall_start
        self._resource_monitor.subtract_time(data.read_cpu_seconds - cpu_start, read_seconds)
        # In a protected job it would reveal the amount of data more precisely than timing does.
        if isinstance(reply, Update) and handler.plan and not handler.plan.job.is_protected:
            return replace(reply, read_seconds=read_seconds)
        return reply

    def _dispatch_request(self, handler: RequestHandler, request: Request) -> Reply:
        """Call `handler`. The demo's malicious agent overrides this method."""
        return handler.handle_request(request)

    def _choose_thread_count(self) -> int:
        return self._core_monitor.choose_thread_count(self._get_policy().max_threads)

    def _set_thread_count(self, plan: Plan | None) -> None:
        is_parallel = plan is not None and is_parallelisable(plan.layout)
        set_thread_count(self._choose_thread_count() if is_parallel else 1)

    @cached_property
    def _learner(self) -> FileBackedLearner:
        settings = self._state_directory.load_settings()
        # Derived from the private key: the same in each worker process, and unknown to servers.
        private_key = Identity.load(self._state_directory.identity_path).key
        split_seed = int(hashlib.sha256(private_key.encode()).hexdigest(), 16)
        return FileBackedLearner(
            settings.name,
            Path(settings.data),
            ColumnSelection.from_settings(settings),
            split_seed,
            self._state_directory,
            self._backbones.read_features,
        )

    @cached_property
    def _handler(self) -> RequestHandler:
        name = self._state_directory.load_settings().name
        enforcer = create_privacy_enforcer(self._state_directory, name)
        model_store = FileModelStore(self._state_directory)
        return RequestHandler(name, self._learner, enforcer, _log_private_error, model_store)


def create_privacy_enforcer(state_directory: AgentStateDirectory, name: str) -> PrivacyEnforcer:
    """Return an enforcer that uses the identity, policy and ledger in `state_directory`."""

    def create_signer() -> "KeySigner":
        from edge_agent.privacy.key_signer import IdentityKeySigner  # loads `cryptography`

        return IdentityKeySigner(Identity.load(state_directory.identity_path))

    get_policy = partial(read_policy, state_directory.policy_path)
    ledger_store = partial(open_ledger, state_directory.ledger_path)
    return PrivacyEnforcer(name, create_signer, get_policy, ledger_store)


def _log_private_error(message: str) -> None:
    get_logger().error("request refused", reason=message)
