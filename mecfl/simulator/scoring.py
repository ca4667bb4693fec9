"""Scoring models on a simulation's test data."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import TypeVar

import numpy as np

from edge_agent.data.dataset import Dataset
from edge_agent.training.evaluation import evaluate_model
from edge_agent.training.learner import InMemoryLearner
from edge_agent.training.personalisation import personalise_model
from mec_core.errors import DataError
from mec_core.job.plan import Plan
from mec_core.tasks.metric_counts import sum_metric_counts
from mec_core.tasks.registry import get_primary_metric
from mec_core.tensors.weights import Weights
from mec_server.rounds.checkpoint import Checkpoint
from mec_server.rounds.quality import EvaluationResult, pool_evaluation
from mecfl.simulator.environment import SimulationEnvironment

_Key = TypeVar("_Key")


def compute_test_score(
    environment: SimulationEnvironment,
    checkpoint: Checkpoint,
    members: Collection[str] | None = None,
) -> float:
    """Return the primary metric of `compute_test_metrics`."""
    return get_primary_metric(compute_test_metrics(environment, checkpoint, members)) or 0.0


def compute_test_metrics(
    environment: SimulationEnvironment,
    checkpoint: Checkpoint,
    members: Collection[str] | None = None,
) -> dict[str, float]:
    """Return the metrics of `evaluate_on_test_split`."""
    return dict(evaluate_on_test_split(environment, checkpoint, members).meta)


def evaluate_on_test_split(
    environment: SimulationEnvironment,
    checkpoint: Checkpoint,
    members: Collection[str] | None = None,
) -> EvaluationResult:
    """Score the meta-model, weighting each application by its number of `members`.

    A task's per-device calibration, such as an anomaly threshold, is that of the device that owns
    the test data. For other test data it is that of the application's first member. The result has
    a `quality` only if there is one application.
    """
    names = sorted(environment.device_datasets if members is None else members)
    member_counts = count_applications(environment, names)
    owner_by_id = {id(data): name for name, data in environment.device_test_datasets.items()}
    plan, results = checkpoint.plan, []
    for application in member_counts:
        first_member = next(n for n in names if environment.application_by_device[n] == application)
        tests = []
        for dataset in environment.test_datasets[application]:
            learner = _create_learner(environment, owner_by_id.get(id(dataset), first_member))
            tests.append((learner.calibrate_model(plan, checkpoint.weights), dataset))
        results.append(_pool_tests(plan, tests))
    if not all(result.meta for result in results):
        raise DataError(
            f"the test split has no complete example with window = {plan.job.window}; "
            "shorten the window, or give a longer --test-data"
        )
    metrics = average_by_key(list(member_counts.values()), [result.meta for result in results])
    return EvaluationResult(metrics, quality=results[0].quality if len(results) == 1 else {})


def compute_personal_metrics(
    environment: SimulationEnvironment, checkpoint: Checkpoint, members: frozenset[str]
) -> Mapping[str, float]:
    """Return the pooled metrics of the honest members' served models, each on its own test data.

    If no device has test data, return what the devices reported on their held-out examples.
    """
    plan, tests = checkpoint.plan, []
    for name, dataset in environment.device_test_datasets.items():
        if name in members and name not in environment.adversary.attackers:
            learner = _create_learner(environment, name)
            weights = personalise_model(learner, plan, checkpoint.weights, checkpoint.round)
            tests.append((learner.calibrate_model(plan, weights), dataset))
    return _pool_tests(plan, tests).meta if tests else checkpoint.report.personal


def _pool_tests(plan: Plan, tests: Sequence[tuple[Weights, Dataset]]) -> EvaluationResult:
    """Evaluate each model on its data set, and return the metrics of all predictions together.

    An example whose label is not in the schema counts as an error in `accuracy`. The other metrics
    omit it, and there is then no `quality`.
    """
    counts, known_count, example_count = [], 0, 0
    for weights, dataset in tests:
        is_known = plan.task.get_known_label_mask(dataset, plan.data)
        known_count, example_count = known_count + int(is_known.sum()), example_count + len(dataset)
        if is_known.any():
            known_examples = dataset if is_known.all() else dataset[np.flatnonzero(is_known)]
            counts.append(evaluate_model(plan, weights, known_examples))
    total_counts = [sum_metric_counts(counts)]
    metrics = plan.task.pool_metrics(total_counts)
    if known_count < example_count:
        metrics["accuracy"] = metrics.get("accuracy", 0.0) * (known_count / example_count)
        return EvaluationResult(metrics)
    return EvaluationResult(metrics, quality=pool_evaluation(plan, total_counts).quality)


def count_applications(
    environment: SimulationEnvironment, members: Iterable[str]
) -> dict[str, int]:
    """Return the number of `members` that have each application."""
    return dict(Counter(environment.application_by_device[name] for name in sorted(members)))


def average_by_key(
    sizes: Sequence[int], scores: Sequence[Mapping[_Key, float]]
) -> dict[_Key, float]:
    """Average `scores`, weighted by `sizes`, for the keys that all weighted mappings have."""
    sizes = sizes if any(sizes) else [1] * len(sizes)
    terms = [(size / sum(sizes), score) for size, score in zip(sizes, scores, strict=True) if size]
    return {
        key: sum(weight * score[key] for weight, score in terms)
        for key in terms[0][1]
        if all(key in score for _, score in terms)
    }


def _create_learner(environment: SimulationEnvironment, device_name: str) -> InMemoryLearner:
    return InMemoryLearner(device_name, environment.device_datasets[device_name])
