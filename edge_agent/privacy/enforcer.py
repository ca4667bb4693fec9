"""Applies the owner's policy, clipping, noise and masking to a device's releases.

In a protected job, every data-dependent value leaves the device through this module. A server can
send any plan, so each request is checked.
"""

import math
import os
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING

import numpy as np
import xxhash

from edge_agent.errors import PolicyRefusalError
from edge_agent.policy import OwnerPolicy
from edge_agent.privacy import subtraction_guard
from edge_agent.privacy.ledger import (
    LedgerState,
    LedgerStore,
    charge_release,
    create_memory_ledger_store,
    get_account_id,
    require_not_unmasked,
)
from mec_core.errors import MecflError
from mec_core.job.config import Job
from mec_core.job.plan import Plan
from mec_core.job.provenance import TrainingRecord
from mec_core.messages import QueryResponse, Refusal, Reply, SecAggRequest, TrainRequest, Update
from mec_core.privacy.accounting import (
    MIN_NOISE_MULTIPLIER,
    Charge,
    compute_round_charge,
    list_prior_charges,
)
from mec_core.privacy.fixed_point import (
    MAX_16_BIT_MEMBER_COUNT,
    UpdateEncoding,
    encode_statistics,
    is_range_adaptive,
)
from mec_core.privacy.noise import add_gaussian_noise, clip_norm
from mec_core.privacy.queries import BASIC_METRIC_COUNT, MetricsQuery, SumQuery
from mec_core.privacy.secagg.messages import AdvertiseKeysRequest, EncryptedShares, ShareKeysRequest
from mec_core.privacy.secagg.neighbour_graph import NeighbourGraph
from mec_core.reasons import Reason, ReasonCode
from mec_core.tensors.compression import encode_vector, encode_words
from mec_core.tensors.weights import Array, Weights

if TYPE_CHECKING:
    from edge_agent.privacy.secagg_client import KeySigner, SecAggClient

MAX_CACHED_RESPONSES = 64


def _raise_missing_identity() -> "KeySigner":
    raise _make_privacy_error("the device has no identity with which to sign its keys")


