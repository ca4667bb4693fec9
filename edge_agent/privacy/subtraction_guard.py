"""Prevents a server from isolating a device by subtracting two masked sums of the same input.

A device's response to a query, and its update from a given model, are deterministic. If two sums of
them differ by one device, their difference is that device's input. Every other member of both sums
can detect this, so each device records the members of its unmasked sums in the ledger:

- A statistic cannot be altered, so the device refuses it.
- An update gets random noise, so the job continues, from a model that the earlier job never had.
"""

import hmac
import secrets
from collections.abc import Collection

import numpy as np
import xxhash

from edge_agent.errors import PolicyRefusalError
from edge_agent.privacy.ledger import CohortRecord, LedgerState
from mec_core.job.privacy_rules import MIN_MEMBER_COUNT
from mec_core.privacy.queries import (
    ExampleCountQuery,
    MetricsQuery,
    MinMaxQuery,
    PrefixCountQuery,
    SumQuery,
)
from mec_core.reasons import ReasonCode
from mec_core.tensors.weights import Floats

NOISE_TO_UPDATE_NORM_RATIO = 2
MAX_COHORT_RECORDS = 32
MAX_MODEL_IDS = 256  # per cohort for metrics, and in all for first rounds
_HASH_LENGTH = 8  # hexadecimal digits
_MODEL_PREFIX = "model:"


def get_statistic_id(query: SumQuery, model_digest: str) -> str:
    """Return an ID shared by all queries whose sums could be subtracted, or "" if exempt.

    It ignores the job and the columns, since a response to other keys has mostly equal elements.
    """
    question, job = query.question, query.job
    if job.privacy_unit:  # each response has independent noise
        return ""
    match question:
        case ExampleCountQuery() if job.declared or job.start_from:
            return ""  # every sum of updates includes this count, so a refusal would hide nothing
        case PrefixCountQuery():
            return f"{question.kind}:{question.prefix_length}"
        case MinMaxQuery():
            return f"{question.kind}:{question.digit_count}"
        case MetricsQuery(whole=False):
            return _MODEL_PREFIX + _hash_text(model_digest)
    return question.kind


def check_statistic(state: LedgerState, statistic_id: str, members: Collection[str]) -> None:
    """Raise `PolicyRefusalError` if an earlier sum differs from `members` by one or two devices."""
    member_hashes = set(map(_hash_text, members))
    for record in state.cohorts:
        if statistic_id in record.statistic_ids:
            earlier_hashes = set(record.member_hashes.split())
            if 0 < len(member_hashes ^ earlier_hashes) < MIN_MEMBER_COUNT:
                raise PolicyRefusalError(
                    ReasonCode.SUM_SUBTRACTABLE,
                    f"it has {len(member_hashes)} devices, and the other had {len(earlier_hashes)}",
                )


def record_statistic(statistic_id: str, state: LedgerState, survivors: Collection[str]) -> None:
    """Apply `check_statistic` to a sum that is about to be unmasked, and record it."""
    check_statistic(state, statistic_id, survivors)
    member_hashes = _join_hashes(survivors)
    others = [record for record in state.cohorts if record.member_hashes != member_hashes]
    ids = [i for r in state.cohorts if r.member_hashes == member_hashes for i in r.statistic_ids]
    if statistic_id in ids:
        return
    ids.append(statistic_id)
    model_ids = [item for item in ids if item.startswith(_MODEL_PREFIX)]
    data_ids = [item for item in ids if not item.startswith(_MODEL_PREFIX)]
    record = CohortRecord(
        member_hashes=member_hashes, statistic_ids=(*data_ids, *model_ids[-MAX_MODEL_IDS:])
    )
    records = [*others, record]
    if len(records) > MAX_COHORT_RECORDS:
        # Evaluations with dropouts create many records, which must not evict those of the data.
        records.remove(min(others, key=_has_data_statistics))
    state.cohorts = records


def has_other_cohort(state: LedgerState, base_digest: str, members: Collection[str]) -> bool:
    """Return whether the exact update from this model was summed with other devices before."""
    sum_id = _get_update_sum_id(base_digest, members)
    model_hash = sum_id[:_HASH_LENGTH]
    earlier_ids = *state.first_round_sum_ids, *state.find_slots(model_hash)
    return any(item.startswith(model_hash) and item != sum_id for item in earlier_ids)


def record_update(
    state: LedgerState, base_digest: str, survivors: Collection[str], round_number: int
) -> None:
    """Record that the exact update from `base_digest` is unmasked in a sum of `survivors`."""
    sum_id = _get_update_sum_id(base_digest, survivors)
    if round_number > 1:
        state.append_slot(sum_id)
    elif sum_id not in state.first_round_sum_ids:  # kept apart, so that no long job evicts it
        state.first_round_sum_ids = [*state.first_round_sum_ids, sum_id][-MAX_MODEL_IDS:]


def get_noise_seed(state: LedgerState, base_digest: str, members: Collection[str]) -> int:
    """Return a secret seed that is the same for each repeat, so that averaging gains nothing."""
    state.noise_secret = state.noise_secret or secrets.token_hex(32)
    message = f"{base_digest} {_join_hashes(members)}".encode()
    return int.from_bytes(hmac.digest(state.noise_secret.encode(), message, "sha256"), "little")


def add_update_noise(delta: Floats, seed: int) -> None:
    """Add noise in place, with about `NOISE_TO_UPDATE_NORM_RATIO` times the norm of `delta`.

    Half of the variance is spread evenly. The rest follows `delta`, to cover its large values.
    """
    with np.errstate(over="ignore", invalid="ignore"):  # the caller refuses a non-finite update
        squares = np.square(delta)
        deviations = NOISE_TO_UPDATE_NORM_RATIO * np.sqrt((squares + squares.mean()) / 2)
        delta += deviations * np.random.default_rng(seed).standard_normal(len(delta), np.float32)


def _has_data_statistics(record: CohortRecord) -> bool:
    return not all(item.startswith(_MODEL_PREFIX) for item in record.statistic_ids)


def _get_update_sum_id(base_digest: str, members: Collection[str]) -> str:
    return _hash_text(base_digest) + _hash_text(" ".join(sorted(members)))


def _join_hashes(names: Collection[str]) -> str:
    return " ".join(sorted(map(_hash_text, names)))


def _hash_text(text: str) -> str:
    return xxhash.xxh32_hexdigest(text.encode())
