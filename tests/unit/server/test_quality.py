"""Baselines and per-class results, and how the job table shows them."""

import numpy as np
import pytest
from sklearn.metrics import confusion_matrix

from mec_core.data.schema import Schema
from mec_core.errors import DataError
from mec_core.job.config import Job
from mec_core.job.plan import Plan
from mec_core.tasks.anomaly import SCORE_BIN_COUNT
from mec_core.tasks.class_quality import MAX_MATRIX_CLASSES, MAX_REPORTED_CLASSES
from mec_core.tasks.metric_counts import MAX_CONFUSION_COUNT, MetricCounts, sum_metric_counts
from mec_server.rounds.quality import pool_evaluation
from mecfl.commands.job_table import MAX_ENDED_JOBS, format_job_rows

SCHEMA = Schema(shape=(1,), mean=(0,), scale=(1,), classes=("empty", "occupied"))
PLAN = Plan(job=Job(name="rooms", model="logistic"), data=SCHEMA)


def count_predictions(predictions, labels):
    return PLAN.task.count_metrics(SCHEMA, np.eye(2)[predictions], np.array(labels), 1.0)


def summarise_quality(plan, device_counts):
    return pool_evaluation(plan, device_counts).quality


def make_class_plan(class_count):
    classes = tuple(f"c{index}" for index in range(class_count))
    return Plan(job=PLAN.job, data=SCHEMA.model_copy(update={"classes": classes}))


def count_classes(plan, predictions, labels):
    outputs = np.eye(len(plan.data.classes), dtype=np.float32)[predictions]
    return plan.task.count_metrics(plan.data, outputs, np.array(labels), 1.0)


def make_job_row(name="rooms", state="done", **model_fields):
    model = {"name": name, "round": 12, "accuracy": -8.862, "personal_accuracy": None}
    job = {"cluster": "default", "state": state, "detail": "", "rounds": 20, "retrains": False}
    return model | job | {"score": "R²", "metric": "r2", "tracks": [model | model_fields]}


def test_rare_class_limits_the_effective_sample_size_of_a_mean_over_classes():
    counts = [count_predictions([0] * 1000, [0] * 990 + [1] * 10)]
    assert PLAN.task.count_effective_examples("accuracy", counts) == 1000
    assert PLAN.task.count_effective_examples("balanced_accuracy", counts) == pytest.approx(39.6)


@pytest.mark.parametrize(("anomaly_bin", "expected_verdict"), [(0, False), (-1, True)])
def test_detector_that_misses_every_anomaly_is_flagged(anomaly_bin, expected_verdict):
    plan = Plan(
        job=Job(name="pump", task="anomaly"), data=SCHEMA.model_copy(update={"classes": ()})
    )
    histogram = np.zeros((SCORE_BIN_COUNT, 2))
    histogram[0, 0], histogram[anomaly_bin, 1] = 90, 10
    counts = MetricCounts(examples=100, correct=0, loss=1, sums=(1, 2, *histogram.ravel()))
    result = pool_evaluation(plan, [counts])
    assert result.quality["beats_baseline"] is expected_verdict
    assert plan.task.beats_constant(plan.job, [counts])  # it may still be deployed
    assert plan.task.count_effective_examples("recall", [counts]) == pytest.approx(36)
    if not expected_verdict:
        assert "random alarms" in plan.task.format_warning(result.meta, result.quality)


def test_constant_model_equals_the_baseline():
    labels = [0] * 150 + [1] * 50
    quality = summarise_quality(PLAN, [count_predictions([0] * 200, labels)] * 2)
    assert (quality["examples"], quality["beats_baseline"]) == (400, False)
    expected = {"accuracy": 0.75, "balanced_accuracy": 0.5, "roc_auc": 0.5}
    assert quality["baseline"] == pytest.approx(expected | {"precision": 0, "recall": 0, "f1": 0})
    recalls = [(row["name"], row["recall"]) for row in quality["classes"]]
    assert recalls == [("occupied", 0), ("empty", 1)]
    assert summarise_quality(PLAN, [count_predictions(labels, labels)])["beats_baseline"]


