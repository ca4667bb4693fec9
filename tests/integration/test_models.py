from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file
from support.datasets import make_blobs
from support.factories import make_fleet, make_job, train_job
from support.models import (
    PLUGIN_MODEL,
    install_mixed_tensor_plugin,
    make_blob_fleet,
    preprocess_all_inputs,
)

from edge_agent.data.dataset import Dataset
from edge_agent.inference.predictor import Predictor
from edge_agent.training.learner import InMemoryLearner
from edge_agent.training.registry import get_trainer
from edge_agent.training.torch_backend import ALIGNMENT, DEVICE, TORCH_BACKEND, get_tensor_views
from edge_agent.training.tracing import trace_model
from mec_core.errors import MecflError
from mec_core.export.serialisation import load_model, save_model
from mec_core.job.plan import TensorSpecs
from mec_core.messages import DescribeRequest
from mec_core.reasons import ReasonCode
from mec_core.tensors.compression import encode_vector
from mec_core.tensors.weights import TensorSpec, create_random_weights
from mec_server.initialisation.initial_checkpoint import create_initial_checkpoint
from mec_server.rounds.fleet import TooFewDevicesError
from mec_server.rounds.server_optimiser import ServerOptimiser
from mecfl.simulator.environment import build_environment
from mecfl.simulator.scenario import Scenario

AUTOFL_LISTING_4 = [
    *(
        layer
        for filters in (32, 64, 128)
        for layer in [*[f"conv:{filters}", "relu"] * 2, "batch-norm", "max-pool", "dropout:0.25"]
    ),
    *(
        layer
        for units, rate in [(512, 0.5), (256, 0.4), (64, 0.3)]
        for layer in [f"dense:{units}", "relu", "batch-norm", f"dropout:{rate}"]
    ),
]


@pytest.fixture(autouse=True)
def installed_plugin(monkeypatch, tmp_path):
    install_mixed_tensor_plugin(monkeypatch, tmp_path)


def make_dataset_for(model):
    """Return flat examples for the plug-in, and 8×8 images for any other model."""
    if model == PLUGIN_MODEL:
        return make_blobs(0)
    blobs = make_blobs(0, row_count=33, feature_count=64)
    return Dataset(blobs.x.reshape(-1, 1, 8, 8), blobs.y)


@pytest.mark.parametrize(
    "model", ["mlp:8,8", "cnn:8", AUTOFL_LISTING_4, "conv:4,5 tanh average-pool", PLUGIN_MODEL]
)
def test_onnx_probabilities_match_torch(tmp_path, model):
    dataset = make_dataset_for(model)
    final = train_job(make_job(model=model, optimiser="adam", holdout=0), make_fleet(dataset))
    plan, weights = final.plan, final.weights
    arrays = {"graph": np.frombuffer(trace_model(plan, weights), np.uint8)}
    save_model(tmp_path / "model", plan, weights, arrays)
    ((class_names, actual),) = Predictor(tmp_path / "model").predict_batches(dataset)
    network = get_trainer(plan.job).create_network(plan, torch.from_numpy(weights.vector))
    logits = network(torch.from_numpy(preprocess_all_inputs(dataset, plan)))
    expected = logits.softmax(1).detach().numpy()
    assert np.abs(actual - expected).max() < 1e-4
    assert class_names.tolist() == [plan.data.classes[index] for index in expected.argmax(1)]


@pytest.mark.parametrize(
    "model", ["dense:7 batch-norm", "conv:3 batch-norm relu max-pool dense:5", PLUGIN_MODEL]
)
def test_gpu_alignment_padding_does_not_change_the_model(monkeypatch, model):
    def train_on(device):
        monkeypatch.setattr("edge_agent.training.torch_backend.DEVICE", device)
        job = make_job(model=model, optimiser="momentum", compression="float32")
        return train_job(job, make_fleet(make_dataset_for(model))).weights

    unpadded = train_on(torch.device("cpu"))
    monkeypatch.setitem(ALIGNMENT, "cpu", ALIGNMENT["cuda"])
    padded = train_on(DEVICE)
    assert np.allclose(padded.vector, unpadded.vector, atol=1e-3)
    assert padded.digest == train_on(DEVICE).digest
    flat = TORCH_BACKEND.to_flat_tensor(padded)
    offsets = [view.storage_offset() for view in get_tensor_views(padded.layout, flat).values()]
    assert len(flat) > len(padded.vector) and not any(offset % 64 for offset in offsets)