class PrivacyEnforcer:
    """The privacy checks of the device `name`.

    `create_signer` is called for the first masked sum. `get_policy` is called for each check, so
    that changes to the policy apply immediately.
    """

    def __init__(
        self,
        name: str,
        create_signer: Callable[[], "KeySigner"] = _raise_missing_identity,
        get_policy: Callable[[], OwnerPolicy] = OwnerPolicy,
        ledger_store: LedgerStore | None = None,
    ) -> None:
        self.get_policy = get_policy
        self._name, self._create_signer = name, create_signer
        self._open_ledger = ledger_store or create_memory_ledger_store()
        # Checks and records the sum in progress, given its survivors, before it is unmasked.
        self._record_sum: Callable[[LedgerState, Collection[str]], None] | None = None
        self._repeated_digest = ""  # of a model whose exact update is in a sum with other members
        # Releases that are already charged. Sending the same values again has no privacy cost.
        self._cached_update: tuple[object, Update] | None = None
        self._cached_responses: dict[object, tuple[Array, float]] = {}

    def check_policy(self, job: Job) -> None:
        """Raise `PolicyRefusalError` if `job` has less protection than the owner requires."""
        if violation := self.get_policy().find_violation(job.protection, job.privacy):
            raise PolicyRefusalError(ReasonCode.OWNER_POLICY, violation)

    def handle_secagg_request(self, request: SecAggRequest) -> Reply:
        """Run a key exchange or unmasking step of secure aggregation."""
        if isinstance(request, AdvertiseKeysRequest):
            return self._secagg_client.generate_keys()
        min_member_count = self.get_policy().min_devices_in_sum
        if isinstance(request, ShareKeysRequest):
            if len(request.members) < min_member_count:
                raise PolicyRefusalError(
                    ReasonCode.OWNER_POLICY,
                    f"min_devices_in_sum = {min_member_count:g}, and the sum has "
                    f"{len(request.members)} devices; use more devices",
                )
            return self._secagg_client.split_secrets(request)
        survivors = self._secagg_client.get_survivors(request)
        shares = self._secagg_client.release_shares(request, math.ceil(min_member_count))
        if self._record_sum:
            with self._open_ledger() as ledger:
                self._record_sum(ledger, survivors)
        return shares

    def release_update(
        self,
        request: TrainRequest,
        plan: Plan,
        global_weights: Weights,
        train: Callable[[], tuple[Weights, int]],
    ) -> Update | Refusal:
        """Charge the ledger, call `train`, and return the update with any clipping and noise.

        In a masked job, the result must still pass through `mask_update`.
        """
        job, round_number, digest = plan.job, request.round_number, global_weights.digest
        graph = self._receive_shares(job, request.encrypted_shares)
        if graph:
            self._check_update_sum(job, round_number, digest, graph)
        noise_fraction = _compute_local_noise_fraction(job, graph)
        cache_key = plan.id, round_number, digest, noise_fraction
        if self._cached_update and self._cached_update[0] == cache_key:
            return self._cached_update[1]

        epsilon = 0.0
        if job.privacy_unit:
            charge = compute_round_charge(plan, plan.noise_multiplier)
            epsilon = self._charge_release(job, charge, noise_fraction, plan.provenance)
        trained_weights, example_count = train()
        size = plan.update_layout.size  # frozen tensors follow, and never leave the device
        delta = trained_weights.vector[:size] - global_weights.vector[:size]
        if graph and digest == self._repeated_digest and not _has_local_noise(job):
            with self._open_ledger() as ledger:
                seed = subtraction_guard.get_noise_seed(ledger, digest, graph.members)
            subtraction_guard.add_update_noise(delta, seed)
        if job.privacy_unit == "device":
            delta = clip_norm(delta, job.clip)
            if noise_fraction:  # the sensitivity is 2 * clip: other data could negate the update
                add_gaussian_noise(delta, 2 * job.clip * plan.noise_multiplier * noise_fraction)
        encoding = "float32" if graph else job.compression
        encoded = encode_vector(delta, encoding, layout=plan.update_layout)
        if not encoded.is_valid():
            return Refusal(Reason(ReasonCode.TRAINING_DIVERGED))
        if job.privacy_unit:
            example_count = 1  # the true count has no noise
        contributors = frozenset({self._name})
        update = Update(round_number, digest, contributors, example_count, encoded, epsilon)
        # Under central DP the server draws new noise each time, so a repeat is a second release.
        self._cached_update = (cache_key, update) if job.privacy_unit and noise_fraction else None
        return update

    def mask_update(self, request: TrainRequest, plan: Plan, update: Update) -> Update:
        """Return `update` with its values and its example count replaced by masked words."""
        graph = self._receive_shares(plan.job, request.encrypted_shares)
        assert graph and request.encrypted_shares
        ranges, member_count = request.encrypted_shares.ranges, len(graph.members)
        if ranges and not (
            is_range_adaptive(plan)
            and member_count <= MAX_16_BIT_MEMBER_COUNT
            and len(ranges) == len(plan.update_layout.tensors)
        ):
            raise PolicyRefusalError(
                ReasonCode.SECAGG_REQUEST_INVALID, "the job or the sum does not allow these ranges"
            )
        seed = xxhash.xxh3_64_intdigest(f"{self._name} {update.base_digest}".encode())
        encoding = UpdateEncoding(plan, member_count, ranges)
        words = encoding.encode_update(update.delta.decode(), update.example_count, seed)
        self._secagg_client.mask_words(words)
        self._record_sum = partial(
            self._record_update_sum, plan.job, update.round_number, update.base_digest
        )
        return replace(update, example_count=1, delta=encode_words(words))

    def release_statistic(
        self, query: SumQuery, model_digest: str, compute_values: Callable[[], Array]
    ) -> QueryResponse:
        """Return the result of `compute_values`, with the noise and masks that the job requires.

        `model_digest` identifies the model that the values depend on, and is empty if none.
        """
        job = query.job
        if not job.is_protected or job.privacy_unit == "device":
            raise _make_privacy_error(
                f'protection = "{job.protection}" with privacy = "{job.privacy}" permits no queries'
            )
        graph = self._receive_shares(job, query.encrypted_shares)
        statistic_id = subtraction_guard.get_statistic_id(query, model_digest)
        if graph and statistic_id:
            with self._open_ledger() as ledger:
                subtraction_guard.check_statistic(ledger, statistic_id, graph.members)
        if job.privacy_unit:
            values, epsilon = self._get_noisy_response(query, model_digest, compute_values)
        else:
            values, epsilon = compute_values(), 0.0
        if isinstance(query.question, MetricsQuery) and not query.question.whole:
            values = values.reshape(2, -1)[:, :BASIC_METRIC_COUNT].ravel()
        words = encode_statistics(values, len(graph.members) if graph else 1)
        random_indices = np.flatnonzero(query.presence_only_mask & (words != 0))
        words[random_indices] = np.frombuffer(os.urandom(8 * len(random_indices)), words.dtype)
        if graph:
            self._secagg_client.mask_words(words)
            record = partial(subtraction_guard.record_statistic, statistic_id)
            self._record_sum = record if statistic_id else None
        return QueryResponse(encode_words(words), epsilon)

    def _check_update_sum(
        self, job: Job, round_number: int, digest: str, graph: NeighbourGraph
    ) -> None:
        with self._open_ledger() as ledger:
            require_not_unmasked(ledger, _compute_update_id(job, round_number, digest))
            if subtraction_guard.has_other_cohort(ledger, digest, graph.members):
                self._repeated_digest = digest

    def _record_update_sum(
        self,
        job: Job,
        round_number: int,
        digest: str,
        ledger: LedgerState,
        survivors: Collection[str],
    ) -> None:
        update_id = _compute_update_id(job, round_number, digest)
        require_not_unmasked(ledger, update_id)
        if digest != self._repeated_digest and not _has_local_noise(job):  # the update is exact
            if subtraction_guard.has_other_cohort(ledger, digest, survivors):
                self._repeated_digest = digest  # so that the server's next attempt has noise
                raise PolicyRefusalError(ReasonCode.SUM_SUBTRACTABLE, "a device dropped out")
            subtraction_guard.record_update(ledger, digest, survivors, round_number)
        ledger.append_slot(update_id)

    def _get_noisy_response(
        self, query: SumQuery, model_digest: str, compute_values: Callable[[], Array]
    ) -> tuple[Array, float]:
        """Return the noisy values and the job's ε. Only a query's first occurrence is charged."""
        if math.isinf(sensitivity := query.question.compute_sensitivity(query.data)):
            raise _make_privacy_error("the query has unbounded sensitivity")
        cache_key = query.job, query.data, query.question, query.noise, model_digest
        if cache_key not in self._cached_responses:
            epsilon = self._charge_release(query.job, Charge(query.noise), 1, query.provenance)
            values = np.array(compute_values(), float)
            add_gaussian_noise(values, query.noise * sensitivity)
            recent_responses = list(self._cached_responses.items())[-MAX_CACHED_RESPONSES:]
            self._cached_responses = dict(recent_responses) | {cache_key: (values, epsilon)}
        return self._cached_responses[cache_key]

    def _charge_release(
        self,
        job: Job,
        charge: Charge,
        local_noise_fraction: float,
        provenance: Sequence[TrainingRecord],
    ) -> float:
        if charge.noise < MIN_NOISE_MULTIPLIER:
            raise _make_privacy_error(
                f"too little noise: the noise multiplier is {charge.noise:g}, "
                f"and the minimum is {MIN_NOISE_MULTIPLIER}"
            )
        try:
            policy, prior_charges = self.get_policy(), list_prior_charges(provenance)
            with self._open_ledger() as ledger:
                return charge_release(
                    ledger, job, charge, local_noise_fraction, policy, prior_charges
                )
        except PolicyRefusalError:
            raise
        except MecflError as error:  # such as a missing library: not data-dependent, so report it
            raise _make_privacy_error(str(error)) from None

    def _receive_shares(
        self, job: Job, encrypted_shares: EncryptedShares | None
    ) -> NeighbourGraph | None:
        """Return the graph of the sum in progress, or None if `job` is not masked."""
        if job.is_masked != (encrypted_shares is not None):
            raise PolicyRefusalError(
                ReasonCode.SECAGG_REQUEST_INVALID,
                f'protection = "{job.protection}", but the request is '
                + ("not masked" if job.is_masked else "masked"),
            )
        return self._secagg_client.receive_shares(encrypted_shares) if encrypted_shares else None

    @cached_property
    def _secagg_client(self) -> "SecAggClient":
        from edge_agent.privacy.secagg_client import SecAggClient  # loads `cryptography`

        return SecAggClient(self._name, self._create_signer())


def _make_privacy_error(detail: str) -> PolicyRefusalError:
    return PolicyRefusalError(ReasonCode.PRIVACY_REQUIREMENT_UNMET, detail)


def _has_local_noise(job: Job) -> bool:
    return job.privacy not in ("none", "central")


def _compute_local_noise_fraction(job: Job, graph: NeighbourGraph | None) -> float:
    """Return the fraction of the noise's standard deviation that this device adds."""
    if job.privacy == "distributed" and graph:
        # Variances add. A sum has at least a quorum, of which one member can subtract its own part.
        return 1 / math.sqrt(graph.quorum - 1)
    return 0.0 if job.privacy == "central" else 1.0


def _compute_update_id(job: Job, round_number: int, base_digest: str) -> str:
    return xxhash.xxh3_64_hexdigest(f"{get_account_id(job)} {round_number} {base_digest}".encode())