@pytest.mark.parametrize("class_count", [2, 3, MAX_MATRIX_CLASSES])
def test_confusion_matrix_matches_scikit_learn_in_the_clear_and_masked(class_count):
    plan, rng = make_class_plan(class_count), np.random.default_rng(0)
    labels, predictions = rng.integers(class_count, size=(2, 4, 300))
    first, second, *others = (
        count_classes(plan, *pair) for pair in zip(predictions, labels, strict=True)
    )
    device_counts = [sum_metric_counts([first, second]), *others]
    vector = sum(plan.task.flatten_counts(plan.data, counts) for counts in device_counts)
    expected = confusion_matrix(labels.ravel(), predictions.ravel()).tolist()
    for counts in (device_counts, [plan.task.unflatten_counts(plan.data, vector)]):
        matrix = summarise_quality(plan, counts)["confusion"]
        assert matrix["counts"] == expected and not any(matrix["other"])


def test_results_of_many_classes_are_bounded_and_keep_the_worst_confusion():
    plan, rng = make_class_plan(300), np.random.default_rng(0)
    labels, predictions = np.c_[rng.integers(300, size=(2, 3000)), [[250] * 99, [7] * 99]]
    counts = count_classes(plan, predictions, labels)
    assert len(counts.confusions) == MAX_CONFUSION_COUNT
    quality = summarise_quality(plan, [counts])
    matrix, names = quality["confusion"], quality["confusion"]["classes"]
    assert (len(quality["classes"]), len(names)) == (MAX_REPORTED_CLASSES, MAX_MATRIX_CLASSES)
    row, column = names.index("c250"), names.index("c7")
    assert matrix["counts"][row][column] == np.sum((labels == 250) & (predictions == 7))
    assert sum(matrix["counts"][row]) + matrix["other"][row] == np.sum(labels == 250)

    masked = plan.task.unflatten_counts(plan.data, plan.task.flatten_counts(plan.data, counts))
    assert summarise_quality(plan, [masked]) == quality | {"confusion": None}


@pytest.mark.parametrize("confusions", [[(0, 0, 1)], [(0, 3, 1)], [(0, 1, 2)], [(0, 1, 1)] * 2])
def test_confusions_that_contradict_the_class_counts_are_refused(confusions):
    classes = [(1, 0, 0), (0, 1, 0), (0, 0, 0)]
    with pytest.raises(DataError, match="confusions"):
        MetricCounts.from_fields(
            examples=1, correct=0, loss=0, classes=classes, confusions=confusions
        )


@pytest.mark.parametrize(("horizon", "bin_count"), [(1, 1), (24, 24), (100, 20)])
def test_forecast_error_is_given_by_horizon(horizon, bin_count):
    job = Job.parse({"name": "j", "task": "forecast", "horizon": horizon}, "the job")
    plan = Plan(job=job, data=SCHEMA.model_copy(update={"classes": ()}))
    targets = np.tile(np.arange(1.0, horizon + 1), (6, 1, 1))
    targets[0, 0, 0] = np.nan
    counts = plan.task.count_metrics(plan.data, np.nan_to_num(targets[:, 0]) - 0.5, targets, 1.0)
    horizons = plan.task.describe_quality(plan.data, [counts])["horizons"]
    assert len(horizons) == bin_count and horizons[-1]["last_step"] == horizon
    assert [row["scaled_mse"] for row in horizons] == pytest.approx([0.25] * bin_count)
    last_steps = np.arange(horizons[-1]["first_step"], horizon + 1)
    assert horizons[-1]["baseline_scaled_mse"] == pytest.approx(np.mean(last_steps**2))


def test_counts_without_examples_give_no_summary():
    assert summarise_quality(PLAN, []) == {}
    assert summarise_quality(PLAN, [MetricCounts(examples=0, correct=0, loss=0)]) == {}


def test_job_table_names_the_metric_with_its_baseline_count_and_round():
    quality, warning = {"examples": 1200, "baseline": {"r2": 0.0}}, "no better than the baseline"
    ((*_, score, baseline, _, detail),) = format_job_rows(
        [make_job_row(quality=quality, evaluated_round=10, warning=warning)]
    )
    assert (score, baseline) == ("R² -8.862 (n=1,200, round 10)", "0.000")
    assert detail == warning


def test_job_table_omits_old_ended_jobs_only():
    jobs = [make_job_row("first", "running"), *(make_job_row(f"j{n}") for n in range(200))]
    names = [row[0] for row in format_job_rows(jobs)]
    assert names[:3] == ["(190 earlier)", "first", "j190"] and len(names) == MAX_ENDED_JOBS + 2