def test_buffers_are_averaged_and_frozen_tensors_are_unchanged(tmp_path):
    keys = {"defence": "none", "beta": 2, "server_momentum": 0.5, "compression": "float32"}
    fleet, job = make_blob_fleet(), make_job(model=PLUGIN_MODEL, rounds=2, holdout=0, **keys)
    initial = create_initial_checkpoint(job, fleet)
    final = train_job(job, fleet, initial)
    before, after = initial.weights.to_tensors(), final.weights.to_tensors()
    assert after["batch_count"] == pytest.approx(2 * 7)  # 7 batches per round, not scaled by β
    for name in ("frozen.weight", "order", "mask", "norm.num_batches_tracked"):
        assert (after[name] == before[name]).all()
    assert (after["norm.running_var"] != before["norm.running_var"]).all()
    save_model(tmp_path / "model", final.plan, final.weights)
    assert load_model(tmp_path / "model").weights.to_tensors()["order"].dtype == np.int64


def test_batch_norm_statistics_are_the_mean_over_devices():
    job = make_job(model="dense:8 batch-norm relu", rounds=1, holdout=0, compression="float32")
    initial = create_initial_checkpoint(job, fleet := make_blob_fleet())
    learners = [InMemoryLearner(f"d{index}", make_blobs(index)) for index in range(3)]
    local_models = [
        learner.train_local_model(initial.plan, initial.weights, 1)[0] for learner in learners
    ]
    expected = np.mean([weights.to_tensors()["1.running_var"] for weights in local_models], axis=0)
    final = train_job(job, fleet, initial)
    assert final.weights.to_tensors()["1.running_var"] == pytest.approx(expected, abs=1e-6)
    assert (expected != 1).all()


def test_server_momentum_applies_to_parameters_and_not_to_buffers():
    job = make_job(model="batch-norm", server_momentum=0.5)
    plan = create_initial_checkpoint(job, make_blob_fleet()).plan
    optimiser, mean_delta = ServerOptimiser(plan), np.ones(plan.layout.size, np.float32)
    optimiser.compute_step(mean_delta)
    parameters, buffers = np.split(optimiser.compute_step(mean_delta), [plan.layout.trainable_size])
    assert set(parameters) == {1.5} and set(buffers) == {1}


def test_one_device_cannot_determine_a_plugins_initial_weights():
    job, fleet, forged_senders = make_job(model=PLUGIN_MODEL), make_blob_fleet(), []
    expected_digest = create_initial_checkpoint(job, fleet).weights.digest

    def craft_first_update(updates):
        forged_senders.append(updates[0].sender)
        return [replace(updates[0], delta=encode_vector(updates[0].delta.decode() + 9, "float32"))]

    fleet.transform_updates = craft_first_update
    assert create_initial_checkpoint(job, fleet).weights.digest == expected_digest
    assert len(forged_senders) == 1


def test_one_device_cannot_determine_a_plugins_layout():
    job, fleet = make_job(model=PLUGIN_MODEL), make_blob_fleet()
    expected_digest = create_initial_checkpoint(job, fleet).weights.digest
    forged_specs = TensorSpecs(tensors=(TensorSpec("w", (10**12,)),))
    handle_honestly = fleet.participants["d0"].handle_request
    fleet.participants["d0"].handle_request = lambda request: (
        forged_specs if request.data else handle_honestly(DescribeRequest(request.job))
    )
    initial = create_initial_checkpoint(job, fleet)
    assert initial.weights.digest == expected_digest
    assert initial.report.absent_codes == {"d0": ReasonCode.PLUGIN_MISMATCH}


