import numpy as np
import pytest
import torch
from support.datasets import make_blobs
from support.factories import make_fleet, make_job
from torch import nn

from edge_agent.data.dataset import Dataset
from edge_agent.training import trainer
from edge_agent.training.backend import NUMPY_BACKEND
from edge_agent.training.learner import InMemoryLearner
from edge_agent.training.optimisers import create_optimiser, get_gradient_scale
from edge_agent.training.sequential import SequentialTrainer
from edge_agent.training.torch_backend import TORCH_BACKEND
from mec_core.job.config import Job
from mec_server.initialisation.initial_checkpoint import create_initial_checkpoint


@pytest.mark.parametrize("proximal", [0, 2])
def test_the_inner_loop_is_sgd_on_the_proximal_loss(proximal):
    """Compares RAFL's Eq. 2 and 3 with torch's modules, autograd and optimiser."""
    dataset = make_blobs(0, row_count=40)
    job = Job(name="j", model="mlp:7,5", epochs=3, batch_size=40, holdout=0, proximal=proximal)
    initial = create_initial_checkpoint(job, make_fleet(dataset))
    personal, example_count = InMemoryLearner("pi", dataset).train_local_model(
        initial.plan, initial.weights, round_number=1
    )

    model = nn.Sequential(nn.Linear(12, 7), nn.ReLU(), nn.Linear(7, 5), nn.ReLU(), nn.Linear(5, 3))
    global_vector = torch.from_numpy(initial.weights.vector)
    nn.utils.vector_to_parameters(global_vector.clone(), model.parameters())
    inputs = torch.from_numpy((dataset.x - dataset.x.mean(0)) / dataset.x.std(0))
    optimiser = torch.optim.SGD(model.parameters(), job.learning_rate)
    for _ in range(job.epochs):
        optimiser.zero_grad()
        local_vector = nn.utils.parameters_to_vector(model.parameters())
        loss = nn.functional.cross_entropy(model(inputs), torch.from_numpy(dataset.y))
        (loss + proximal / 2 * (local_vector - global_vector).square().sum()).backward()
        optimiser.step()

    assert example_count == 40
    expected = nn.utils.parameters_to_vector(model.parameters()).detach().numpy()
    assert np.allclose(personal.vector, expected, atol=1e-5)


def test_merging_weak_proximal_steps_hardly_changes_the_update(monkeypatch):
    dataset = make_blobs(0)

    def compute_delta(proximal):
        job = make_job(model="mlp:7", epochs=10, proximal=proximal, defence="rafl")
        initial = create_initial_checkpoint(job, make_fleet(dataset))
        learner = InMemoryLearner("pi", dataset)
        return learner.compute_update(initial.plan, initial.weights, 1).to_vector()

    merged, unregularised = compute_delta(0.01), compute_delta(0)
    monkeypatch.setattr(trainer, "MAX_PROXIMAL_INTERVAL", 1)
    exact = compute_delta(0.01)
    error = np.linalg.norm(merged - exact)
    assert 0 < error < trainer.MAX_MERGED_PROXIMAL_RATE * np.linalg.norm(exact)
    assert error < 0.25 * np.linalg.norm(unregularised - exact)


@pytest.mark.parametrize("convert", [torch.Tensor.numpy, torch.Tensor.detach])
@pytest.mark.parametrize(
    ("name", "create_reference"),
    [
        ("sgd", lambda parameters: torch.optim.SGD(parameters, 0.05)),
        ("momentum", lambda parameters: torch.optim.SGD(parameters, 0.01, 0.9)),
        ("adam", torch.optim.Adam),
    ],
)
def test_each_optimiser_matches_torch(name, create_reference, convert):
    actual, expected = torch.ones(5), torch.ones(5)
    job = make_job(optimiser=name)
    step = create_optimiser(job, convert(actual), round_number=1)
    reference = create_reference([expected])
    for gradient in torch.randn(20, 5, generator=torch.Generator().manual_seed(0)):
        expected.grad = gradient / 4
        reference.step()
        step(convert(gradient * get_gradient_scale(job, batch_size=4, round_number=1)))
    assert torch.allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize("backend", [NUMPY_BACKEND, TORCH_BACKEND])
@pytest.mark.parametrize("model", ["logistic", "tanh"])
def test_class_weight_weight_decay_and_training_loss_match_torch(monkeypatch, model, backend):
    monkeypatch.setattr(SequentialTrainer, "get_backend", lambda self, plan: backend)
    blobs = make_blobs(0, row_count=40)
    dataset = Dataset(blobs.x, (np.arange(40) < 4).astype(int))
    keys = {"class_weight": "balanced", "weight_decay": 0.3, "batch_size": 40, "holdout": 0}
    initial = create_initial_checkpoint(make_job(model=model, **keys), make_fleet(dataset))
    update = InMemoryLearner("pi", dataset).compute_update(initial.plan, initial.weights, 1)

    layer = nn.Linear(12, 2)
    nn.utils.vector_to_parameters(torch.tensor(initial.weights.vector), layer.parameters())
    inputs = torch.from_numpy(dataset.preprocess_inputs(np.arange(40), initial.plan.data))
    outputs, targets = layer(inputs.tanh() if model == "tanh" else inputs), torch.tensor(dataset.y)
    nn.functional.cross_entropy(outputs, targets, torch.tensor([40 / 72, 40 / 8])).backward()
    torch.optim.SGD(layer.parameters(), 0.05, weight_decay=0.3).step()
    expected = nn.utils.parameters_to_vector(layer.parameters()).detach().numpy()
    assert np.allclose(update.personal.vector, expected, atol=1e-6)
    assert update.train_loss == pytest.approx(nn.functional.cross_entropy(outputs, targets).item())
