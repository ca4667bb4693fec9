"""The contract of `ModelFamily` and `LocalTrainer`, for every registered family and task."""

import numpy as np
import pytest
from support.factories import make_fleet, make_job, train_job
from support.models import (
    PLUGIN_MODEL,
    install_mixed_tensor_plugin,
    make_integer_label_dataset,
    run_onnx_export,
)
from support.ridge_family import RidgeFamily, register_family

from edge_agent.training.evaluation import evaluate_model
from edge_agent.training.learner import InMemoryLearner
from edge_agent.training.registry import TRAINERS
from mec_core.export.serialisation import load_model, save_model
from mec_core.job.config import Job
from mec_core.job.plan import Plan
from mec_core.models.registry import FAMILIES
from mec_core.tasks.registry import TASKS
from mec_core.tensors.compression import encode_vector

MODEL_BY_FAMILY = {
    "forest": "forest:9,16",
    "plugin": PLUGIN_MODEL,
    "ridge": "ridge",
    "sequential": "mlp:8",
}
DATASET = make_integer_label_dataset(9)


@pytest.fixture(scope="module", params=[*FAMILIES, RidgeFamily.name])
def model(request, tmp_path_factory):
    with pytest.MonkeyPatch.context() as monkeypatch:
        register_family(monkeypatch.setitem)
        install_mixed_tensor_plugin(monkeypatch, tmp_path_factory.mktemp("plugins"))
        yield MODEL_BY_FAMILY[request.param]


@pytest.fixture(
    scope="module", params=[name for name, task in TASKS.items() if task.requires_labels]
)
def checkpoint(request, model):
    return train_model(make_job(model=model, task=request.param, epochs=5, learning_rate=0.02))


def train_model(job, data_seeds=(0, 1, 2)):
    return train_job(job, make_fleet(*map(make_integer_label_dataset, data_seeds)))


def test_exactly_one_family_parses_a_model_and_it_has_a_trainer(model):
    (family,) = filter(None, (family_type.parse(model) for family_type in FAMILIES.values()))
    assert family.model == model and FAMILIES[family.name] is type(family)
    assert TRAINERS.keys() == FAMILIES.keys()


def test_declared_keys_are_job_keys_and_defaults_apply(model):
    job = Job(name="job", model=model)
    family = job.family
    assert {*family.default_keys, *family.ignored_keys, *family.memory_keys} <= {*Job.model_fields}
    assert all(getattr(job, key) == value for key, value in family.default_keys.items())


def test_training_learns_and_is_determined_by_the_seed(checkpoint):
    plan, report = checkpoint.plan, checkpoint.report
    assert all(verdict.accepted for verdict in report.verdicts.values())
    assert (
        min(report.meta[plan.task.primary_metric], report.personal[plan.task.primary_metric]) > 0.7
    )
    assert train_model(plan.job).weights.digest == checkpoint.weights.digest


def test_an_update_is_valid_and_leaves_the_global_weights_unmodified(checkpoint):
    plan, weights = checkpoint.plan, checkpoint.weights
    original, learner = weights.vector.copy(), InMemoryLearner("new", DATASET)
    update = learner.compute_update(plan, weights, 1)
    personal, example_count = learner.train_local_model(plan, weights, 1)
    assert np.array_equal(weights.vector, original)
    assert personal.layout == plan.layout and 0 < update.example_count == example_count

    encoded = encode_vector(update.to_vector(), plan.job.compression)
    assert encoded.size == plan.update_size and encoded.is_valid()
    assert plan.family.find_update_error(plan, encoded) is None
    extrapolated = plan.family.extrapolate_weights(weights, update.to_vector())
    assert evaluate_model(plan, extrapolated, DATASET).examples == len(DATASET)


def test_merging_is_commutative(checkpoint):
    plan, local = checkpoint.plan, checkpoint.weights
    remote = train_model(plan.job.model_copy(update={"seed": 1}), (3, 4, 5)).weights
    merged = plan.family.merge_weights(local, remote, 1, 3)
    assert merged.digest == plan.family.merge_weights(remote, local, 3, 1).digest
    assert merged.digest not in (local.digest, remote.digest)
    assert plan.family.merge_weights(local, local, 1, 3).digest == local.digest


def test_estimates_need_no_completed_plan(checkpoint):
    plan = Plan(job=checkpoint.plan.job, data=checkpoint.plan.data)
    assert 0 <= plan.family.estimate_min_size(plan) <= checkpoint.plan.layout.size
    assert plan.family.estimate_relative_cost(plan) > 0


def test_a_saved_model_exports_to_onnx_with_the_trainers_metrics(checkpoint, tmp_path):
    save_model(tmp_path / "model", checkpoint.plan, checkpoint.weights)
    loaded = load_model(tmp_path / "model")
    assert (loaded.plan, loaded.weights.digest) == (checkpoint.plan, checkpoint.weights.digest)

    predictions = run_onnx_export(loaded.plan, loaded.weights, DATASET)[0].astype(float)
    metrics = loaded.plan.task.pool_metrics([evaluate_model(loaded.plan, loaded.weights, DATASET)])
    # The labels differ by 1, so a classifier's mean absolute error is its error rate.
    expected_error = metrics["mae"] if "mae" in metrics else 1 - metrics["accuracy"]
    assert np.abs(predictions - DATASET.y).mean() == pytest.approx(expected_error, abs=1e-4)
