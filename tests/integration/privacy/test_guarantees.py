"""A private job's ε covers its initial model, and its results state their uncertainty."""

from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import save_file
from support.datasets import make_blobs
from support.recording_fleet import (
    DECLARED_SCHEMA,
    LOCAL_DP_KEYS,
    RecordingFleet,
    make_job,
    make_outer_loop,
    make_plan_and_weights,
    run_to_completion,
)

from edge_agent.data.dataset import Dataset
from edge_agent.privacy.ledger import create_memory_ledger_store
from mec_core.errors import ConfigError, MecflError
from mec_core.export.serialisation import save_model
from mec_core.job.provenance import describe_provenance
from mec_core.privacy.accounting import Charge, compute_epsilon
from mec_server.initialisation.initial_checkpoint import create_initial_checkpoint
from mec_server.jobs.loop_factory import create_outer_loop
from mec_server.privacy.composition import check_rollback, derive_provenance
from mec_server.privacy.noisy_quality import estimate_proportion_interval
from mecfl.simulator.devices import create_simulated_device

RECORD_DP_KEYS = {"epsilon": 2, "declared": DECLARED_SCHEMA}


def continue_training(fleet, checkpoint, path, **keys):
    save_model(path, checkpoint.plan, checkpoint.weights)
    job = make_job(start_from=str(path), **keys)
    initial_checkpoint = create_initial_checkpoint(job, fleet, initial_weights_path=path)
    return create_outer_loop(initial_checkpoint, fleet, secret_seed=1).run()


@pytest.mark.parametrize(
    ("source_keys", "keys", "expected_message"),
    [
        ({}, {"epsilon": 1}, "trained without `epsilon`"),
        ({"protection": "sealed"}, LOCAL_DP_KEYS, "trained without `epsilon`"),
        ({"epsilon": 1}, LOCAL_DP_KEYS, "each record, not each device"),
        ({"epsilon": 1, "study": "search"}, {"epsilon": 8}, "study's whole budget"),
        ({"epsilon": 1, "start_from": "older"}, {"epsilon": 8}, "unrecorded origin"),
        (LOCAL_DP_KEYS, {"epsilon": 1}, "Raise it to over"),
    ],
)
def test_start_from_that_voids_epsilon_is_refused(source_keys, keys, expected_message, tmp_path):
    save_model(path := tmp_path / "model", *make_plan_and_weights(2.0, 200, **source_keys))
    job, fleet = make_job(start_from=str(path), **keys), RecordingFleet(3)
    with pytest.raises(ConfigError, match=expected_message):
        create_initial_checkpoint(job, fleet, initial_weights_path=path)
    assert not fleet.exchanges


def test_reported_epsilon_covers_every_job_of_the_model(tmp_path):
    fleet, store = RecordingFleet(2), create_memory_ledger_store()
    fleet.participants["d0"] = create_simulated_device("d0", make_blobs(0), ledger_store=store)
    checkpoint = make_outer_loop(fleet, **RECORD_DP_KEYS, name="a").run()
    for name, epsilon in ("b", 3), ("c", 4):
        checkpoint = continue_training(
            fleet, checkpoint, tmp_path / name, name=name, epsilon=epsilon
        )
        with store() as ledger:
            charges = [Charge(e.noise_multiplier, e.sample_rate, e.count) for e in ledger.entries]
        assert checkpoint.report.epsilon == pytest.approx(compute_epsilon(charges, 1e-5))
        assert 0.98 * epsilon < checkpoint.report.epsilon <= epsilon
        assert len(checkpoint.report.verdicts) == 2
    records = describe_provenance(checkpoint.plan)
    assert [(r["job"], r["privacy"], r["epsilon"]) for r in records] == [
        ("a", "record", 2),
        ("b", "record", 3),
        ("c", "record", 4),
    ]


def test_job_without_epsilon_in_between_does_not_hide_the_origin(tmp_path):
    private = make_outer_loop(fleet := RecordingFleet(2), **RECORD_DP_KEYS).run()
    plain = continue_training(fleet, private, tmp_path / "model", name="plain")
    with pytest.raises(ConfigError, match="'plain'"):
        derive_provenance(make_job(epsilon=8), plain.plan)


def test_external_weights_are_accepted_and_recorded(tmp_path):
    save_file(make_plan_and_weights()[1].to_tensors(), path := tmp_path / "state.safetensors")
    job = make_job(start_from=str(path), **LOCAL_DP_KEYS)
    plan = create_initial_checkpoint(job, RecordingFleet(2), initial_weights_path=path).plan
    assert [record["privacy"] for record in describe_provenance(plan)] == ["external", "local"]


def test_rollback_is_allowed_only_if_the_budget_can_retrain():
    checkpoint = make_outer_loop(RecordingFleet(2), **LOCAL_DP_KEYS, rounds=6).run()
    plan, report = checkpoint.plan, checkpoint.report
    for round_number in (0, 5):
        with pytest.raises(ConfigError, match="cannot retrain"):
            check_rollback(plan, report, round_number)
    check_rollback(plan, report, 6)
    # With partial participation, a device may have trained in only two rounds.
    spent_epsilon = compute_epsilon([Charge(plan.noise_multiplier, count=2)], 1e-5)
    check_rollback(plan, replace(report, epsilon=spent_epsilon), 2)


def test_server_refuses_unsafe_rollback_and_start_from(testbed, server):
    testbed.start_devices(server, 2)
    reports = server.run_job("private", **LOCAL_DP_KEYS)
    with pytest.raises(MecflError, match="cannot retrain"):
        server.client.steer_job("private", "rollback", 0)
    assert list(server.client.history("private"))[-1]["digest"] == reports[-1]["digest"]
    server.run_job("plain")
    with pytest.raises(MecflError, match="trained without `epsilon`"):
        server.client.submit({"name": "next", "start_from": "plain", "epsilon": 1})


def test_rare_class_is_reported_and_its_rows_count_as_errors():
    shards = []
    for seed in range(2):
        blobs = make_blobs(seed, row_count=3000)
        # A third of the rows have labels that are each too rare to be found.
        labels = np.where(np.arange(3000) % 3, blobs.y, 10 + np.arange(3000) % 500)
        shards.append(Dataset(blobs.x, labels))
    loop = make_outer_loop(RecordingFleet(shards), epsilon=8, holdout=0.5)
    assert loop.checkpoint.plan.data.classes == ("0", "1", "2")
    assert "found 3 classes; at this epsilon, a class" in loop.checkpoint.report.note
    metrics = run_to_completion(loop)[-1].meta
    assert metrics["accuracy_low"] < metrics["accuracy"] < metrics["accuracy_high"] < 0.75


@pytest.mark.parametrize(("example_count", "noise_stddev"), [(2000, 10), (200, 60), (60, 100)])
def test_accuracy_interval_has_its_stated_coverage(example_count, noise_stddev):
    rng, covered_count = np.random.default_rng(0), 0
    for correct_count in rng.binomial(example_count, 0.72, size=1000):
        counts = rng.normal([correct_count, example_count - correct_count], noise_stddev)
        low, high = estimate_proportion_interval(*counts, noise_stddev)
        covered_count += low <= 0.72 <= high
    assert 930 <= covered_count <= 985
