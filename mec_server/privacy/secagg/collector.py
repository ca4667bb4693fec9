"""Collects a round's updates by secure aggregation. Each cohort's mean becomes one update."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from mec_core.messages import Reply, Update
from mec_core.privacy.fixed_point import (
    UpdateEncoding,
    UpdateSum,
    get_masked_size,
    get_word_dtype,
    select_ranges,
)
from mec_core.privacy.secagg.messages import EncryptedShares, MaskingParameters
from mec_core.reasons import Reason, ReasonCode
from mec_core.tensors.compression import EncodedVector, encode_vector
from mec_core.tensors.state import ComponentState
from mec_core.tensors.weights import Array
from mec_server.privacy.secagg.groups import assign_groups, shuffle_names
from mec_server.privacy.secagg.server import SecAggServer
from mec_server.rounds.checkpoint import Checkpoint
from mec_server.rounds.client_selection import Cohorts, sample_devices, sample_indices
from mec_server.rounds.collector import UpdateCollector
from mec_server.rounds.model_distributor import ModelDistributor
from mec_server.rounds.update_validation import (
    ValidatedUpdates,
    get_absence_reason,
    validate_update_header,
    validate_updates,
)


class SecAggUpdateCollector(UpdateCollector):
    """Sums all sampled devices as one cohort, for `protection = "sealed"`."""

    def __init__(
        self, distributor: ModelDistributor, secagg_server: SecAggServer, secret_seed: int
    ) -> None:
        self._distributor = distributor
        self._secagg_server = secagg_server
        self._secret_seed = secret_seed
        # A typical device's largest absolute value in each tensor, in the previous round.
        self._magnitudes: Array | None = None

    def select_cohorts(
        self, checkpoint: Checkpoint, ready_devices: Sequence[str], rng: np.random.Generator
    ) -> tuple[Cohorts, ComponentState]:
        min_device_count = checkpoint.plan.job.min_devices
        devices, state = sample_devices(checkpoint, ready_devices, min_device_count, rng)
        return [shuffle_names(devices, self._secret_seed)], state

    def collect_updates(self, checkpoint: Checkpoint, cohorts: Cohorts) -> ValidatedUpdates:
        plan = checkpoint.plan
        ranges = select_ranges(plan, self._magnitudes, max(map(len, cohorts), default=1))

        def collect_inputs(
            shares_by_device: Mapping[str, EncryptedShares],
        ) -> dict[str, EncodedVector | Reason]:
            parameters = {
                name: MaskingParameters(ciphertexts=shares.ciphertexts, ranges=ranges)
                for name, shares in shares_by_device.items()
            }
            replies = self._distributor.request_updates(
                list(parameters), checkpoint.weights, checkpoint.round + 1, parameters
            )
            return {
                name: _extract_words(name, replies.get(name), checkpoint, ranges)
                for name in parameters
            }

        timeout = self._distributor.straggler_policy.compute_timeout(
            name for cohort in cohorts for name in cohort
        )
        sums = self._secagg_server.compute_sums(
            cohorts, collect_inputs, get_word_dtype(ranges), timeout
        )
        updates, magnitudes = [], []
        for cohort_sum in sums:
            total = UpdateEncoding(plan, cohort_sum.member_count, ranges).decode_sum(
                cohort_sum.words
            )
            updates.append(_create_update(total, cohort_sum.contributors, checkpoint))
            magnitudes.append(total.magnitude_sums / len(cohort_sum.contributors))
        if magnitudes:  # the median, so that no minority of malicious groups sets the ranges
            self._magnitudes = np.median(magnitudes, axis=0)
        updates.sort(key=lambda update: update.sender)
        return replace(validate_updates(updates, checkpoint), absent=self._secagg_server.absent)


class GroupedUpdateCollector(SecAggUpdateCollector):
    """Samples whole groups and sums each separately, for `protection = "grouped"`."""

    def select_cohorts(
        self, checkpoint: Checkpoint, ready_devices: Sequence[str], rng: np.random.Generator
    ) -> tuple[Cohorts, ComponentState]:
        job = checkpoint.plan.job
        groups, state = assign_groups(
            ready_devices, job.group_size, self._secret_seed, checkpoint.state
        )
        min_group_count = job.min_devices // job.group_size
        indices = sample_indices(checkpoint, np.ones(len(groups)), min_group_count, rng)
        return [groups[index] for index in indices], state


_COLLECTOR_BY_PROTECTION = {"sealed": SecAggUpdateCollector, "grouped": GroupedUpdateCollector}


def create_secagg_collector(
    distributor: ModelDistributor, secagg_server: SecAggServer, secret_seed: int
) -> UpdateCollector:
    """Return the collector for the distributor's job, which must be masked."""
    collector_class = _COLLECTOR_BY_PROTECTION[distributor.plan.job.protection]
    return collector_class(distributor, secagg_server, secret_seed)


def _extract_words(
    name: str, reply: Reply | None, checkpoint: Checkpoint, ranges: Sequence[float]
) -> EncodedVector | Reason:
    if not isinstance(reply, Update):
        return get_absence_reason(reply)
    if (reply.delta.encoding, reply.delta.size) != (
        "words",
        get_masked_size(checkpoint.plan, ranges),
    ):
        return Reason(ReasonCode.UNEXPECTED_REPLY, "expected a masked update")
    return validate_update_header(name, reply, checkpoint) or reply.delta


def _create_update(
    total: UpdateSum, contributors: frozenset[str], checkpoint: Checkpoint
) -> Update:
    return Update(
        checkpoint.round + 1,
        checkpoint.weights.digest,
        contributors,
        total.example_count,
        encode_vector(total.mean, "float32"),
    )
