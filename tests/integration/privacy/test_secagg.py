"""Jobs under secure aggregation: correct results, with no individual update revealed."""

import json
from dataclasses import replace

import numpy as np
import pytest
from support.datasets import make_blobs
from support.recording_fleet import (
    RecordingFleet,
    make_job,
    make_outer_loop,
    make_train_request,
    run_to_completion,
)
from support.testbed import run_command

from edge_agent.policy import OwnerPolicy
from mec_core.data.schema import DataSummary
from mec_core.errors import MecflError
from mec_core.messages import (
    EvaluationReply,
    QueryResponse,
    Refusal,
    TrainRequest,
    Update,
)
from mec_core.privacy.fixed_point import (
    UpdateEncoding,
)
from mec_core.privacy.secagg.messages import (
    RevealedShares,
    UnmaskRequest,
)
from mec_core.reasons import Reason, ReasonCode
from mec_core.tensors.compression import encode_vector
from mec_core.wire.codec import encode_reply
from mec_server.jobs.loop_factory import create_outer_loop
from mec_server.privacy.guarantees import describe_guarantees
from mec_server.rounds.fleet import QuorumNotReachedError


def test_sealed_job_matches_a_plain_job():
    shards = [make_blobs(n, row_count=100 + 40 * n) for n in range(4)]
    keys = {"defence": "none", "compression": "float32"}
    plain, sealed = (
        make_outer_loop(RecordingFleet(shards), protection=p, **keys) for p in ("tls", "sealed")
    )
    plain_report, sealed_report = run_to_completion(plain)[-1], run_to_completion(sealed)[-1]
    assert np.allclose(plain.checkpoint.weights.vector, sealed.checkpoint.weights.vector, atol=1e-5)
    assert sealed_report.meta == pytest.approx(plain_report.meta, abs=1e-4)
    assert sealed_report.personal == pytest.approx(plain_report.personal, abs=1e-4)
    assert sum(v.examples for v in sealed_report.verdicts.values()) == sum(
        v.examples for v in plain_report.verdicts.values()
    )


def test_16_bit_words_halve_the_bytes_and_keep_the_model():
    # The last device has one class, so its updates become much smaller than the others'.
    shards = [make_blobs(n, row_count=60 * 3**n) for n in range(4)]
    shards[-1] = shards[-1][np.flatnonzero(shards[-1].y == shards[-1].y[0])]
    weights, sizes = [], []
    for keys in {"compression": "float32"}, {}:
        fleet = RecordingFleet(shards)
        loop = make_outer_loop(fleet, protection="sealed", model="mlp:200", rounds=8, **keys)
        run_to_completion(loop)
        weights.append(loop.checkpoint.weights.vector)
        sizes.append(fleet.get_replies(Update)[-1].delta.data.nbytes)
    assert sizes[1] <= sizes[0] / 2 + 2
    assert np.linalg.norm(weights[1] - weights[0]) < 0.01 * np.linalg.norm(weights[0])


@pytest.mark.parametrize("protection", ["sealed", "grouped"])
def test_received_bytes_contain_no_individual_update(protection):
    fleet, true_updates = RecordingFleet([make_blobs(n, row_count=150 + n) for n in range(9)]), []
    fleet.transform_updates = lambda updates: true_updates.extend(updates) or updates
    loop = make_outer_loop(fleet, protection=protection, model="mlp:200", evaluate_every=1)
    run_to_completion(loop)
    received = b"".join(frame for *_, reply in fleet.exchanges for frame in encode_reply(1, reply))
    assert len(true_updates) == len(fleet.get_replies(Update)) == 27
    requests = [request for _, request, reply in fleet.exchanges if isinstance(reply, Update)]
    for update, sent_update, request in zip(
        true_updates, fleet.get_replies(Update), requests, strict=True
    ):
        delta = update.delta.decode()
        member_count = 9 if protection == "sealed" else 3
        ranges = request.encrypted_shares.ranges
        assert bool(ranges) == (request.round_number > 1)
        encoding = UpdateEncoding(loop.checkpoint.plan, member_count, ranges)
        words = encoding.encode_update(delta, update.example_count, 0)[: len(delta)]
        for plain in (delta, words, encode_vector(delta, "int8").data):
            assert plain[-36:-4].tobytes() not in received or not plain[-36:-4].any()
        masked = sent_update.delta.data.view("<i2" if ranges else "<i4")[: len(delta)]
        assert abs(np.corrcoef(masked, delta)[0, 1]) < 6 / len(delta) ** 0.5
        assert np.unpackbits(sent_update.delta.data).mean() == pytest.approx(0.5, abs=0.01)
        assert sent_update.example_count == 1
    for summary in fleet.get_replies(DataSummary):
        assert (summary.examples, summary.labels, set(summary.mean)) == (1, ("",), {0})
    assert {reply.meta.examples for reply in fleet.get_replies(EvaluationReply)} == {0}
    assert all(
        response.words.data.view("<u8").all() for response in fleet.get_replies(QueryResponse)
    )


def test_failed_masked_round_is_aborted_and_can_be_retried():
    loop = make_outer_loop(fleet := RecordingFleet(5), protection="sealed", quorum=0.1)
    fleet.exchanges.clear()
    fleet.should_drop = lambda name, request: isinstance(request, TrainRequest) and name > "d1"
    with pytest.raises(QuorumNotReachedError, match="aborted: 2 devices remained, of 3 required"):
        loop.run_round()
    assert {update.delta.encoding for update in fleet.get_replies(Update)} == {"words"}
    assert not fleet.get_replies(RevealedShares)
    fleet.should_drop = lambda name, request: isinstance(request, TrainRequest) and name == "d4"
    assert list(loop.run_round().report.absent) == ["d4"]


