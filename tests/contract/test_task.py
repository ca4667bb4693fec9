"""The contract of `Task`, for every registered task and for one that a test adds."""

import numpy as np
import pytest
from support.factories import make_fleet, make_job, train_job
from support.log_regression_task import LogRegressionTask, register_task
from support.models import make_integer_label_dataset, run_onnx_export
from support.series import make_series

from edge_agent.data.dataset import Dataset
from edge_agent.training.evaluation import evaluate_model
from edge_agent.training.learner import InMemoryLearner
from mec_core.data.schema import Schema
from mec_core.errors import MecflError
from mec_core.tasks.metric_counts import BASIC_COUNT_FIELDS, MetricCounts, sum_metric_counts
from mec_core.tasks.registry import TASKS, get_primary_metric, get_task

ROW_COUNT = 400


def make_dataset(task, seed=9):
    return (
        make_integer_label_dataset(seed) if task.requires_labels else make_series(seed, ROW_COUNT)
    )


@pytest.fixture(scope="module", params=[*TASKS, LogRegressionTask.name])
def task(request):
    with pytest.MonkeyPatch.context() as monkeypatch:
        register_task(monkeypatch.setitem)
        yield get_task(request.param)


@pytest.fixture(scope="module")
def checkpoint(task):
    job = make_job(
        task=task.name, model="linear", epochs=5, window=None if task.requires_labels else 8
    )
    return train_job(job, make_fleet(*(make_dataset(task, seed) for seed in range(3))))


@pytest.fixture
def dataset(task):
    return make_dataset(task)


@pytest.fixture
def counts(checkpoint, dataset):
    return evaluate_model(checkpoint.plan, checkpoint.weights, dataset)


def test_training_reports_the_declared_metrics(task, checkpoint):
    metrics = checkpoint.report.meta
    assert set(metrics) == set(task.metric_names) >= set(task.noisy_metric_names)
    assert (
        get_primary_metric(metrics)
        == metrics[task.primary_metric]
        > (0.7 if task.requires_labels else 0)
    )
    assert {task.choose_objective(lambda: True), task.choose_objective(lambda: False)} <= {*metrics}


def test_a_summary_is_accepted_only_with_its_label_fields(task, dataset):
    summary = dataset.summarise(task.name)
    assert task.accepts_summary(summary) and task.accepts_summary(summary.redact_statistics())
    assert not task.accepts_summary(summary.model_copy(update={"labels": ("a",), "target": (0, 1)}))
    unlabelled = summary.model_copy(update={"labels": (), "target": None})
    assert task.accepts_summary(unlabelled) != task.requires_labels


def test_merged_and_placeholder_schemas_can_be_declared(task, checkpoint):
    inputs_only = Schema(shape=(1,), classes=(), mean=(0,), scale=(1,))
    for schema in (checkpoint.plan.data, task.create_placeholder_schema(inputs_only)):
        assert make_job(task=task.name, declared=schema).declared == schema
        assert len(schema.classes) >= task.min_class_count
    with pytest.raises(MecflError, match="declared: "):
        make_job(task=task.name, declared=inputs_only.model_copy(update={"classes": ("a", "a")}))


def test_each_example_has_a_target_and_a_seeded_split_score(task, checkpoint, dataset):
    assert len(task.encode_targets(dataset, checkpoint.plan.data)) == len(dataset)
    assert task.get_known_label_mask(dataset, checkpoint.plan.data).all()
    first, second = (task.draw_split_scores(50, np.random.default_rng(0)) for _ in range(2))
    assert np.array_equal(first, second) and len(first) == 50
    assert first.min() >= 0 and first.max() < 1


def test_counts_are_additive(task, checkpoint, dataset):
    parts = [
        evaluate_model(checkpoint.plan, checkpoint.weights, dataset, rows)
        for rows in np.split(np.delete(np.arange(len(dataset)), [30, 120]), [30, 119])
    ]
    all_rows = np.delete(np.arange(len(dataset)), [30, 120])  # the gaps separate the windows
    counts = evaluate_model(checkpoint.plan, checkpoint.weights, dataset, all_rows)
    expected = pytest.approx(task.pool_metrics([counts]), rel=1e-4)
    assert task.pool_metrics(parts) == expected
    assert task.pool_metrics([sum_metric_counts(parts)]) == expected


def test_flattened_counts_can_be_summed_and_restored(task, checkpoint, counts):
    schema, empty = checkpoint.plan.data, sum_metric_counts([])
    total = sum(task.flatten_counts(schema, item) for item in (counts, counts, empty))
    assert len(total) == task.get_counts_size(schema)
    restored = task.unflatten_counts(schema, total)
    assert restored.examples == 2 * counts.examples
    expected = task.pool_metrics([counts])
    assert task.pool_metrics([restored]) == pytest.approx(expected)

    basic = task.pool_metrics([task.unflatten_counts(schema, total[: len(BASIC_COUNT_FIELDS)])])
    assert "loss" in basic and basic == pytest.approx({name: expected[name] for name in basic})


@pytest.mark.parametrize(
    "fields", [{"sums": (1, 2)}, {"sums": (-1, -1, -1, -1)}, {"classes": ((1, 1, 0),)}]
)
def test_counts_of_another_structure_are_ignored(task, counts, fields):
    forged = MetricCounts(examples=1, correct=0, loss=1e6, **fields)
    assert task.pool_metrics([forged, counts, counts]) == task.pool_metrics([counts, counts])
    assert set(task.pool_metrics([forged])) <= set(task.metric_names)


def test_no_examples_give_no_metrics(task):
    assert task.pool_metrics([]) == task.pool_metrics([sum_metric_counts([])]) == {}


def test_a_non_finite_loss_is_reported_as_divergence(checkpoint):
    with pytest.raises(MecflError, match="diverged"):
        checkpoint.plan.task.count_metrics(checkpoint.plan.data, np.zeros(1), np.zeros(1), np.nan)


def test_a_trained_model_is_deployable(task, checkpoint):
    plan, learner = checkpoint.plan, InMemoryLearner("d", make_dataset(task, 0))
    counts = learner.evaluate_model(plan, checkpoint.weights)
    assert task.beats_constant(plan.job, [counts]) and task.beats_constant(plan.job, []) is None
    assert task.get_deployment_metric(plan.job) in task.pool_metrics([counts])
    assert task.is_comparable(plan.job, plan.job)


def test_the_onnx_head_gives_one_formatted_row_per_example(task, checkpoint, dataset):
    plan, window = checkpoint.plan, checkpoint.plan.job.window
    x = dataset.x[np.arange(50)[:, None] + np.arange(window)] if window else dataset.x[:50]
    outputs = run_onnx_export(plan, checkpoint.weights, Dataset(x, dataset.y[:50]))
    assert {
        len(column) for column in plan.task.format_predictions(plan.data, outputs).values()
    } == {50}
    if task.requires_labels:
        assert np.mean(np.rint(outputs[0].astype(float)) == dataset.y[:50]) > 0.95
