from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mec_core.job.config import Job
from mec_core.reasons import ReasonCode
from mec_core.tensors.weights import Layout, TensorSpec, Weights
from mec_server.replication.checkpoint_merge import merge_checkpoints
from mec_server.replication.lineage import has_unmerged_rounds, increment_lineage
from mec_server.replication.site_screening import is_smaller_site_ahead
from mec_server.rounds.checkpoint import Checkpoint
from mec_server.rounds.report import ParticipantSummary, RoundReport, UpdateOutcome

LAYOUT = Layout((TensorSpec("w", (4,)),))
PLAN = SimpleNamespace(job=Job(name="j", rounds=10**6), data=None)


def make_checkpoint(values, round_number=0, **report_fields):
    weights = Weights(LAYOUT, np.full(4, values, np.float32))
    return Checkpoint(PLAN, weights, {}, RoundReport(round_number, weights.digest, **report_fields))


@pytest.mark.parametrize(
    ("local_round_gap", "remote_participants", "expected_mean"),
    [
        (3, ParticipantSummary(10, ("x",)), 2),  # the same device after a failover: by rounds
        (3, ParticipantSummary(10, ("y",)), 3),  # another site: by examples, although it is slower
        (3, ParticipantSummary(30, ("y",)), 4),
        (3, ParticipantSummary(10**18, ("y",)), 4),  # the example count is capped, as in a round
        (48, ParticipantSummary(10, ("y",)), 2),  # a site that is far behind has less weight
    ],
)
def test_each_side_is_weighted_by_the_training_that_the_other_lacks(
    local_round_gap, remote_participants, expected_mean
):
    crews = {"a": ParticipantSummary(10, ("x",)), "b": remote_participants}
    local = make_checkpoint(1, 7, lineage={"a": 5 + local_round_gap, "b": 5}, crews=crews)
    remote = make_checkpoint(5, 9, lineage={"a": 5, "b": 6}, crews=crews)
    merged = merge_checkpoints(local, remote)
    assert merged.weights.vector.tolist() == [expected_mean] * 4
    assert (merged.round, merged.report.lineage) == (9, {"a": 5 + local_round_gap, "b": 6})
    assert merge_checkpoints(remote, local).weights.digest == merged.weights.digest
    assert merge_checkpoints(local, merged) is merged is merge_checkpoints(merged, remote)


def make_site_pair(distance, **smaller_fields):
    """Return the checkpoints of a site of 9 devices with a step of norm 1, and of a site of 3."""
    larger = ParticipantSummary(90, tuple("abcdefgh"), 9, site_size=9, step_norm=1)
    smaller = ParticipantSummary(30, tuple("xyz"), 3, site_size=3, step_norm=1)
    crews = {"a": larger, "b": replace(smaller, **smaller_fields)}
    return (
        make_checkpoint(0, 5, lineage={"a": 5, "b": 4}, crews=crews),
        make_checkpoint(distance / 2, 5, lineage={"a": 4, "b": 5}, crews=crews),
    )


@pytest.mark.parametrize(
    ("distance", "smaller_fields", "expected_shift", "expected_code"),
    [
        (4, {}, 1, None),
        (40, {}, 2, None),
        (4, {"examples": 10**9}, 2, None),
        (100, {}, 0, ReasonCode.SITE_CHANGE_TOO_LARGE),
        (6e38, {}, 0, ReasonCode.SITE_CHANGE_TOO_LARGE),
        (100, {"sample": tuple("abc")}, 0, ReasonCode.SITE_CHANGE_TOO_LARGE),  # they moved here
        (4, {"rejection": "zero update (3)"}, 0, ReasonCode.SITE_UPDATES_REJECTED),
    ],
)
def test_a_smaller_sites_change_is_bounded_or_rejected(
    distance, smaller_fields, expected_shift, expected_code
):
    larger, smaller = make_site_pair(distance, **smaller_fields)
    merged = merge_checkpoints(larger, smaller)
    assert np.linalg.norm(merged.weights.vector) == pytest.approx(expected_shift)
    outcome = merged.report.sites["b"]
    assert (outcome.accepted, outcome.code) == (expected_code is None, expected_code)
    assert outcome.share == pytest.approx(expected_shift / distance)
    mirrored = merge_checkpoints(smaller, larger)
    assert (mirrored.weights.digest, mirrored.report.sites) == (
        merged.report.digest,
        {"b": outcome},
    )


@pytest.mark.parametrize(("round_gap", "expected_share"), [(1, 0.25), (2, 0.4), (9, 0.5)])
def test_a_slow_screened_site_gains_weight_up_to_that_of_the_larger_site(round_gap, expected_share):
    larger, smaller = make_site_pair(1, has_references=True)
    larger = larger.replace_report(lineage={"a": 4 + round_gap, "b": 4})
    assert merge_checkpoints(larger, smaller).report.sites["b"].share == expected_share


def test_a_failover_that_lost_a_device_is_not_screened():
    former, current = make_site_pair(100, sample=tuple("abcdefgh"), site_size=8)
    merged = merge_checkpoints(former, current.replace_report(round=50))
    assert not merged.report.sites
    assert np.linalg.norm(merged.weights.vector) == pytest.approx(25)
    assert not is_smaller_site_ahead(former.report, replace(current.report, round=50))


def test_a_smaller_site_cannot_replace_the_model_by_growing_it():
    larger, smaller = make_site_pair(100)
    grown_weights = Weights(Layout((TensorSpec("w", (5,)),)), np.ones(5, np.float32))
    larger = replace(larger, plan=SimpleNamespace(job=PLAN.job, data="old", id="old"))
    grown_plan = SimpleNamespace(job=PLAN.job, data="grown", id="grown")
    smaller = replace(smaller, plan=grown_plan, weights=grown_weights)
    assert merge_checkpoints(smaller, larger).weights is larger.weights
    assert merge_checkpoints(larger, smaller).weights is larger.weights


def test_the_earlier_of_two_initialisations_wins():
    earlier = make_checkpoint(1, opened=10)
    later = make_checkpoint(2, 50, opened=11, lineage={"b": 9})
    assert merge_checkpoints(earlier, later) is merge_checkpoints(later, earlier) is earlier


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 2)), max_size=30))
def test_servers_converge_after_any_sequence_of_rounds_and_merges(server_pairs):
    heads, rng = [make_checkpoint(0)] * 3, np.random.default_rng(0)
    for index, other_index in server_pairs:
        head = heads[index]
        if index == other_index:  # a local round
            device = f"d{rng.integers(2)}"
            verdicts = {device: UpdateOutcome(True, examples=int(rng.integers(1, 99)))}
            trained = make_checkpoint(rng.normal(size=4), head.round + 1, verdicts=verdicts)
            trained = increment_lineage(trained, head.report, str(index))
            crews = dict(trained.report.crews)
            site_fields = {"site_size": int(rng.integers(5)), "step_norm": rng.lognormal(-1, 2)}
            crews[str(index)] = replace(crews[str(index)], **site_fields)
            heads[index] = trained.replace_report(crews=crews)
        else:
            heads[index] = merge_checkpoints(head, heads[other_index])
    for _ in range(4):  # simultaneously, so that the servers merge in different orders
        heads = [
            merge_checkpoints(merge_checkpoints(heads[index], heads[index - 1]), heads[index - 2])
            for index in range(3)
        ]
    assert len({(head.round, head.weights.digest) for head in heads}) == 1
    assert not any(
        has_unmerged_rounds(remote.report, local.report) for remote in heads for local in heads
    )
