"""Properties of the fleet's data that select a study's metric and its default search space."""

from functools import cached_property

import numpy as np

from mec_core.tensors.weights import Array
from mec_server.privacy.dataset_statistics import DatasetStatistics
from mec_server.privacy.secagg.server import SecAggServer
from mec_server.rounds.model_distributor import ModelDistributor
from mec_server.rounds.update_validation import compute_example_count_cap
from mec_server.tuning import presets
from mec_server.tuning.backend import retry_on_quorum_failure
from mec_server.tuning.evaluator import MIN_FOLDS_TO_TRIM
from mec_server.tuning.trials import TrialRunner

IMBALANCE_RATIO = 2  # largest class count / smallest class count, beyond sampling noise
MAX_IID_DISTANCE = 0.2  # in total variation, beyond sampling noise
_METRICS_RAISED_BY_CLASS_WEIGHTS = "balanced_accuracy", "f1", "recall"


class DataTraits:
    """Queries the devices at most once, and only if an answer requires it."""

    def __init__(self, runner: TrialRunner) -> None:
        self._runner = runner
        self._plan = runner.initial_checkpoint.plan

    def has_imbalanced_classes(self) -> bool:
        return bool(len(self._class_counts)) and is_imbalanced(self._class_counts)

    def list_traits(self, metric: str) -> list[str]:
        job, traits = self._plan.job, []
        if len(self._plan.input_shape) == 3:
            is_iid = not job.is_protected and not (
                self._plan.task.min_class_count and has_label_skew(self._class_counts)
            )
            traits.append(presets.IID_IMAGES if is_iid else presets.OTHER_IMAGES)
        can_weight_classes = self._plan.task.min_class_count and not job.privacy_unit
        if can_weight_classes and metric in _METRICS_RAISED_BY_CLASS_WEIGHTS:
            traits += [presets.IMBALANCED_CLASSES] if self.has_imbalanced_classes() else []
        return traits

    @cached_property
    def _class_counts(self) -> Array:
        """A row for each device, or one row for the whole fleet if the study is protected."""
        if self._plan.job.is_protected:
            statistics = DatasetStatistics.from_state(self._runner.initial_checkpoint.state)
            return np.array([list(statistics.classes.values()) or [1]])
        return retry_on_quorum_failure(self._runner.backend, self._count_held_out_classes)

    def _count_held_out_classes(self) -> Array:
        runner, fleet = self._runner, self._runner.backend.get_fleet()
        counts_by_device = runner.build_evaluator().collect_metric_counts(
            runner.initial_checkpoint, ModelDistributor(self._plan, fleet), SecAggServer(fleet)
        )
        return np.array(
            [
                [example_count for example_count, *_ in counts.classes]
                for counts in counts_by_device.values()
                if len(counts.classes) == self._plan.output_count
            ]
        )


def is_imbalanced(class_counts: Array) -> bool:
    """Return whether the classes are imbalanced, even with any one device omitted.

    `class_counts` has a row for each device and a column for each class.
    """
    device_totals = class_counts.sum(axis=1, keepdims=True)
    cap = compute_example_count_cap(device_totals[:, 0])
    capped_counts = class_counts / np.maximum(1, device_totals / cap)
    totals = capped_counts.sum(axis=0, keepdims=True)
    if len(capped_counts) >= MIN_FOLDS_TO_TRIM:
        totals = np.vstack([totals, totals - capped_counts])
    # Move each count by one Poisson standard deviation towards the other.
    largest, smallest = totals.max(axis=1), totals.min(axis=1)
    lower_bound, upper_bound = largest - np.sqrt(largest), smallest + np.sqrt(smallest.clip(1))
    return bool(np.all(lower_bound >= IMBALANCE_RATIO * upper_bound))


def has_label_skew(class_counts: Array) -> bool:
    """Return whether the median device's label distribution differs from the devices' mean.

    `class_counts` has a row for each device and a column for each class.
    """
    if len(class_counts) < 2:
        return False
    sizes = class_counts.sum(axis=1, keepdims=True).clip(1)
    mean_shares = (class_counts / sizes).mean(axis=0)
    # The mean absolute value of a normal variable is √(2/π) of its standard deviation.
    sampling_noise = np.sqrt(2 / np.pi * mean_shares * (1 - mean_shares) / sizes)
    distances = (abs(class_counts / sizes - mean_shares) - sampling_noise).sum(axis=1) / 2
    return bool(np.median(distances) > MAX_IID_DISTANCE)
