import numpy as np
import pytest
from sklearn import metrics as sklearn_metrics

from mec_core.data.schema import Schema
from mec_core.errors import DataError
from mec_core.tasks.metric_counts import MetricCounts, sum_metric_counts
from mec_core.tasks.registry import get_task

EXAMPLE_COUNT = 1000


def compute_metrics_in_batches(task_name, schema, outputs, targets):
    task = get_task(task_name)
    first, *others = (
        task.count_metrics(schema, outputs[rows], targets[rows], 1.0)
        for rows in np.split(np.arange(EXAMPLE_COUNT), [50, 400])
    )
    return task.pool_metrics([first, sum_metric_counts(others)])


@pytest.mark.parametrize(("class_count", "average"), [(2, "binary"), (5, "macro")])
def test_classification_metrics_match_scikit_learn(class_count, average):
    rng = np.random.default_rng(0)
    y = np.sort(rng.integers(class_count, size=EXAMPLE_COUNT))
    outputs = rng.normal(size=(EXAMPLE_COUNT, class_count)) + np.eye(class_count)[y]
    schema = Schema(shape=(1,), classes=tuple("abcde"[:class_count]), mean=(0,), scale=(1,))
    actual = compute_metrics_in_batches("classification", schema, outputs, y)
    predictions = outputs.argmax(1)
    expected = sklearn_metrics.precision_recall_fscore_support(y, predictions, average=average)
    assert [actual["precision"], actual["recall"], actual["f1"]] == pytest.approx(expected[:3])
    assert actual["accuracy"] == sklearn_metrics.accuracy_score(y, predictions)
    if class_count == 2:
        expected_auc = sklearn_metrics.roc_auc_score(y, outputs[:, 1] - outputs[:, 0])
        assert actual["roc_auc"] == pytest.approx(expected_auc, abs=1e-3)


def test_regression_metrics_are_in_the_units_of_the_label():
    y, noise = np.random.default_rng(0).normal(size=(2, EXAMPLE_COUNT))
    schema = Schema(shape=(1,), classes=(), mean=(0,), scale=(1,), target=(100, 10))
    actual = compute_metrics_in_batches("regression", schema, (y + noise / 2)[:, None], y)
    assert actual["r2"] == pytest.approx(sklearn_metrics.r2_score(y, y + noise / 2))
    assert actual["mae"] == pytest.approx(5 * np.abs(noise).mean())


def test_inconsistent_counts_are_refused():
    with pytest.raises(DataError, match="do not add up"):
        MetricCounts.from_fields(examples=1, correct=1, loss=0, classes=[[9, 9, 9]])


def test_the_cap_limits_the_weight_of_one_device():
    honest = MetricCounts(examples=10, correct=10, loss=0)
    inflated = MetricCounts(examples=10**9, correct=0, loss=0)
    metrics = get_task("classification").pool_metrics([honest, inflated], cap=30)
    assert metrics["accuracy"] == pytest.approx(10 / 40)
