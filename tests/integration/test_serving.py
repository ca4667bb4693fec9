"""The device side of deployment: personalisation, the check, and the stored models."""

import os
from dataclasses import replace

import numpy as np
import pytest
from support.datasets import make_blobs
from support.factories import make_fleet, make_job, train_job

from edge_agent.data.dataset import Dataset
from edge_agent.deployment import file_store
from edge_agent.deployment.file_store import FileModelStore
from edge_agent.served_model_file import select_global_model
from edge_agent.state_directory import AgentStateDirectory
from edge_agent.training.deployment_evaluation import evaluate_all_labels
from edge_agent.training.evaluation import evaluate_model
from edge_agent.training.learner import InMemoryLearner
from edge_agent.training.personalisation import personalise_model
from edge_agent.worker.request_handler import RequestHandler
from mec_core.deployment import ModelInstruction, ModelVersion, ServingStatus
from mec_core.errors import MecflError
from mec_core.export.serialisation import load_model, save_model
from mec_core.messages import DeploymentRequest, ModelTransfer, Refusal
from mec_core.reasons import ReasonCode
from mec_core.tensors.compression import encode_vector
from mec_core.tensors.weights import Weights
from mecfl.simulator.environment import build_environment
from mecfl.simulator.scenario import Scenario


@pytest.fixture(scope="module")
def good():
    return train_job(make_job(name="good", model="logistic"), make_fleet(*map(make_blobs, (0, 1))))


@pytest.fixture(scope="module")
def useless(good):
    return replace_weights(good, -good.weights.vector)


class Board:
    def __init__(self, directory, dataset=None):
        self.model_path = AgentStateDirectory(directory).personal_model_path
        self.status_path = directory / "serving.json"
        self.store = FileModelStore(AgentStateDirectory(directory))
        learner = InMemoryLearner("d", make_blobs(2, 1000) if dataset is None else dataset)
        self.handler = RequestHandler("d", learner, model_store=self.store)

    def send(self, action, checkpoint, digest_only=False, **instruction_keys):
        plan, weights = checkpoint.plan, checkpoint.weights
        transfer = ModelTransfer(plan.id, weights.digest, weights.digest)
        if not digest_only:
            transfer = replace(transfer, values=encode_vector(weights.vector, "float32"), plan=plan)
        instruction = ModelInstruction(
            action=action, version=get_version(checkpoint), deployment_id="id", **instruction_keys
        )
        return self.handler.handle_request(DeploymentRequest(instruction, transfer))

    def read_served_digest(self):
        return load_model(self.model_path).weights.digest


def get_version(checkpoint):
    return ModelVersion(model_id="job", round=checkpoint.round, digest=checkpoint.weights.digest)


def replace_weights(checkpoint, vector):
    return replace(checkpoint, weights=Weights(checkpoint.weights.layout, vector))


def replace_job_keys(checkpoint, **keys):
    job = make_job(model="logistic", **keys)
    return replace(checkpoint, plan=checkpoint.plan.replace(job=job, mean_example_count=900))


def test_personalisation_improves_own_classes_and_keeps_missing_ones():
    environment = build_environment(Scenario(partition="shards:2", attack="none", rounds=20))
    datasets = list(environment.device_datasets.values())
    ((test_dataset,),) = environment.test_datasets.values()
    checkpoint = train_job(environment.job, make_fleet(*datasets))
    plan = checkpoint.plan

    def compute_recalls(weights):
        actual, _, correct = np.transpose(evaluate_model(plan, weights, test_dataset).classes)
        return correct / actual

    global_recalls, gains = compute_recalls(checkpoint.weights), []
    for index, dataset in enumerate(datasets):
        learner = InMemoryLearner(f"d{index}", dataset)
        recalls = compute_recalls(personalise_model(learner, plan, checkpoint.weights, 20))
        class_shares = np.bincount(dataset.y, minlength=10) / len(dataset)
        is_missing = class_shares == 0
        assert recalls[is_missing].mean() >= 0.8 * global_recalls[is_missing].mean()
        gains.append((recalls - global_recalls) @ class_shares)
    assert np.mean(gains) > 0.01


def test_serve_stores_both_models_and_publishes_the_status(tmp_path, good):
    board = Board(tmp_path)
    assert board.send("serve", good, digest_only=True).reason.code is ReasonCode.MODEL_MISSING
    status = board.send("serve", good)
    assert (status.deployment_id, status.version) == ("id", get_version(good))
    assert status.is_personalised
    assert ServingStatus.parse(board.status_path.read_bytes(), "the status") == status
    model = load_model(board.model_path)
    assert select_global_model(model).weights.digest == good.weights.digest != model.weights.digest
    assert board.handler.plan is None  # the model cache of a running job is untouched


def test_previous_model_is_restored_from_its_digest_unchanged(tmp_path, good, useless):
    board = Board(tmp_path)
    board.send("serve", good)
    digest = board.read_served_digest()
    board.send("serve", useless, is_forced=True)
    assert board.read_served_digest() != digest
    restarted_board = Board(tmp_path, make_blobs(3))
    for _ in range(2):  # repeating a request must not evict the previous model
        assert restarted_board.send("serve", good, digest_only=True).version == get_version(good)
    assert restarted_board.read_served_digest() == digest
    assert restarted_board.store.load_previous().version == get_version(useless)


