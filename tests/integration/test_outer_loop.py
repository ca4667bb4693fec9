"""The outer loop on simulated devices."""

import numpy as np
import pytest
from support.datasets import make_blobs
from support.factories import make_job
from support.tampering import (
    TamperedRequestHandler,
    forward_reply,
    make_tampered_fleet,
    replace_updates_with_refusal,
)

from edge_agent.worker import model_cache
from mec_core.messages import Refusal, TrainRequest
from mec_core.tensors.weights import create_random_weights
from mec_server.initialisation.initial_checkpoint import create_initial_checkpoint
from mec_server.jobs.loop_factory import create_outer_loop
from mec_server.rounds.callbacks import RoundCallback
from mec_server.rounds.fleet import QuorumNotReachedError

JOB_KEYS = {"model": "mlp:8", "rounds": 4, "defence": "none", "adapt_to_speed": False}


def make_loop(tampers, callbacks=(), **job_keys):
    fleet = make_tampered_fleet(tampers)
    checkpoint = create_initial_checkpoint(make_job(**JOB_KEYS | job_keys), fleet)
    return create_outer_loop(checkpoint, fleet, secret_seed=1, callbacks=callbacks), fleet


@pytest.mark.parametrize("compression", ["int4", "int8", "sparse", "float32"])
def test_each_devices_copy_of_the_meta_model_stays_equal_to_the_servers(compression):
    full_model_requests = []

    def record_full_models(request, reply):
        if isinstance(request, TrainRequest) and request.model.plan is not None:
            full_model_requests.append(request)
        assert not isinstance(reply, Refusal)  # a device refuses if its copy has another digest
        return reply

    loop, _ = make_loop([record_full_models] * 3, compression=compression, rounds=30)
    reports = [checkpoint.report for checkpoint in loop.iter_rounds()]
    assert [len(report.verdicts) for report in reports] == [3] * 30
    assert len(full_model_requests) == 3  # one for each device
    assert [report.parent for report in reports[1:]] == [report.digest for report in reports[:-1]]


def test_a_device_that_lost_its_copy_gets_the_full_model_in_the_same_round():
    loop, fleet = make_loop([forward_reply] * 3)
    loop.run_round()
    fleet.participants["d1"] = TamperedRequestHandler("d1", make_blobs(1), forward_reply)
    assert loop.run_round().report.verdicts["d1"].accepted


def record_transfers(transfers):
    def append_transfer(request, reply):
        if isinstance(request, TrainRequest):
            transfers.append(request.model)
        return reply

    return append_transfer


def test_the_initial_model_is_drawn_from_the_seed_and_not_sent():
    transfers = []
    make_loop([record_transfers(transfers)] * 2)[0].run_round()
    assert [transfer.byte_count for transfer in transfers] == [0, 0]


@pytest.mark.parametrize("schedule", ["sync", "async"])
def test_a_device_that_draws_other_initial_weights_gets_the_full_model(monkeypatch, schedule):
    monkeypatch.setattr(
        model_cache, "create_random_weights", lambda layout, _: create_random_weights(layout, 99)
    )
    loop, _ = make_loop([forward_reply] * 3, schedule=schedule)
    assert len(loop.run_round().report.verdicts) == 3


def test_a_device_that_missed_rounds_gets_their_deltas_while_those_are_smaller():
    transfers = []
    tampers = [record_transfers(transfers)] * 6
    loop, _ = make_loop(tampers, model="mlp:64,64", participation=0.2, rounds=40)
    full_bytes = loop.run().weights.vector.nbytes
    assert len(transfers) == 40  # so none was refused and repeated
    incremental = [transfer for transfer in transfers if transfer.base_digest]
    assert max(len(transfer.vectors) for transfer in incremental) >= 5
    assert max(transfer.byte_count for transfer in incremental) < full_bytes


def test_participation_samples_a_different_subset_each_round():
    loop, _ = make_loop([forward_reply] * 10, participation=0.3, rounds=6)
    subsets = {tuple(checkpoint.report.verdicts) for checkpoint in loop.iter_rounds()}
    assert {len(subset) for subset in subsets} == {3}
    assert len(subsets) > 3


def test_a_round_below_its_quorum_leaves_the_checkpoint_unchanged():
    loop, _ = make_loop([forward_reply] + [replace_updates_with_refusal("asleep")] * 3)
    with pytest.raises(QuorumNotReachedError, match=r"1 of 4 devices .*d1: .*asleep"):
        loop.run_round()
    assert loop.checkpoint.round == 0


def test_beta_scales_the_outer_step():
    def compute_step(beta):
        loop, _ = make_loop([forward_reply] * 2, beta=beta, compression="float32")
        initial_vector = loop.checkpoint.weights.vector
        return loop.run_round().weights.vector - initial_vector

    assert np.allclose(compute_step(0.5), compute_step(1) / 2, atol=1e-6)


def test_a_callback_sees_complete_reports_amends_them_and_stops_the_loop():
    events = []

    class EarlyStoppingCallback(RoundCallback):
        def on_round_start(self, checkpoint):
            events.append(("start", checkpoint.round))

        def on_round_end(self, checkpoint):
            assert checkpoint.report.meta
            assert checkpoint.report.bytes
            events.append(("end", checkpoint.round))
            return checkpoint.replace_report(note="amended")

        def should_stop(self, checkpoint):
            return checkpoint.round == 2

    loop, _ = make_loop([forward_reply] * 2, [EarlyStoppingCallback()], evaluate_every=1)
    last_checkpoint = loop.run()
    assert events == [("start", 0), ("end", 1), ("start", 1), ("end", 2)]
    assert (last_checkpoint.round, last_checkpoint.report.note) == (2, "amended")


def test_a_finished_loop_runs_no_further_round():
    loop, _ = make_loop([forward_reply] * 2)
    assert loop.run().round == JOB_KEYS["rounds"]
    assert not list(loop.iter_rounds())
