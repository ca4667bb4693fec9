"""Conversion of a data set's rows to examples, and of examples to batches.

An example is a row or, if the job has a `window`, the window that ends at a row. Either way it is
identified by that row's index, and has that row's label.
"""

import math
from collections.abc import Iterator
from contextlib import suppress
from typing import TypeAlias
from weakref import WeakKeyDictionary

import numpy as np

from edge_agent.data.dataset import Dataset
from edge_agent.data.windows import get_row_sequence, get_sample_period
from edge_agent.training.backend import NUMPY_BACKEND, Backend, Tensor
from edge_agent.training.plan_cache import PlanCache
from mec_core.data.sampling import find_period_mismatch
from mec_core.errors import DataError
from mec_core.job.config import Job
from mec_core.job.plan import Plan
from mec_core.tasks.base import WindowBatch
from mec_core.tasks.registry import get_task
from mec_core.tensors.weights import Array, Weights

SAMPLE_INPUT_COUNT = 16

Batch: TypeAlias = tuple[Tensor, Tensor]  # inputs and targets

_TARGET_CACHES = WeakKeyDictionary[Dataset, PlanCache[Array]]()
_LABEL_MASK_CACHES = WeakKeyDictionary[Dataset, PlanCache[Array]]()


def find_examples(job: Job, dataset: Dataset, rows: Array) -> Array:
    """Return the examples that `rows` contain.

    Under DP-SGD a record is a window, windows do not overlap, and the last row of each decides
    whether it is held out.
    """
    if not job.window:
        return rows
    sequence, length = get_row_sequence(dataset), get_task(job.task).count_window_rows(job)
    if job.privacy == "record":
        return np.intersect1d(sequence.find_disjoint_windows(length, job.stride or length), rows)
    return sequence.find_windows(rows, length, job.stride or max(1, job.window // 4))


def select_examples(plan: Plan, dataset: Dataset, rows: Array) -> Array:
    """Return the examples in `rows`, without those whose label the schema lacks.

    Such a label is too rare to be shared, or the job is protected and a refusal would reveal it.
    In any other case `encode_targets` refuses the data.
    """
    period = get_sample_period(dataset) if plan.job.window and not plan.job.privacy_unit else None
    if mismatch := find_period_mismatch(period, plan.data.sample_period):
        raise DataError(mismatch)
    examples = find_examples(plan.job, dataset, rows)
    cache = _LABEL_MASK_CACHES.setdefault(dataset, PlanCache())
    is_known = cache.get_value(plan, lambda: plan.task.get_known_label_mask(dataset, plan.data))
    return examples[is_known[examples]]


def count_unknown_examples(plan: Plan, dataset: Dataset, rows: Array) -> int:
    """Return the number of examples in `rows` that `select_examples` leaves out."""
    return len(find_examples(plan.job, dataset, rows)) - len(select_examples(plan, dataset, rows))


def encode_targets(plan: Plan, dataset: Dataset) -> Array:
    """Return the target of every row, or raise `DataError` if the schema does not match.

    The result is shared between calls, and must not be modified.
    """
    cache = _TARGET_CACHES.setdefault(dataset, PlanCache())
    return cache.get_value(plan, lambda: _compute_targets(plan, dataset))


def _compute_targets(plan: Plan, dataset: Dataset) -> Array:
    if mismatch := dataset.find_input_mismatch(plan.data):
        raise DataError(mismatch)
    return plan.task.encode_targets(dataset, plan.data, strict=not plan.job.is_protected)


def preprocess_rows(plan: Plan, dataset: Dataset, rows: Array) -> Array:
    """Return the features of `rows`, as the task's windows require them."""
    features = dataset.preprocess_inputs(rows, plan.data)
    if plan.task.handles_missing_values:
        mean, inverse_scale = plan.data.get_scaling()
        values = dataset.get_numeric_features(rows, plan.data)
        features[:, : len(mean)] = (values - mean) * inverse_scale
    return features


def iter_arrays(
    plan: Plan, dataset: Dataset, examples: Array, batch_size: int, weights: Weights | None = None
) -> Iterator[tuple[Array, Array]]:
    """Yield inputs and targets in chunks of whole batches. `weights` supplies the calibration."""
    row_targets, schema = encode_targets(plan, dataset), plan.data
    if not plan.job.window:
        for chunk in dataset.iter_chunks(examples, batch_size, math.prod(schema.shape)):
            yield dataset.preprocess_inputs(chunk, schema), row_targets[chunk]
        return
    task, sequence = plan.task.with_calibration(schema, weights), get_row_sequence(dataset)
    length = task.count_window_rows(plan.job)
    for chunk in dataset.iter_chunks(examples, batch_size, length * schema.shape[0]):
        features = preprocess_rows(plan, dataset, sequence.get_window_rows(chunk, length).ravel())
        windows = features.reshape(len(chunk), length, -1).transpose(0, 2, 1)
        inputs, targets = task.encode_windows(schema, WindowBatch(windows, row_targets[chunk]))
        yield np.ascontiguousarray(inputs), targets


def iter_batches(
    plan: Plan,
    dataset: Dataset,
    examples: Array,
    batch_size: int,
    weights: Weights | None = None,
    backend: Backend = NUMPY_BACKEND,
) -> Iterator[Batch]:
    """Yield `examples` in order, preprocessed, as tensors of `backend`."""
    for chunk in iter_arrays(plan, dataset, examples, batch_size, weights):
        inputs, targets = map(backend.from_numpy, chunk)
        inputs_per_example = len(inputs) // len(targets)
        for start in range(0, len(targets), batch_size):
            end = start + batch_size
            yield inputs[start * inputs_per_example : end * inputs_per_example], targets[start:end]


def sample_inputs(plan: Plan, dataset: Dataset | None) -> Array:
    """Return evenly spaced inputs from `dataset`, or an empty batch without one."""
    chunks = [np.zeros((0, *plan.input_shape), np.float32)]
    if dataset is not None and not dataset.find_input_mismatch(plan.data):
        examples = find_examples(plan.job, dataset, np.arange(len(dataset)))
        examples = examples[:: max(1, math.ceil(len(examples) / SAMPLE_INPUT_COUNT))]
        with suppress(DataError):  # unknown labels, which training reports
            chunks += [inputs for inputs, _ in iter_arrays(plan, dataset, examples, 1)]
    return np.concatenate(chunks)
