"""The effect on training of job keys and models that a study searches over."""

from collections import Counter
from itertools import islice

import pytest
from support.datasets import make_blobs
from support.factories import make_fleet, make_job, train_job

from edge_agent.training.evaluation import evaluate_model
from mec_server.initialisation.initial_checkpoint import create_initial_checkpoint
from mec_server.jobs.loop_factory import create_outer_loop


def collect_verdicts(round_count, **job_keys):
    """Return each round's verdicts, on a fleet in which d4 and d5 have three times the data."""
    row_counts = 20, 20, 20, 20, 60, 60
    fleet = make_fleet(*(make_blobs(seed, count) for seed, count in enumerate(row_counts)))
    job = make_job(model="logistic", rounds=99, evaluate_every=0, **job_keys)
    loop = create_outer_loop(create_initial_checkpoint(job, fleet), fleet, secret_seed=0)
    return [checkpoint.report.verdicts for checkpoint in islice(loop.iter_rounds(), round_count)]


def count_selections(round_count, **job_keys):
    return Counter(
        name for verdicts in collect_verdicts(round_count, **job_keys) for name in verdicts
    )


@pytest.mark.parametrize("model", ["perceptron", "passive-aggressive"])
def test_margin_models_learn(model):
    checkpoint = train_job(make_job(model=model, epochs=2), make_fleet(*map(make_blobs, range(3))))
    assert evaluate_model(checkpoint.plan, checkpoint.weights, make_blobs(9)).correct > 190


def test_in_turn_selection_is_round_robin():
    assert set(count_selections(6, participation=1 / 3, selection="in-turn").values()) == {2}


def test_by_data_selection_prefers_larger_devices():
    selection_counts = count_selections(60, participation=1 / 6, selection="by-data")
    assert selection_counts["d4"] + selection_counts["d5"] > 25


def test_equal_weighting_ignores_example_counts():
    (verdicts,) = collect_verdicts(1, weighting="equal")
    assert [verdict.share for verdict in verdicts.values()] == pytest.approx([1 / 6] * 6)


def test_learning_rate_decays_linearly_during_cooldown():
    job = make_job(rounds=5, cooldown=3, learning_rate=4)
    assert [job.get_learning_rate(number) for number in range(1, 7)] == [4, 4, 3, 2, 1, 1]