def test_a_job_can_name_only_an_installed_plugin():
    with pytest.raises(TooFewDevicesError, match=r"plugin:os\.system is not installed"):
        create_initial_checkpoint(make_job(model="plugin:os.system"), make_blob_fleet())


def test_initial_tensors_are_matched_by_name_and_not_by_position(tmp_path):
    path, job = tmp_path / "w.safetensors", make_job(model="dense:12 dense:12")

    def start_from(tensors):
        save_file(tensors, path)
        return create_initial_checkpoint(job, make_blob_fleet(), initial_weights_path=path)

    specs = create_initial_checkpoint(job, make_blob_fleet()).plan.layout.tensors
    state = {spec.name: np.full(spec.shape, index, "f2") for index, spec in enumerate(specs[::-1])}
    loaded = start_from(state).weights.to_tensors()
    assert all((loaded[name] == tensor).all() for name, tensor in state.items())
    with pytest.raises(MecflError, match=r"'3\.weight' that the model lacks"):
        start_from(state | {"3.weight": state["0.weight"] + 0.5})
    tied = start_from(state | {"3.weight": state["0.weight"]})  # a copy, as of a shared weight
    assert tied.weights.digest == start_from(state).weights.digest
    with pytest.raises(MecflError, match=r"no tensor '0\.weight'"):
        start_from({f"net.{name}": tensor for name, tensor in state.items()})


def test_a_job_that_starts_from_another_keeps_its_scaling(tmp_path):
    previous = train_job(make_job(), make_blob_fleet())
    save_model(tmp_path / "model", previous.plan, previous.weights)
    fleet = make_fleet(make_blobs(7), make_blobs(8, feature_count=5))
    initial = create_initial_checkpoint(
        make_job(name="next"), fleet, initial_weights_path=tmp_path / "model"
    )
    assert initial.weights.digest == previous.weights.digest
    assert initial.plan.data.mean == previous.plan.data.mean
    assert list(initial.report.absent) == ["d1"]


def test_regression_learns_and_predicts_in_the_units_of_the_label(tmp_path):
    datasets = [Dataset(x, 1000 + 50.5 * x[:, 0]) for x in (make_blobs(0).x, make_blobs(1).x)]
    with pytest.raises(TooFewDevicesError, match='set task = "regression"'):
        create_initial_checkpoint(make_job(), make_fleet(*datasets))
    final = train_job(make_job(task="regression", model="linear", rounds=40), make_fleet(*datasets))
    save_model(tmp_path / "model", final.plan, final.weights)
    ((predictions,),) = Predictor(tmp_path / "model").predict_batches(datasets[0])
    assert final.report.meta["r2"] > 0.99 and np.abs(predictions - datasets[0].y).mean() < 5


def test_under_label_skew_personalisation_beats_the_meta_model_and_local_only_training():
    environment = build_environment(Scenario(devices=20, partition="shards:2", attack="none"))
    datasets = list(environment.device_datasets.values())
    final = train_job(make_job(rounds=30, holdout=0.3), make_fleet(*datasets[:15]))
    assert final.report.personal["accuracy"] > final.report.meta["accuracy"]
    plan = final.plan

    def measure_new_device_accuracy(initial_weights):
        learners = [InMemoryLearner("new", dataset) for dataset in datasets[15:]]
        counts = [
            learner.evaluate_model(plan, learner.train_local_model(plan, initial_weights, 1)[0])
            for learner in learners
        ]
        return plan.task.pool_metrics(counts)["accuracy"]

    random_weights = create_random_weights(plan.layout, 0)
    assert measure_new_device_accuracy(final.weights) > measure_new_device_accuracy(random_weights)


def test_declared_classes_alone_reserve_a_class_that_no_device_has_yet():
    final = train_job(make_job(declared={"classes": ["0", "1", "2", "3"]}), make_blob_fleet())
    assert final.plan.data.classes == ("0", "1", "2", "3") and final.plan.data.shape == (12,)
