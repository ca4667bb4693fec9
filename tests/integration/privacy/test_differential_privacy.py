"""Differential privacy: releases have the calibrated noise, and the owner's policy applies."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from support.datasets import make_blobs
from support.distributions import assert_gaussian
from support.recording_fleet import (
    DECLARED_SCHEMA,
    LOCAL_DP_KEYS,
    RecordingFleet,
    make_outer_loop,
    make_plan_and_weights,
    make_train_request,
)

from edge_agent.data.dataset import Dataset
from edge_agent.policy import OwnerPolicy, read_policy
from edge_agent.training.learner import InMemoryLearner
from edge_agent.training.registry import get_trainer
from edge_agent.worker.request_handler import REDACTED_REFUSAL
from mec_core.errors import MecflError
from mec_core.messages import (
    DescribeRequest,
    EvaluateRequest,
    QueryResponse,
    Update,
)
from mec_core.privacy.noise import clip_norm
from mec_core.privacy.queries import CorrectCountQuery, ExampleCountQuery, SumQuery
from mec_core.reasons import ReasonCode
from mec_core.tensors.compression import encode_vector
from mecfl.simulator.devices import create_simulated_device

NO_LEARNING_KEYS = {
    "learning_rate": 1e-12,
    "proximal": 0,
    "defence": "none",
    "compression": "float32",
}


@pytest.mark.parametrize(
    ("privacy", "protection", "variance_factor"),
    [
        ("local", "tls", 4),
        ("local", "sealed", 4),
        ("distributed", "sealed", 4 / 2),  # a quorum of 3, less one member that knows its noise
        ("central", "tls", 1),
        ("central", "sealed", 1),
    ],
)
def test_every_coordinate_has_the_calibrated_noise(privacy, protection, variance_factor):
    """The learning rate is negligible, so weights, biases and buffers change only by noise."""
    keys = (
        LOCAL_DP_KEYS
        | NO_LEARNING_KEYS
        | {"privacy": privacy, "protection": protection, "epsilon": 1}
    )
    fleet = RecordingFleet([make_blobs(n, row_count=20) for n in range(4)])
    loop = make_outer_loop(fleet, **keys, model="dense:4 batch-norm", rounds=40, evaluate_every=0)
    trajectory = [
        loop.checkpoint.weights.vector,
        *(loop.run_round().weights.vector for _ in range(39)),
    ]
    standard_deviation = 2 * loop.checkpoint.plan.noise_multiplier * variance_factor**0.5 / 4
    assert_gaussian(np.diff(trajectory, axis=0), standard_deviation)


def test_dp_sgd_adds_noise_for_an_empty_batch():
    keys = NO_LEARNING_KEYS | {"epsilon": 1000, "learning_rate": 1, "batch_size": 2, "clip": 0.5}
    plan, weights = make_plan_and_weights(3.0, mean_example_count=8, model="mlp:4", **keys)
    unknown_labels = np.full(5, 77)  # such examples are skipped, so every batch is empty
    device = create_simulated_device("d", Dataset(make_blobs(0).x[:5], unknown_labels))
    samples = [
        device.handle_request(make_train_request(plan, weights, n + 1)).delta.decode()
        for n in range(40)
    ]
    assert_gaussian(np.array(samples), 3 * 0.5 / 2 * plan.step_count**0.5)


@pytest.mark.parametrize("model", ["mlp:8", "conv:3 tanh max-pool dense:5 relu"])
def test_dp_sgd_sums_the_clipped_per_example_gradients(model):
    schema = {"shape": [1, 4, 4], "classes": ["0", "1"], "mean": [0], "scale": [1]}
    plan, weights = make_plan_and_weights(schema=schema, model=model, epsilon=8, clip=0.7)
    flat, generator = torch.tensor(weights.vector), torch.Generator().manual_seed(0)
    x, y = torch.randn(7, 1, 4, 4, generator=generator) * 3, torch.tensor([0, 1] * 3 + [0])
    x[6] = torch.inf
    trainer = get_trainer(plan.job)
    gradients = [
        trainer.create_network(plan, flat).compute_gradient(x[n : n + 1], y[n : n + 1]).numpy()
        for n in range(6)
    ]
    expected = sum(clip_norm(gradient, 0.7) for gradient in gradients)
    assert np.allclose(
        trainer.create_private_gradient(plan, flat).sum_clipped_gradients(x, y), expected, atol=1e-5
    )


def test_private_holdout_split_depends_only_on_the_secret_seed():
    checkpoint = make_outer_loop(
        RecordingFleet(3), epsilon=100, declared=DECLARED_SCHEMA, holdout=0.5
    ).checkpoint
    first, restarted, other = (
        InMemoryLearner("d", make_blobs(0), secret_seed).evaluate_model(
            checkpoint.plan, checkpoint.weights
        )
        for secret_seed in (1, 1, 2)
    )
    assert first == restarted != other


def test_noise_does_not_depend_on_the_job_seed():
    first, second = (make_outer_loop(RecordingFleet(2), **LOCAL_DP_KEYS).run() for _ in range(2))
    assert first.weights.digest != second.weights.digest


@pytest.mark.parametrize(
    ("policy", "keys"),
    [
        (OwnerPolicy(min_protection="grouped"), {}),
        (OwnerPolicy(min_protection="grouped"), {"auto_cluster": True}),
        (OwnerPolicy(min_protection="sealed"), {"protection": "grouped"}),
        (OwnerPolicy(epsilon=8), {"protection": "sealed"}),
        (OwnerPolicy(epsilon=8), LOCAL_DP_KEYS | {"privacy": "central"}),
        (OwnerPolicy(epsilon=8, unit="device"), {"epsilon": 1}),
    ],
)
def test_owner_policy_applies_to_every_request_type(policy, keys):
    plan, weights = make_plan_and_weights(**keys)
    train = make_train_request(plan, weights)
    device = create_simulated_device("d", make_blobs(0), policy)
    query = SumQuery(job=plan.job, data=plan.data, question=ExampleCountQuery(), noise=9)
    for request in (DescribeRequest(plan.job), train, EvaluateRequest(1, train.model), query):
        assert device.handle_request(request).reason.code is ReasonCode.OWNER_POLICY


def test_data_errors_are_redacted_in_a_protected_job():
    device = create_simulated_device("d", make_blobs(0, feature_count=5))
    assert (
        device.handle_request(
            make_train_request(
                *make_plan_and_weights(epsilon=8, mean_example_count=200, noise_multiplier=5)
            )
        )
        == REDACTED_REFUSAL
    )
    noise_only_reply = device.handle_request(
        make_train_request(*make_plan_and_weights(**LOCAL_DP_KEYS))
    )
    assert isinstance(noise_only_reply, Update)


def test_model_with_overflowing_outputs_is_still_evaluated():
    plan, weights = make_plan_and_weights(5, epsilon=8, mean_example_count=200)
    weights.vector[:] = 3e38
    device = create_simulated_device("d", make_blobs(0))
    device.handle_request(EvaluateRequest(1, make_train_request(plan, weights).model))
    query = SumQuery(job=plan.job, data=plan.data, question=CorrectCountQuery(), noise=9)
    assert isinstance(device.handle_request(query), QueryResponse)


def test_worker_imports_no_privacy_library_at_startup():
    modules = "edge_agent.worker.main, edge_agent.training.file_backed_learner"
    script = f"import sys, {modules}; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout
    assert "edge_agent.privacy.enforcer" in loaded.split()
    assert not {"cryptography", "dp_accounting", "opacus", "scipy"} & set(loaded.split())


def test_central_dp_clips_updates_on_the_server():
    def make_oversized_update(update):
        return replace(
            update, delta=encode_vector(np.full(39, 1e6, "f4"), "float32"), example_count=10**6
        )

    loop = make_outer_loop(
        fleet := RecordingFleet(2),
        **LOCAL_DP_KEYS | NO_LEARNING_KEYS | {"privacy": "central", "epsilon": 900},
    )
    fleet.transform_updates = lambda updates: [make_oversized_update(updates[0]), updates[1]]
    initial_vector = loop.checkpoint.weights.vector
    assert np.linalg.norm(loop.run_round().weights.vector - initial_vector) < 1.2


@pytest.mark.parametrize("line", ['unit = "row"', "delta = 1", "share_class_counts = 1"])
def test_invalid_policy_value_is_named_in_the_error(tmp_path, line):
    (path := tmp_path / "policy.toml").write_text(line)
    with pytest.raises(MecflError, match=f"{line.split()[0]} = .*; write"):
        read_policy(path)
