"""The NumPy networks and the shared losses, against torch's autograd."""

import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.factories import make_job
from support.recording_fleet import make_plan_and_weights

from edge_agent.data.dataset import Dataset
from edge_agent.training import backend, dense_layers, threads
from edge_agent.training.learner import InMemoryLearner
from edge_agent.training.losses import LOSSES
from edge_agent.training.registry import get_trainer

SCHEMA = {"shape": [2, 3, 3], "classes": ["0", "1", "2"], "mean": [0, 0], "scale": [1, 1]}


def make_batch():
    inputs = np.random.default_rng(0).standard_normal((9, 2, 3, 3), np.float32)
    return inputs, np.arange(9) % 3


def compute_negative_margins(outputs, targets):
    return outputs.scatter(1, targets[:, None], -torch.inf).amax(1) - outputs[range(9), targets]


def compute_passive_aggressive_loss(inputs, outputs, targets):
    losses = F.relu(1 + compute_negative_margins(outputs, targets))
    step_sizes = losses.detach() / (2 * (1 + inputs.flatten(1).square().sum(1)))
    return losses * (step_sizes / 0.05).clamp(max=1)


def compute_masked_huber_loss(inputs, outputs, targets):
    outputs, targets = outputs.reshape(3, 9), targets[:, :9]
    losses = F.huber_loss(outputs, targets.nan_to_num(), reduction="none")
    return (losses * ~targets.isnan()).mean(1)


CLASSES = np.arange(9) % 3
VALUES = np.linspace(-2, 2, 30, dtype=np.float32)
# For each loss: the output count, the targets and a differentiable implementation.
REFERENCES = {
    "cross_entropy": (3, CLASSES, lambda x, y, t: F.cross_entropy(y, t, reduction="none")),
    "huber": (1, VALUES[:27:3], lambda x, y, t: F.huber_loss(y[:, 0], t, reduction="none")),
    "masked_huber": (
        3,
        np.where(np.arange(30) % 4, VALUES, np.float32("nan")).reshape(3, 10),
        compute_masked_huber_loss,
    ),
    "perceptron": (3, CLASSES, lambda x, y, t: F.relu(compute_negative_margins(y, t))),
    "passive-aggressive": (3, CLASSES, compute_passive_aggressive_loss),
}


@pytest.mark.parametrize("convert", [np.array, torch.tensor])
@pytest.mark.parametrize("name", sorted(LOSSES))
def test_each_loss_and_its_gradient_match_autograd(name, convert):
    output_count, targets, compute_expected = REFERENCES[name]
    outputs = 2 * np.random.default_rng(1).standard_normal((9, output_count), np.float32)
    arrays = make_batch()[0], outputs, targets
    arguments, tensors = list(map(convert, arrays)), list(map(torch.tensor, arrays))
    losses, gradient = map(np.asarray, LOSSES[name](make_job(), *arguments))
    tensors[1].requires_grad_()
    expected = compute_expected(*tensors)
    expected.sum().backward()
    assert gradient.dtype == np.float32
    np.testing.assert_allclose(losses, expected.detach().numpy(), atol=1e-6)
    np.testing.assert_allclose(gradient, tensors[1].grad.numpy(), atol=1e-6)
    np.testing.assert_array_equal(np.asarray(arguments[1]), outputs)


@pytest.mark.parametrize(
    "model", ["logistic", "mlp:7,5", "relu dense:6 tanh dropout:0.5 dense:4 dense:5 relu tanh"]
)
def test_the_backward_pass_matches_autograd(model):
    plan, weights = make_plan_and_weights(schema=SCHEMA, model=model)
    trainer, (inputs, targets) = get_trainer(plan.job), make_batch()
    network = trainer.create_network(plan, weights.vector)
    reference = trainer.create_network(plan, torch.tensor(weights.vector))
    expected = reference.compute_gradient(torch.tensor(inputs), torch.tensor(targets))
    assert np.allclose(network.compute_gradient(inputs, targets), expected.numpy(), atol=1e-5)
    assert network.compute_mean_loss() == pytest.approx(reference.compute_mean_loss())
    assert np.array_equal(inputs, make_batch()[0])


def test_the_gradient_with_dropout_matches_a_finite_difference():
    plan, weights = make_plan_and_weights(schema=SCHEMA, model="dense:50 tanh dropout:0.4")

    def compute_loss_and_gradient(vector, seed=3):
        network = get_trainer(plan.job).create_network(plan, vector, seed)
        gradient = network.compute_gradient(*make_batch())
        return 9 * network.compute_mean_loss(), gradient

    loss, gradient = compute_loss_and_gradient(weights.vector)
    next_loss, _ = compute_loss_and_gradient(weights.vector + 1e-4 * gradient)
    assert next_loss - loss == pytest.approx(1e-4 * gradient @ gradient, rel=0.01)
    assert compute_loss_and_gradient(weights.vector, seed=4)[0] != loss


def test_a_split_model_has_the_same_digest_on_any_number_of_threads(monkeypatch):
    plan, weights = make_plan_and_weights(schema=SCHEMA, model="mlp:300,260", optimiser="adam")

    def train_on(thread_count):
        monkeypatch.setattr(threads, "_thread_count", thread_count)
        learner = InMemoryLearner("d", Dataset(*make_batch()))
        return learner.train_local_model(plan, weights, 1)[0]

    unsplit = train_on(1)
    monkeypatch.setattr(dense_layers, "MIN_SPLIT_PRODUCT_SIZE", 0)
    monkeypatch.setattr(backend, "BLOCK_SIZE", 7000)
    assert len({train_on(thread_count).digest for thread_count in (1, 2, 5)}) == 1
    assert np.mean(np.abs(train_on(3).vector - unsplit.vector) < 1e-6) > 0.999


NO_TORCH_SCRIPT = """
import sys
import numpy as np
import edge_agent.worker.main, edge_agent.training.file_backed_learner, mecfl.simulator.run
from edge_agent.data.dataset import Dataset
from edge_agent.training.learner import InMemoryLearner
from edge_agent.training.personalisation import personalise_model
from mec_core.job.config import Job
from mec_server.initialisation.initial_checkpoint import create_initial_checkpoint
from mecfl.simulator.devices import create_simulated_device
from mecfl.simulator.fleet import SimulatedFleet

dataset = Dataset(np.random.default_rng(0).random((400, 3), np.float32), np.arange(400) % 2)
for keys in [
    {"model": "mlp:4"},
    {"model": "linear", "task": "regression"},
    {"task": "forecast", "window": 8},
    {"task": "anomaly", "window": 8},
]:
    fleet = SimulatedFleet({"d": create_simulated_device("d", dataset)})
    initial = create_initial_checkpoint(Job(name="j", **keys), fleet)
    learner = InMemoryLearner("d", dataset)
    learner.train_local_model(initial.plan, initial.weights, 1)
    personalise_model(learner, initial.plan, initial.weights, 1)
assert "torch" not in sys.modules
"""


def test_dense_models_train_calibrate_and_personalise_without_torch():
    subprocess.run([sys.executable, "-c", NO_TORCH_SCRIPT], check=True)
