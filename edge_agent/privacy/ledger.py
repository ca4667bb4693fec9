"""The device's record of its noisy releases and of its unmasked updates.

The ledger is independent of any server, so its limits apply to all servers together. Each entry is
written before the release that it describes.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Annotated, Literal, TypeAlias

import xxhash
from pydantic import ConfigDict, Field

from edge_agent.errors import PolicyRefusalError
from edge_agent.policy import OwnerPolicy
from mec_core.base_model import FrozenModel
from mec_core.job.config import Job
from mec_core.privacy.accounting import Charge, compute_epsilon
from mec_core.reasons import ReasonCode

UNMASKED_HISTORY_LENGTH = 2048  # slots; a masked round takes up to two
EMPTY_SLOT = b"-" * 16 + b"\n"  # has the length of a slot that holds an update ID


class LedgerEntry(FrozenModel):
    """`count` releases with equal parameters."""

    job: str  # the result of `get_account_id`
    unit: Literal["record", "device"]
    noise_multiplier: Annotated[float, Field(alias="noise", gt=0)]
    sample_rate: Annotated[float, Field(alias="rate", gt=0, le=1)]
    # The fraction of the noise's standard deviation that this device added itself.
    local_noise_fraction: Annotated[float, Field(alias="own", ge=0, le=1)]
    count: int = Field(ge=0)


class CohortRecord(FrozenModel):
    """The statistics without noise that were unmasked in sums over one set of devices."""

    member_hashes: str  # sorted, and separated by spaces
    statistic_ids: tuple[str, ...]


class LedgerState(FrozenModel):
    """The mutable contents of a ledger."""

    model_config = ConfigDict(frozen=False)

    entries: list[LedgerEntry] = Field(default_factory=list)
    cohorts: list[CohortRecord] = Field(default_factory=list)
    first_round_sum_ids: list[str] = Field(default_factory=list)
    noise_secret: str = ""  # seeds the noise in a repeated update
    # A circular buffer of the IDs of unmasked updates and sums. Its first empty slot is next.
    unmasked: bytes = Field(default=EMPTY_SLOT * (UNMASKED_HISTORY_LENGTH + 1), exclude=True)

    def find_slots(self, prefix: str) -> list[str]:
        """Return the IDs in `unmasked` that start with the hexadecimal digits `prefix`."""
        return re.findall(f"\n({prefix}.*)", "\n" + self.unmasked.decode(errors="replace"))

    def append_slot(self, identifier: str) -> None:
        """Fill the empty slot and clear the next. No slot moves, so a torn write loses none."""
        slot, buffer = f"{identifier}\n".encode(), bytearray(self.unmasked)
        start = max(0, buffer.find(EMPTY_SLOT))
        next_start = (start + len(slot)) % len(buffer)
        buffer[start : start + len(slot)] = slot
        buffer[next_start : next_start + len(slot)] = EMPTY_SLOT
        self.unmasked = bytes(buffer)


LedgerStore: TypeAlias = Callable[[], AbstractContextManager[LedgerState]]
"""Begins a transaction. Changes to the state are durable when the context exits."""


def create_memory_ledger_store() -> LedgerStore:
    """Return a store that is not persisted, for simulated devices."""
    state = LedgerState()
    return lambda: nullcontext(state)


def charge_release(
    state: LedgerState,
    job: Job,
    charge: Charge,
    local_noise_fraction: float,
    policy: OwnerPolicy,
    prior_charges: Sequence[Charge] = (),
) -> float:
    """Record a release, and return the ε of `job` including it and its `prior_charges`.

    Raises `PolicyRefusalError` if the release would exceed the job's or the owner's budget.
    """
    assert job.privacy_unit and job.epsilon
    entry = LedgerEntry(
        job=get_account_id(job),
        unit=job.privacy_unit,
        noise_multiplier=charge.noise,
        sample_rate=charge.rate,
        local_noise_fraction=local_noise_fraction,
        count=charge.count,
    )
    entries = _merge_entry(state.entries, entry)
    job_epsilon = compute_account_epsilon(entry.job, entries, job.delta, prior_charges)
    if job_epsilon > job.epsilon or (
        policy.has_budget and compute_total_epsilon(entries, policy) > policy.epsilon
    ):
        raise PolicyRefusalError(ReasonCode.PRIVACY_BUDGET_EXHAUSTED)
    state.entries = entries
    return job_epsilon


def require_not_unmasked(state: LedgerState, update_id: str) -> None:
    """Raise `PolicyRefusalError` if the update was already part of an unmasked sum.

    Two sums of the same round that differ by one device would reveal that device's update.
    """
    if state.find_slots(update_id):
        raise PolicyRefusalError(ReasonCode.ROUND_ALREADY_UNMASKED)


def get_account_id(job: Job) -> str:
    """Return the key under which the releases of `job` are summed."""
    if job.study:  # all trials of a study share one budget
        return f"{job.study}/{job.privacy}/{job.epsilon}/{job.delta}"
    return f"{job.name}/{xxhash.xxh3_64_hexdigest(job.to_json())}"


def compute_account_epsilon(
    account_id: str,
    entries: Iterable[LedgerEntry],
    delta: float,
    prior_charges: Sequence[Charge] = (),
) -> float:
    """Return the ε of one account, counting the noise that other devices or the server add."""
    charges = [
        Charge(entry.noise_multiplier, entry.sample_rate, entry.count)
        for entry in entries
        if entry.job == account_id
    ]
    return compute_epsilon([*prior_charges, *charges], delta)


def compute_total_epsilon(entries: Iterable[LedgerEntry], policy: OwnerPolicy) -> float:
    """Return the ε of all accounts for `policy.unit`, counting only this device's own noise.

    A device-level guarantee implies the same record-level guarantee.
    """
    charges = [
        Charge(entry.noise_multiplier * entry.local_noise_fraction, entry.sample_rate, entry.count)
        for entry in entries
        if entry.local_noise_fraction and entry.unit in ("device", policy.unit)
    ]
    return compute_epsilon(charges, policy.delta)


def _merge_entry(entries: list[LedgerEntry], new_entry: LedgerEntry) -> list[LedgerEntry]:
    """Combine releases with equal parameters, so that the ledger does not grow with each round."""
    matching = [e for e in entries if e.model_copy(update={"count": new_entry.count}) == new_entry]
    count = new_entry.count + sum(entry.count for entry in matching)
    others = [entry for entry in entries if entry not in matching]
    return [*others, new_entry.model_copy(update={"count": count})]
