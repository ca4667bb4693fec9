"""Checks that every update passes before the defence receives it."""

import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from mec_core.job.plan import Plan
from mec_core.messages import INITIAL_WEIGHTS_ROUND, MalformedReply, Refusal, Reply, Update
from mec_core.reasons import Reason, ReasonCode
from mec_server.rounds.checkpoint import Checkpoint

# Example counts are self-reported, so each is capped at this multiple of the median count.
EXAMPLE_COUNT_CAP_FACTOR = 3


@dataclass(frozen=True)
class ValidatedUpdates:
    """The valid updates of a round, and the reasons why the other devices have none."""

    updates: Sequence[Update]  # with capped example counts
    rejected: Mapping[str, Reason]  # by device name
    capped: Mapping[str, str]  # by sender: a note that gives the reported count and the cap
    absent: Mapping[str, Reason]  # by device name
    # By sender: the result of `Defence.prepare`, if it ran when the update arrived.
    prepared: Mapping[str, object] = field(default_factory=dict)


def compute_example_count_cap(example_counts: Iterable[int]) -> int:
    """Return the largest example count with which one device is credited."""
    nonzero_counts = [count for count in example_counts if count]
    return EXAMPLE_COUNT_CAP_FACTOR * statistics.median_low(nonzero_counts or [1])


def get_absence_reason(reply: Reply | None) -> Reason:
    """Return the reason for a `reply` that is missing or is not of the requested type."""
    if isinstance(reply, Refusal | MalformedReply):
        return reply.reason
    return Reason(ReasonCode.NO_REPLY if reply is None else ReasonCode.UNEXPECTED_REPLY)


def validate_update_header(device: str, update: Update, checkpoint: Checkpoint) -> Reason | None:
    """Return the reason to reject `update`, unless `device` alone trained it from `checkpoint`."""
    if update.contributors != {device}:
        return Reason(ReasonCode.WRONG_SENDER)
    if update.round_number != (expected_round := checkpoint.round + 1):
        detail = f"round {update.round_number}, expected {expected_round}"
        return Reason(ReasonCode.STALE_UPDATE, detail)
    if update.base_digest != checkpoint.weights.digest:
        return Reason(ReasonCode.STALE_UPDATE, "trained from a different meta-model")
    return None


def validate_updates(updates: Sequence[Update], checkpoint: Checkpoint) -> ValidatedUpdates:
    """Check the contents of `updates`, each of which may be the mean of a masked sum."""
    valid_updates, rejected = [], dict[str, Reason]()
    for update in updates:
        if reason := _validate_contents(update, checkpoint.plan):
            rejected |= dict.fromkeys(update.contributors, reason)
        else:
            valid_updates.append(update)
    return _clamp_example_counts(valid_updates, rejected, absent={})


def validate_replies(
    devices: Sequence[str], replies: Mapping[str, Reply], checkpoint: Checkpoint
) -> ValidatedUpdates:
    """Check the `replies` of `devices` to a request to train from `checkpoint`."""
    return validate_reply_stream(devices, replies.items(), checkpoint)


def validate_reply_stream(
    devices: Sequence[str],
    replies: Iterable[tuple[str, Reply]],
    checkpoint: Checkpoint,
    prepare_update: Callable[[Update], object] | None = None,
) -> ValidatedUpdates:
    """Check each reply on arrival, and pass a valid update to `prepare_update`.

    The result has the order of `devices`, so it is reproducible.
    """
    results, prepared = dict[str, tuple[Reply, Reason | None]](), {}
    for device, arrived in replies:
        error = _validate_reply(device, arrived, checkpoint)
        results[device] = arrived, error
        if prepare_update and isinstance(arrived, Update) and not error:
            prepared[device] = prepare_update(arrived)
    valid_updates, rejected, absent = [], {}, {}
    for device in devices:
        reply, rejection = results.get(device, (None, None))
        if rejection:
            rejected[device] = rejection
        elif isinstance(reply, Update):
            valid_updates.append(reply)
        else:
            absent[device] = get_absence_reason(reply)
    return replace(_clamp_example_counts(valid_updates, rejected, absent), prepared=prepared)


def _validate_reply(device: str, reply: Reply, checkpoint: Checkpoint) -> Reason | None:
    if isinstance(reply, MalformedReply):
        return reply.reason
    if not isinstance(reply, Update):
        return None  # an absence, not a rejection
    header_error = validate_update_header(device, reply, checkpoint)
    return header_error or _validate_contents(reply, checkpoint.plan)


def _validate_contents(update: Update, plan: Plan) -> Reason | None:
    is_initial = update.round_number == INITIAL_WEIGHTS_ROUND  # it includes the frozen tensors
    if update.delta.size != (expected_size := plan.layout.size if is_initial else plan.update_size):
        detail = f"{update.delta.size:,} values for a model of {expected_size:,}"
        return Reason(ReasonCode.WRONG_SHAPE, detail)
    if update.example_count < 1:
        return Reason(ReasonCode.NO_EXAMPLES)
    if not update.delta.is_valid():
        return Reason(ReasonCode.INVALID_VALUES)
    return plan.family.find_update_error(plan, update.delta)


def _clamp_example_counts(
    updates: Sequence[Update], rejected: Mapping[str, Reason], absent: Mapping[str, Reason]
) -> ValidatedUpdates:
    cap = compute_example_count_cap(update.example_count for update in updates)
    notes = {
        update.sender: f"reported {update.example_count:,} examples, capped at {cap:,}"
        for update in updates
        if update.example_count > cap
    }
    capped_updates = [
        replace(update, example_count=cap) if update.example_count > cap else update
        for update in updates
    ]
    return ValidatedUpdates(capped_updates, rejected, notes, absent)
