"""Plug-ins as people write them, their ONNX graphs, and their gradients under DP-SGD."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file
from support.datasets import make_blobs
from support.factories import make_fleet, make_job, train_job
from support.models import make_blob_fleet, run_onnx_export, use_fast_exporter
from support.recording_fleet import RecordingFleet
from torch import nn

from edge_agent.data.dataset import Dataset
from edge_agent.errors import PolicyRefusalError
from edge_agent.training.learner import InMemoryLearner
from edge_agent.training.plugin_module import PluginModule, register_plugin
from edge_agent.training.registry import get_trainer
from edge_agent.training.tracing import trace_model
from mec_core.data.schema import Schema
from mec_core.errors import ConfigError
from mec_core.job.plan import Plan
from mec_core.tensors.weights import Weights
from mec_server.initialisation.initial_checkpoint import create_initial_checkpoint
from mec_server.jobs.loop_factory import create_outer_loop

SCHEMA = Schema(shape=(12,), classes=("0", "1", "2"), mean=(0,) * 12, scale=(1,) * 12)


@pytest.fixture(autouse=True)
def fast_exporter(monkeypatch, request):
    if not request.node.get_closest_marker("system"):
        use_fast_exporter(monkeypatch)


class FunctionModule(nn.Module):
    """Its forward pass is `function(self, x)`, with `layers` as attributes."""

    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, x):
        return self.function(self, x)


def make_head_factory(function, **attributes):
    return lambda shape, count: FunctionModule(
        function, head=nn.Linear(math.prod(shape), count), **attributes
    )


def make_plugin_job(factory, **keys):
    register_plugin("test", factory)
    return make_job(model="plugin:test", **keys)


def make_plan_and_weights(factory, **keys):
    plan = Plan(job=make_plugin_job(factory, **keys), data=SCHEMA)
    module = PluginModule(plan)
    plan = plan.replace(tensor_specs=module.get_tensor_specs())
    state = {name: tensor.detach().numpy() for name, tensor in module.get_state().items()}
    return plan, Weights.from_tensors(plan.layout, state)


FACTORIES = {
    "tuple": make_head_factory(lambda m, x: (m.head(x), x)),
    "training tuple": make_head_factory(lambda m, x: (m.head(x), x) if m.training else m.head(x)),
    "mapping": make_head_factory(lambda m, x: {"features": x, "logits": m.head(x)}),
    "lazy": lambda shape, count: nn.LazyLinear(count),
    "bfloat16": lambda shape, count: nn.Linear(shape[0], count, dtype=torch.bfloat16),
}


@pytest.mark.parametrize("name", FACTORIES)
def test_a_common_kind_of_plugin_trains_and_exports(name):
    final = train_job(make_plugin_job(FACTORIES[name], epochs=5), make_blob_fleet(2))
    assert final.report.meta["accuracy"] > 0.9 and not final.plan.tensor_specs.warning
    dataset = make_blobs(9)
    assert (
        np.mean(run_onnx_export(final.plan, final.weights, dataset)[0] == dataset.y.astype(str))
        > 0.9
    )


@pytest.mark.parametrize("convert", [lambda x: x, lambda x: x.long().clamp(0, 49)])
def test_an_embedding_receives_unscaled_integers(convert):
    def build_module(shape, count):
        return FunctionModule(
            lambda m, x: m.embedding(convert(x)).sum(1), embedding=nn.Embedding(50, count)
        )

    tokens = np.random.default_rng(0).integers(50, size=(600, 1))
    dataset = Dataset(tokens.astype(np.float32), tokens[:, 0] % 2)
    job = make_plugin_job(build_module, learning_rate=20, proximal=0)
    final = train_job(job, make_fleet(dataset))
    predictions = run_onnx_export(final.plan, final.weights, dataset)[0]
    assert np.mean(predictions == dataset.y.astype(str)) > 0.95


def test_a_plugins_own_loss_is_used():
    def compute_loss(result, targets):
        return F.cross_entropy(result["logits"], (targets + 1) % 3)

    factory = make_head_factory(lambda m, x: {"logits": m.head(x)}, compute_loss=compute_loss)
    assert train_job(make_plugin_job(factory), make_blob_fleet(2)).report.meta["accuracy"] < 0.1


def test_frozen_batch_norm_keeps_its_statistics():
    def build_module(shape, count):
        return nn.Sequential(nn.BatchNorm1d(12).requires_grad_(False), nn.Linear(12, count))

    plan, weights = make_plan_and_weights(build_module)
    assert {spec.role for spec in plan.layout.tensors if spec.name.startswith("0.")} == {"frozen"}
    network = get_trainer(plan.job).create_network(plan, torch.tensor(weights.vector), seed=0)
    network(torch.full((4, 12), 5.0))
    assert not network.module.inner[0].running_mean.any()


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda m, x: m.head(x) if x.mean() > 0.3 else -m.head(x), "outputs differ"),
        (lambda m, x: m.head(x.view(len(x), -1)), "on a batch of 1"),
    ],
)
def test_a_wrong_graph_is_reported_before_training_and_never_returned(function, cause):
    job = make_plugin_job(make_head_factory(function))
    initial = create_initial_checkpoint(job, make_blob_fleet(1))
    assert cause in initial.plan.tensor_specs.warning
    with pytest.raises(ConfigError, match=cause):
        trace_model(initial.plan, initial.weights)


@pytest.mark.system
def test_the_current_exporter_exports_what_the_older_one_cannot():
    def pool_and_classify(module, x):
        return module.head(F.adaptive_avg_pool2d(x.view(-1, 1, 3, 4), 3).flatten(1))

    job = make_plugin_job(
        lambda _, count: FunctionModule(pool_and_classify, head=nn.Linear(9, count))
    )
    final, dataset = train_job(job, make_blob_fleet(2)), make_blobs(9)
    assert not final.plan.tensor_specs.warning
    assert (
        np.mean(run_onnx_export(final.plan, final.weights, dataset)[0] == dataset.y.astype(str))
        > 0.8
    )


def test_a_bfloat16_checkpoint_is_converted(tmp_path):
    state = {"0.weight": torch.full((3, 12), 1.5), "0.bias": torch.tensor([-2.0, 0.25, 3.0])}
    save_file({name: tensor.bfloat16() for name, tensor in state.items()}, path := tmp_path / "w")
    job = make_job(model="logistic")
    initial = create_initial_checkpoint(job, make_blob_fleet(1), initial_weights_path=path)
    assert all(np.array_equal(t, state[name]) for name, t in initial.weights.to_tensors().items())


def build_stateful_block():
    def add_previous(module, x):
        result, module.previous = x + module.previous, x.detach().mean(0)
        return result

    return FunctionModule(add_previous, previous=0.0)


# Each maps 12 values to 12.
BLOCKS = {
    "dense": lambda: nn.Linear(12, 12),
    "in-place ReLU": lambda: nn.Sequential(nn.Linear(12, 12), nn.ReLU(inplace=True)),
    "reused weight": lambda: FunctionModule(
        lambda m, x: F.linear(m.layer(x).tanh(), m.layer.weight), layer=nn.Linear(12, 12)
    ),
    "bare parameter": lambda: FunctionModule(
        lambda m, x: x * m.gain, gain=nn.Parameter(torch.ones(12))
    ),
    "batch norm": lambda: nn.BatchNorm1d(12),
    "frozen batch norm": lambda: nn.BatchNorm1d(12).requires_grad_(False),
    "layer norm": lambda: nn.LayerNorm(12),
    "LSTM": lambda: FunctionModule(
        lambda m, x: m.lstm(x.view(-1, 3, 4))[0][:, -1], lstm=nn.LSTM(4, 12, batch_first=True)
    ),
    "batch mean": lambda: FunctionModule(lambda m, x: x - x.mean(0) / 2),
    "batch deviation": lambda: FunctionModule(lambda m, x: x / x.std(0)),
    "hidden state": build_stateful_block,
}
REFUSED_BLOCKS = {"batch mean", "batch deviation", "hidden state"}


@pytest.mark.filterwarnings("ignore:std")
@settings(max_examples=40)
@given(st.lists(st.sampled_from(list(BLOCKS)), min_size=1, max_size=3), st.integers(0, 5))
def test_removing_a_record_changes_the_clipped_sum_by_at_most_clip(block_names, removed_index):
    def build_module(shape, count):
        return nn.Sequential(*(BLOCKS[name]() for name in block_names), nn.Linear(12, count))

    plan, weights = make_plan_and_weights(build_module, epsilon=8, clip=0.1)
    learner = InMemoryLearner("d", make_blobs(0))
    if REFUSED_BLOCKS.intersection(block_names):
        with pytest.raises(PolicyRefusalError, match=r"mixes the examples|keeps state"):
            learner.validate_plan(plan)
        return
    learner.validate_plan(plan)
    gradient = get_trainer(plan.job).create_private_gradient(plan, torch.tensor(weights.vector))
    inputs = 3 * torch.randn(6, 12, generator=torch.Generator().manual_seed(0))
    targets, is_kept = torch.arange(6) % 3, torch.arange(6) != removed_index
    total = gradient.sum_clipped_gradients(inputs, targets)
    change = total - gradient.sum_clipped_gradients(inputs[is_kept], targets[is_kept])
    assert 0.09 < change.norm() <= 0.1 * (1 + 1e-4)


def build_frozen_backbone(shape, count):
    backbone = nn.Sequential(nn.Linear(12, 4000), nn.Linear(4000, 12)).requires_grad_(False)
    return nn.Sequential(backbone, nn.Linear(12, count))


@pytest.mark.parametrize(
    "keys",
    [{"defence": "rafl"}, {"protection": "sealed", "defence": "none"}, {"participation": 0.5}],
)
def test_frozen_tensors_are_sent_to_each_device_only_once(keys):
    job = make_plugin_job(build_frozen_backbone, rounds=8, selection="in-turn", **keys)
    fleet = RecordingFleet(4)
    initial = create_initial_checkpoint(job, fleet)
    checkpoints = list(create_outer_loop(initial, fleet, secret_seed=0).iter_rounds())
    assert initial.plan.update_size == 39 and checkpoints[0].report.bytes > 400_000
    assert max(checkpoint.report.bytes for checkpoint in checkpoints[3:]) < 10_000
    assert np.array_equal(checkpoints[-1].weights.vector[39:], initial.weights.vector[39:])
    assert checkpoints[-1].report.meta["loss"] < 1
