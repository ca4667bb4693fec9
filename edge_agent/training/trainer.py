"""RAFL's inner loop: local gradient descent with a proximal term, as in FedProx."""

import itertools
import math
import os
from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from edge_agent.training.backend import Backend, Tensor, copy_tensor
from edge_agent.training.base import LocalTrainer, TrainingRound, make_dp_sgd_error
from edge_agent.training.batches import encode_targets, iter_batches
from edge_agent.training.local_update import LocalUpdate
from edge_agent.training.network import Network
from edge_agent.training.optimisers import (
    OptimiserStep,
    apply_interpolation,
    create_optimiser,
    get_gradient_scale,
)
from edge_agent.training.threads import run_in_parallel
from mec_core.job.plan import Plan
from mec_core.reasons import ReasonCode, ReasonError
from mec_core.tensors.weights import Array, Weights

if TYPE_CHECKING:
    from edge_agent.training.dp_sgd import PrivateGradient

MAX_MERGED_PROXIMAL_RATE = 0.005
MAX_PROXIMAL_INTERVAL = 8  # in steps
COMMON_CLASS_FRACTION = 0.1  # of the count of the device's largest class


class SgdTrainer(LocalTrainer):
    """The base class of the trainers of differentiable models."""

    @abstractmethod
    def get_backend(self, plan: Plan) -> Backend:
        """Return the array library of the `flat` argument of the other methods."""

    @abstractmethod
    def create_network(self, plan: Plan, flat: Tensor, seed: int | None = None) -> Network:
        """Return the model, with its weights as views of `flat`."""

    @abstractmethod
    def create_private_gradient(self, plan: Plan, flat: Tensor) -> "PrivateGradient":
        """Return the DP-SGD gradient function, with the model's weights as views of `flat`."""

    @abstractmethod
    def validate_private_model(self, plan: Plan) -> None:
        """Raise the result of `make_dp_sgd_error` if DP-SGD cannot train the model."""

    def validate_plan(self, plan: Plan) -> None:
        if plan.job.privacy != "record":
            return
        for tensor in plan.layout.tensors:
            if tensor.role == "buffer":
                raise make_dp_sgd_error(f"the buffer {tensor.name!r} would be sent without noise")
        self.validate_private_model(plan)

    def create_forward_function(self, plan: Plan, weights: Weights) -> Callable[[Array], Array]:
        flat = self.get_backend(plan).to_flat_tensor(weights.clamp_variances())
        return self.create_network(plan, flat).predict_outputs

    def train_local_model(self, training: TrainingRound, global_weights: Weights) -> Weights:
        personal = self.compute_update(training, global_weights).personal
        assert personal is not None
        return personal

    def compute_update(self, training: TrainingRound, global_weights: Weights) -> LocalUpdate:
        """RAFL's Eq. 3: starting from θ = w, descend on Eq. 2, f(θ) + λ/2 ‖θ − w‖²."""
        if training.plan.job.privacy == "record":
            self.validate_plan(training.plan)
            personal, loss = self._run_dp_sgd(training, global_weights), None
        else:
            with np.errstate(all="ignore"):  # the caller reports an update that is not finite
                personal, loss = self._run_sgd(training, global_weights)
        update = LocalUpdate.from_weights(personal, global_weights, len(training.rows), loss)
        return replace(update, class_indices=_list_common_classes(training))

    def _run_sgd(
        self, training: TrainingRound, global_weights: Weights
    ) -> tuple[Weights, float | None]:
        plan, job, backend = training.plan, training.plan.job, self.get_backend(training.plan)
        initial = backend.to_flat_tensor(global_weights.clamp_variances())
        flat = copy_tensor(initial)
        seed = (job.seed + (training.round_number << 32) + training.device_seed) % 2**63
        network = self.create_network(plan, flat, seed)
        if job.class_weight:
            network.class_weights = backend.from_numpy(_compute_class_weights(training))
        step, network.gradient_scale = _create_proximal_step(
            training, backend, flat, initial, len(training.rows)
        )
        for rows in _iter_epoch_rows(training):
            for inputs, targets in iter_batches(
                plan, training.dataset, rows, job.batch_size, global_weights, backend
            ):
                step(network.compute_gradient(inputs, targets))
        network.sync_buffers()
        return backend.to_weights(global_weights.layout, flat), network.compute_mean_loss()

    def _run_dp_sgd(self, training: TrainingRound, global_weights: Weights) -> Weights:
        plan, backend = training.plan, self.get_backend(training.plan)
        initial = backend.to_flat_tensor(global_weights)
        flat = copy_tensor(initial)
        gradient = self.create_private_gradient(plan, flat)
        step, scale = _create_proximal_step(
            training, backend, flat, initial, plan.mean_example_count
        )
        for rows in _iter_poisson_batches(training):
            size = gradient.microbatch_size
            microbatches = iter_batches(plan, training.dataset, rows, size, backend=backend)
            step(gradient(microbatches) * scale)
        return backend.to_weights(global_weights.layout, flat)