@pytest.mark.parametrize("value", [np.nan, 1e38])
def test_non_finite_model_is_not_served_even_if_forced(tmp_path, good, value):
    board = Board(tmp_path)
    board.send("serve", good)
    digest = board.read_served_digest()
    diverged = replace_weights(good, np.full_like(good.weights.vector, value))
    status = board.send("serve", diverged, is_forced=True)
    assert (status.version, board.read_served_digest()) == (get_version(good), digest)
    assert "cannot serve" in status.detail


def test_failed_write_leaves_the_served_model_and_status(tmp_path, good, useless, monkeypatch):
    def fail_to_save(*arguments):
        raise OSError("No space left on device")

    board = Board(tmp_path)
    board.send("serve", good)
    files = {path: path.read_bytes() for path in tmp_path.iterdir()}
    monkeypatch.setattr(file_store, "save_model", fail_to_save)
    assert isinstance(board.send("serve", useless, is_forced=True), Refusal)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == files


def test_board_with_unusable_data_serves_the_meta_model(tmp_path, good):
    board = Board(tmp_path, make_blobs(2, feature_count=5))
    status = board.send("serve", good)
    assert (status.is_personalised, board.read_served_digest()) == (False, good.weights.digest)
    assert "not personalised" in status.detail


def test_board_with_too_few_examples_to_train_serves_the_meta_model(tmp_path):
    checkpoint = train_job(make_job(model="dense:8 batch-norm relu"), make_fleet(make_blobs(0)))
    board = Board(tmp_path, make_blobs(2, row_count=1))
    assert board.send("serve", checkpoint).version == get_version(checkpoint)
    assert board.read_served_digest() == checkpoint.weights.digest


def test_model_from_before_deployments_is_replaced_only_by_one_as_good(tmp_path, good, useless):
    board = Board(tmp_path)
    save_model(board.model_path, good.plan, good.weights)
    with pytest.raises(MecflError, match="--model personal"):
        select_global_model(load_model(board.model_path))
    untrainable = replace_job_keys(useless, learning_rate=1e-9)
    status = board.send("serve", untrainable)
    assert (status.version, board.read_served_digest()) == (None, good.weights.digest)
    assert board.send("serve", good).version == get_version(good)


def test_check_scores_both_models_on_the_same_rows_and_stores_nothing(tmp_path, good, useless):
    board = Board(tmp_path)
    assert board.send("check", good).deployed is None
    assert not list(tmp_path.iterdir())
    board.send("serve", good)
    reply = board.send("check", replace_job_keys(useless, holdout=0.3), recent_count=300)
    assert reply.candidate.examples == reply.deployed.examples > 250
    assert reply.candidate.correct < 0.1 * reply.deployed.correct
    assert 0 < reply.recent.examples < reply.candidate.examples / 2


def test_check_withholds_the_counts_of_a_few_recent_examples(tmp_path, good):
    assert Board(tmp_path).send("check", good, recent_count=4).recent is None


def test_recent_images_are_found_by_modification_time(tmp_path, good):
    dataset = make_blobs(2, 30)
    paths = [tmp_path / f"{row}.png" for row in range(30)]
    for path, label in zip(paths, dataset.y, strict=True):
        path.touch()
        os.utime(path, (0, 2 if label == 0 else 1))
    dataset = replace(dataset, image_paths=np.array(list(map(str, paths)), object))
    newest_count = int((dataset.y == 0).sum())
    counts = evaluate_all_labels(good.plan, good.weights, dataset, np.arange(30), newest_count)
    assert counts.examples == counts.classes[0][0] == newest_count


def test_check_counts_unknown_labels_as_errors(tmp_path, good):
    dataset = make_blobs(2, 1000)
    known_counts = Board(tmp_path, dataset).send("check", good).candidate
    relabelled = Dataset(dataset.x, np.where(dataset.y == 0, 7, dataset.y))
    counts = Board(tmp_path, relabelled).send("check", good).candidate
    assert counts.examples == known_counts.examples
    assert counts.correct == known_counts.correct - known_counts.classes[0][2]


def test_plain_and_private_models_can_be_compared(tmp_path, good, useless):
    board = Board(tmp_path)
    board.send("judge", replace_job_keys(good, epsilon=8))
    reply = board.send("check", useless)
    assert reply.candidate.examples == reply.deployed.examples
    assert board.send("serve", good).version == get_version(good)
    board.send("judge", replace_job_keys(useless, epsilon=8))
    assert board.store.load_current().version == get_version(good)


def test_masked_job_releases_only_a_verdict(tmp_path, good, useless):
    board = Board(tmp_path)
    for checkpoint, expected in ((good, True), (useless, False)):
        masked = replace_job_keys(checkpoint, protection="sealed", defence="none")
        assert board.send("check", masked).model_dump(exclude_none=True) == {"passed": expected}


def test_replies_for_a_noisy_job_do_not_depend_on_the_verdict(tmp_path, good, useless):
    board = Board(tmp_path)
    accepted, rejected = (replace_job_keys(item, epsilon=8) for item in (good, useless))
    assert isinstance(board.send("check", accepted), Refusal)
    assert board.send("judge", accepted) == board.send("judge", rejected)
    assert board.store.load_current().version == get_version(accepted)
    for checkpoint in (accepted, rejected):
        reply = board.send("serve", checkpoint, digest_only=True)
        assert reply.reason.code is ReasonCode.MODEL_MISSING