def test_masked_job_refuses_an_unmasked_request():
    first = make_outer_loop(fleet := RecordingFleet(3), protection="sealed").checkpoint
    reply = fleet.participants["d0"].handle_request(make_train_request(first.plan, first.weights))
    assert reply.reason.code is ReasonCode.SECAGG_REQUEST_INVALID
    assert "the request is not masked" in reply.reason.detail


def test_round_unmasked_by_another_server_is_skipped():
    loop = make_outer_loop(fleet := RecordingFleet(4), protection="sealed")
    first = loop.checkpoint
    loop.run_round()
    fleet.exchanges.clear()
    # The difference of the two sums would be the update of d3.
    fleet.should_drop = lambda name, request: name == "d3"
    second_loop = create_outer_loop(first, fleet, secret_seed=2)
    assert second_loop.run_round().weights.digest == first.weights.digest
    assert fleet.get_replies(Refusal) == [Refusal(Reason(ReasonCode.ROUND_ALREADY_UNMASKED))] * 3
    assert not fleet.get_replies(Update)
    assert len(second_loop.run_round().report.verdicts) == 3


def test_worker_restart_does_not_fail_a_round():
    loop = make_outer_loop(fleet := RecordingFleet(3), protection="sealed")
    loop.run_round(), loop.run_round()
    fleet.participants["d1"] = RecordingFleet(3).participants["d1"]
    assert len(loop.run_round().report.verdicts) == 3


def test_stable_cohort_needs_two_requests_per_round_with_new_keys():
    loop = make_outer_loop(fleet := RecordingFleet(3), protection="sealed", rounds=9)
    loop.run_round(), loop.run_round()
    fleet.exchanges.clear()
    loop.run_round(), loop.run_round()
    requests = [r for name, r, _ in fleet.exchanges if name == "d0"]
    assert list(map(type, requests)) == [TrainRequest, UnmaskRequest] * 2
    assert len({key for r in requests[1::2] for key in r.next_share_request.mask_keys}) == 6
    assert not any(r.next_share_request.encryption_keys for r in requests[1::2])


def test_interleaved_jobs_on_one_fleet_complete_every_round():
    fleet = RecordingFleet(4)
    loops = [make_outer_loop(fleet, protection="sealed", rounds=9, seed=seed) for seed in (0, 1)]
    reports = [loop.run_round().report for loop in loops * 2 for _ in range(3)]
    assert {(len(report.verdicts), len(report.absent)) for report in reports} == {(4, 0)}


def test_owner_can_require_a_larger_sum():
    loop = make_outer_loop(
        fleet := RecordingFleet(5, OwnerPolicy(min_devices_in_sum=5)), protection="sealed"
    )
    fleet.should_drop = lambda name, request: isinstance(request, TrainRequest) and name == "d4"
    with pytest.raises(QuorumNotReachedError, match="4 survivors are too few"):
        loop.run_round()


def test_defence_rejects_the_group_that_contains_an_attacker():
    def flip_and_scale(update):
        return replace(update, delta=encode_vector(-100 * update.delta.decode(), "float32"))

    fleet = RecordingFleet(15)
    fleet.transform_updates = lambda updates: [
        flip_and_scale(u) if u.sender == "d7" else u for u in updates
    ]
    reports = run_to_completion(make_outer_loop(fleet, protection="grouped"))
    (rejected,) = {frozenset(n for n, v in r.verdicts.items() if not v.accepted) for r in reports}
    assert "d7" in rejected
    assert len(rejected) == 3
    assert reports[-1].meta["accuracy"] > 0.9


def test_guarantees_state_the_attacker_tolerance():
    assert "at most 16 attackers" in describe_guarantees(make_job(protection="grouped"), 100)
    assert "no attacker" in describe_guarantees(make_job(protection="sealed"), 3)
    assert "protects each record, at ε = 8 and δ = 1e-05" in describe_guarantees(
        make_job(epsilon=8), 1
    )
    with pytest.raises(MecflError, match=r"requires 3 devices, .* has 2"):
        describe_guarantees(make_job(protection="sealed"), 2)


def test_sealed_job_over_grpc_matches_the_simulation(testbed, server):
    testbed.start_devices(server, 4)
    reports = server.run_job("job", protection="sealed", adapt_to_speed=False)
    simulated = run_to_completion(make_outer_loop(RecordingFleet(4), protection="sealed"))
    assert reports[-1]["digest"] == simulated[-1].digest
    assert reports[-1]["meta"] == simulated[-1].meta
    assert "800 examples on 4 devices" in server.run_mecfl("stats", "job").stdout
    with pytest.raises(MecflError, match="requires 9 devices"):
        server.client.submit({"name": "few", "protection": "grouped"})


@pytest.mark.system
@pytest.mark.parametrize(("protection", "device_count"), [("sealed", 4), ("grouped", 9)])
def test_demo_and_simulate_give_the_same_digest(protection, device_count):
    options = (
        "--protection",
        protection,
        "--devices",
        device_count,
        "--attackers",
        0.15,
        "--rounds",
        6,
    )
    demo, simulated = (
        json.loads(run_command("mecfl", command, *options, "--json").stdout)
        for command in ("demo", "simulate")
    )
    assert demo["model_digest"] == simulated["model_digest"]