def _count_class_examples(training: TrainingRound) -> Array:
    targets = encode_targets(training.plan, training.dataset)[training.rows]
    return np.bincount(targets, minlength=training.plan.output_count)


def _list_common_classes(training: TrainingRound) -> tuple[int, ...]:
    """Return the classes that have enough examples for the defence to count this device's vote."""
    if not training.plan.task.min_class_count:
        return ()
    counts = _count_class_examples(training)
    min_count = max(training.dataset.min_shared_count or 1, COMMON_CLASS_FRACTION * counts.max())
    return tuple(np.flatnonzero(counts >= min_count).tolist())


def _compute_class_weights(training: TrainingRound) -> Array:
    """Return scikit-learn's "balanced" weights for the device's own examples. Their mean is 1."""
    counts = _count_class_examples(training)
    class_count = max(1, int(np.count_nonzero(counts)))
    return np.asarray(len(training.rows) / (class_count * np.maximum(counts, 1)), np.float32)


def _create_proximal_step(
    training: TrainingRound, backend: Backend, flat: Tensor, initial: Tensor, example_count: int
) -> tuple[OptimiserStep, float]:
    """Return a step that moves `flat` towards `initial`, then applies the job's optimiser.

    The second result is the factor on the summed loss's gradient that the step expects.
    """
    job = training.plan.job
    batch_size = min(job.batch_size, max(1, example_count))
    scale = get_gradient_scale(job, batch_size, training.round_number)
    decay_rate = job.weight_decay * batch_size * scale
    block_steps = [
        (block, _create_block_step(training, flat[block], initial[block], decay_rate))
        for block in backend.split_blocks(backend.get_trainable_size(training.plan.layout, flat))
    ]

    if len(block_steps) == 1:  # a gradient has only the trainable values
        return block_steps[0][1], scale

    def step(gradient: Tensor) -> None:
        run_in_parallel(lambda pair: pair[1](gradient[pair[0]]), block_steps)

    return step, scale


def _create_block_step(
    training: TrainingRound, parameters: Tensor, initial_parameters: Tensor, decay_rate: float
) -> OptimiserStep:
    job, round_number = training.plan.job, training.round_number
    optimiser_step = create_optimiser(job, parameters, round_number)
    proximal_rate = min(1.0, job.get_learning_rate(round_number) * job.proximal_coefficient)

    # A weak proximal term is applied once for several steps, in the middle of them. That saves most
    # of a step's memory traffic, and changes the update by less than `MAX_MERGED_PROXIMAL_RATE`.
    max_interval = MAX_MERGED_PROXIMAL_RATE / proximal_rate if proximal_rate else 1
    interval = int(max(1, min(max_interval, MAX_PROXIMAL_INTERVAL)))
    merged_rate, step_indices = 1 - (1 - proximal_rate) ** interval, itertools.count()

    def step(gradient: Tensor) -> None:
        if decay_rate:
            gradient += parameters * decay_rate
        if proximal_rate and next(step_indices) % interval == interval // 2:
            apply_interpolation(parameters, initial_parameters, merged_rate)
        optimiser_step(gradient)

    return step


def _iter_epoch_rows(training: TrainingRound) -> Iterator[Array]:
    """Yield the shuffled rows of each epoch. `step_fraction` can make the last epoch partial."""
    plan, rows, rng = training.plan, training.rows, training.create_rng()
    has_batch_statistics = any(tensor.role == "buffer" for tensor in plan.layout.tensors)
    if has_batch_statistics and len(rows) < 2:
        detail = f"batch norm requires 2 training examples, got {len(rows)}; add more data"
        raise ReasonError(ReasonCode.TOO_FEW_EXAMPLES, detail)
    epoch_count = training.step_fraction * plan.job.epochs
    for epoch in range(math.ceil(epoch_count)):
        row_count = math.ceil(min(1, epoch_count - epoch) * len(rows))
        if has_batch_statistics and row_count % plan.job.batch_size == 1:
            row_count -= 1  # a last batch of one example has no variance
        yield rng.permutation(rows)[:row_count]


def _iter_poisson_batches(training: TrainingRound) -> Iterator[Array]:
    """Yield each DP-SGD step's rows: every row is included independently, at `plan.sample_rate`.

    The rate and the number of steps come from the plan, never from the device's example count. The
    draws use the operating system's entropy, not a seed.
    """
    plan, rows = training.plan, training.rows
    for _ in range(math.ceil(min(training.step_fraction, 1) * plan.step_count)):
        uniform_draws = np.frombuffer(os.urandom(8 * len(rows)), np.uint64) / 2.0**64
        yield rows[uniform_draws < plan.sample_rate]
