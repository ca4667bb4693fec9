"""Repeating a masked job or its statistics with one device more or fewer isolates no device."""

from collections import Counter

import numpy as np
import pytest
from support.datasets import make_blobs
from support.recording_fleet import (
    DECLARED_SCHEMA,
    RecordingFleet,
    make_outer_loop,
    run_to_completion,
)

from mec_core.errors import MecflError
from mec_core.messages import TrainRequest
from mec_core.privacy.queries import SumQuery
from mec_core.privacy.secagg.messages import RevealedShares
from mec_core.reasons import ReasonCode
from mec_server.privacy.dataset_statistics import DatasetStatistics
from mec_server.rounds.fleet import QuorumNotReachedError, TooFewDevicesError

SEALED_KEYS = {
    "protection": "sealed",
    "declared": DECLARED_SCHEMA,
    "compression": "float32",
    "model": "mlp:50",
}


def sum_next_updates(loop):
    """Run a round, and return the sum of the updates weighted by their example counts."""
    previous_vector = loop.checkpoint.weights.vector
    checkpoint = loop.run_round()
    example_count = sum(outcome.examples for outcome in checkpoint.report.verdicts.values())
    return (checkpoint.weights.vector - previous_vector) * example_count


def compute_cosine(first, second):
    return first @ second / np.linalg.norm(first) / np.linalg.norm(second)


def record_updates_of(fleet, name):
    deltas = []

    def record_updates(updates):
        deltas.extend(update.delta.decode() for update in updates if update.sender == name)
        return updates

    fleet.transform_updates = record_updates
    return deltas


@pytest.mark.parametrize("round_number", [1, 3])
@pytest.mark.parametrize("is_offline", [True, False])
def test_repeated_job_without_one_device_does_not_reveal_its_update(round_number, is_offline):
    true_updates = record_updates_of(fleet := RecordingFleet(4), "d3")
    first_loop = make_outer_loop(fleet, **SEALED_KEYS, name="first")
    first_sums = [sum_next_updates(first_loop) for _ in range(round_number)]
    second_loop = make_outer_loop(fleet, **SEALED_KEYS, name="second")
    for first_sum in first_sums[:-1]:
        assert np.array_equal(sum_next_updates(second_loop), first_sum)

    if is_offline:
        del fleet.participants["d3"]
    else:  # it drops out after the key exchange, when the others have masked exact updates
        fleet.should_drop = lambda name, request: name == "d3" and isinstance(request, TrainRequest)
        fleet.exchanges.clear()
        with pytest.raises(QuorumNotReachedError, match="could be subtracted"):
            second_loop.run_round()
        assert not fleet.get_replies(RevealedShares)
    difference = first_sums[-1] - sum_next_updates(second_loop)
    assert compute_cosine(difference, true_updates[round_number - 1]) < 0.5


def test_further_repeats_have_the_same_noise_so_it_cannot_be_averaged_out():
    exact_sum = sum_next_updates(make_outer_loop(fleet := RecordingFleet(4), **SEALED_KEYS))
    del fleet.participants["d3"]
    first, second = (sum_next_updates(make_outer_loop(fleet, **SEALED_KEYS, name=n)) for n in "ab")
    assert compute_cosine(exact_sum, first) < 0.9
    assert np.array_equal(first, second)


def test_repeated_job_with_one_more_device_trains_on_it():
    new_device = (fleet := RecordingFleet(4)).participants.pop("d3")
    run_to_completion(make_outer_loop(fleet, protection="sealed", name="first"))
    fleet.participants["d3"] = new_device
    loop = make_outer_loop(fleet, protection="sealed", name="second", rounds=6)
    statistics = DatasetStatistics.from_state(loop.checkpoint.state)
    assert statistics.classes == Counter(str(y) for n in range(3) for y in make_blobs(n).y)
    assert "the statistics omit d3" in loop.checkpoint.report.note
    reports = run_to_completion(loop)
    assert {len(report.verdicts) for report in reports} == {4}
    assert reports[-1].meta["accuracy"] > 0.9
    assert "f1" not in reports[-1].meta  # the per-class counts would reveal those of d3


@pytest.mark.parametrize("keys", [{}, {"seed": 1, "holdout": 0.3}, {"task": "regression"}])
def test_statistics_without_one_device_are_refused(keys):
    make_outer_loop(fleet := RecordingFleet(4), protection="sealed", rounds=0)
    absent_device = fleet.participants.pop("d3")
    fleet.exchanges.clear()
    with pytest.raises(MecflError, match="almost the same devices") as error:
        make_outer_loop(fleet, protection="sealed", rounds=0, name="other", **keys)
    assert not isinstance(error.value, TooFewDevicesError)
    replies = [reply for _, request, reply in fleet.exchanges if isinstance(request, SumQuery)]
    assert {reply.reason.code for reply in replies} == {ReasonCode.SUM_SUBTRACTABLE}

    with pytest.raises(TooFewDevicesError):  # a job that trains waits for the device instead
        make_outer_loop(fleet, protection="sealed")
    fleet.participants["d3"] = absent_device
    make_outer_loop(fleet, protection="sealed", rounds=0, name="other", **keys)


def test_dropout_from_repeated_statistics_reveals_no_share():
    make_outer_loop(fleet := RecordingFleet(4), protection="sealed", rounds=0)
    fleet.exchanges.clear()
    fleet.should_drop = lambda name, request: name == "d3" and isinstance(request, SumQuery)
    with pytest.raises(MecflError):
        make_outer_loop(fleet, protection="sealed", rounds=0)
    assert not fleet.get_replies(RevealedShares)


def test_statistics_that_differ_by_three_devices_are_allowed():
    make_outer_loop(fleet := RecordingFleet(6), protection="sealed", rounds=0)
    for name in ("d3", "d4", "d5"):
        del fleet.participants[name]
    checkpoint = make_outer_loop(fleet, protection="sealed", rounds=0).checkpoint
    assert DatasetStatistics.from_state(checkpoint.state).devices == 3
