"""The `StatefulComponent` contract, and the key prefixes and versions that it relies on."""

import numpy as np
import pytest
from support.datasets import make_blobs
from support.factories import make_fleet, make_job, train_job

from mec_core.errors import MecflError
from mec_core.tensors.state import export_state, get_component_state, restore_state
from mec_server.defence.rafl.history_table import HistoryTable
from mec_server.defence.rafl.trajectory import ModelTrajectory
from mec_server.defence.rafl.vae import Vae
from mec_server.rounds.client_selection import ExampleCountHistory
from mec_server.rounds.server_optimiser import ServerOptimiser
from mec_server.storage.checkpoint_store import read_checkpoint, write_checkpoint

COMPONENT_FACTORIES = {
    "server_optimiser": ServerOptimiser,
    "example_count_history": lambda plan: ExampleCountHistory(),
    "vae": lambda plan: Vae(),
    "history_table": lambda plan: HistoryTable(),
    "model_trajectory": lambda plan: ModelTrajectory(),
}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """A checkpoint, read back from its file, of a job that uses every component."""
    job = make_job(model="logistic", server_momentum=0.5, selection="by-data", defence="rafl")
    path = tmp_path_factory.mktemp("checkpoints") / "3.safetensors"
    write_checkpoint(path, train_job(job, make_fleet(*map(make_blobs, range(4)))))
    return read_checkpoint(path)


@pytest.fixture(params=COMPONENT_FACTORIES)
def component(request, checkpoint):
    return COMPONENT_FACTORIES[request.param](checkpoint.plan)


def test_restored_state_is_exported_unchanged(component, checkpoint):
    assert restore_state(component, checkpoint.state)
    prefix = f"{component.state_prefix}."
    expected = {key: array for key, array in checkpoint.state.items() if key.startswith(prefix)}
    np.testing.assert_equal(export_state(component), expected)


def test_the_state_of_other_components_is_ignored(component):
    assert not restore_state(component, {"other.v9.values": np.ones(3)})


def test_a_newer_state_version_is_refused(component):
    name = component.state_prefix.partition(".")[0]
    with pytest.raises(MecflError, match="has version 99"):
        restore_state(component, {f"{name}.v99.values": np.ones(3)})


def test_a_prefix_without_a_version_is_version_1():
    assert list(get_component_state({"vae.v1x": np.ones(1), "vae2.w": np.ones(1)}, "vae")) == [
        "v1x"
    ]
    with pytest.raises(MecflError, match="has version 2, and this release reads version 1"):
        get_component_state({"vae.v2.weights": np.ones(1)}, "vae")
