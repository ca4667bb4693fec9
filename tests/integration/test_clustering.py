"""Automatic clusters: one for each application, under label skew and under attack."""

from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load, save
from sklearn.datasets import load_digits

import mecfl
from mec_core.errors import DataError
from mec_core.tensors.compression import encode_vector
from mec_core.tensors.state import export_state
from mec_server.aggregation.base import ScreeningResult, Verdict, accept_all_updates
from mec_server.clustering import assignment as assignment_module
from mec_server.clustering.assignment import ClusterAssignment, assign_new_devices, create_clusters
from mec_server.clustering.cluster_fleet import ClusterFleet
from mec_server.clustering.probe import (
    build_probe_checkpoint,
    collect_probe_updates,
    compute_class_centroids,
)
from mec_server.defence.registry import create_defence
from mec_server.initialisation.initial_checkpoint import create_initial_checkpoint
from mec_server.rounds.fleet import TooFewDevicesError
from mecfl.simulator.environment import build_environment
from mecfl.simulator.run import create_simulated_fleet, find_cluster_members
from mecfl.simulator.scenario import Scenario

PARTITIONS = ["iid", "shards:1", "shards:2", "dirichlet:0.1", "dominant:1", "unbalanced"]


@pytest.fixture(scope="module")
def get_paths(tmp_path_factory):
    """A function from space-separated data set names to their paths."""
    directory, digits = tmp_path_factory.mktemp("applications"), load_digits()
    x, y = digits.images[:, None].astype(np.uint8), digits.target
    labels = np.arange(600) % 3
    table = np.random.default_rng(0).normal(labels[:, None], size=(600, 2)).astype(np.float32)
    datasets = {
        "plain": (x, y),
        "rotated": (np.rot90(x, axes=(2, 3)), y),
        "inverted": (16 - x, y),
        "permuted": (x, (y + 3) % 10),
        "table": (table, labels),
    }
    for name, (inputs, targets) in datasets.items():
        np.savez(directory / f"{name}.npz", x=inputs, y=targets)
    return lambda names: [directory / f"{name}.npz" for name in names.split()]


class ClusteringFederation:
    """A simulated fleet at round 0, with one application for each of `paths`."""

    def __init__(self, paths, **options):
        defaults = {"devices": 40, "partition": "shards:2", "auto_cluster": True}
        scenario = Scenario.from_options(defaults | options | {"data": paths})
        self.environment = build_environment(scenario)
        self.attackers = self.environment.adversary.attackers
        self.fleet = create_simulated_fleet(self.environment)
        self.checkpoint = create_initial_checkpoint(self.environment.job, self.fleet)
        self.defence = create_defence(self.environment.job)

    def create_assignment(self, offline_devices=()):
        """Cluster the devices without the scenario's model poisoning."""
        online_devices = self.environment.device_datasets.keys() - set(offline_devices)
        fleet = ClusterFleet(self.fleet, lambda: online_devices)
        return create_clusters(self.checkpoint, fleet, self.defence, secret_seed=1)

    def find_clusters(self):
        """Cluster the devices as the simulator does, under the scenario's attack."""
        return find_cluster_members(self.environment, self.fleet, self.checkpoint)

    def remove_attackers(self, groups):
        return {frozenset(group) - self.attackers for group in groups} - {frozenset()}

    def assert_groups_match_applications(self, groups):
        """Assert that the honest devices of `groups` are partitioned by application."""
        items = self.environment.application_by_device.items()
        expected = (
            {name for name, value in items if value == application}
            for application in self.environment.test_datasets
        )
        assert self.remove_attackers(groups) == self.remove_attackers(expected)


def get_groups(assignment):
    return {assignment.get_members(index) for index in range(len(assignment))}


def test_probe_recovers_class_means_and_counts(get_paths):
    federation = ClusteringFederation(
        get_paths("table"), devices=2, partition="unbalanced", holdout=0
    )
    probe = build_probe_checkpoint(federation.checkpoint)
    updates = collect_probe_updates(probe, federation.fleet, ["device-1"])
    centroids = compute_class_centroids(updates, probe.plan.layout, secret_seed=1)
    dataset = federation.environment.device_datasets["device-1"]
    x = dataset.preprocess_inputs(np.arange(len(dataset)), probe.plan.data)
    assert centroids.counts[0] == pytest.approx(np.bincount(dataset.y), rel=1e-4)
    expected = [np.square(x[dataset.y == label].mean(axis=0)).mean() for label in range(3)]
    assert np.square(centroids.means[0]).sum(axis=1) == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("partition", PARTITIONS)
@pytest.mark.parametrize("name, device_count", [("plain", 10), ("plain", 60), ("table", 60)])
def test_label_skew_alone_gives_one_cluster(get_paths, name, device_count, partition):
    federation = ClusteringFederation(get_paths(name), devices=device_count, partition=partition)
    assert len(federation.create_assignment()) == 1


@pytest.mark.parametrize(
    "names",
    [
        "plain rotated",
        "plain inverted",
        "plain permuted",
        "plain rotated inverted",
        "plain plain plain rotated",
    ],
)
def test_each_application_gets_one_cluster(get_paths, names):
    federation = ClusteringFederation(get_paths(names))
    federation.assert_groups_match_applications(federation.find_clusters())


@pytest.mark.parametrize(
    "attack", ["sign-flip", "gaussian", "alie", "ipm", "mimic", "bloc", "label-flip", "backdoor"]
)
@pytest.mark.parametrize("names", ["plain", "plain rotated"])
def test_attackers_neither_split_nor_merge_applications(get_paths, names, attack):
    federation = ClusteringFederation(get_paths(names), attack=attack, attackers=0.4)
    federation.assert_groups_match_applications(federation.find_clusters())


@pytest.mark.parametrize("attack", ["ipm", "bloc"])
def test_colluders_between_two_applications_do_not_merge_them(get_paths, attack):
    federation = ClusteringFederation(
        get_paths("plain rotated"), partition="iid", attack=attack, attackers=0.45
    )
    federation.assert_groups_match_applications(federation.find_clusters())


def test_outliers_are_a_minority_in_every_cluster(get_paths):
    federation = ClusteringFederation(get_paths("plain rotated"), attack="gaussian", attackers=0.4)
    for members in federation.find_clusters():
        assert 2 * len(members & federation.attackers) < len(members)


@pytest.mark.parametrize("value", [0, 1e-38, 1e11])
def test_extreme_probe_values_do_not_affect_honest_devices(get_paths, value):
    federation = ClusteringFederation(get_paths("plain rotated"), attack="sign-flip", attackers=0.2)

    def fill_delta(update):
        delta = encode_vector(np.full(update.delta.size, value, np.float32), "float32")
        return replace(update, delta=delta)

    federation.fleet.transform_updates = lambda updates: [
        fill_delta(update) for update in updates if update.sender in federation.attackers
    ]
    federation.assert_groups_match_applications(get_groups(federation.create_assignment()))


def test_each_group_is_screened_separately_and_only_accepted_devices_define_it(get_paths):
    federation = ClusteringFederation(get_paths("plain plain plain rotated"), partition="iid")
    screened_groups = set()

    def accept_first_update(round_updates):
        updates = round_updates.updates
        screened_groups.add(frozenset(update.sender for update in updates))
        return ScreeningResult([Verdict(index == 0) for index in range(len(updates))], {})

    federation.defence = replace(federation.defence, screen=accept_first_update)
    screened = federation.create_assignment()
    assert screened_groups == get_groups(screened)
    federation.assert_groups_match_applications(screened_groups)
    federation.defence = replace(federation.defence, screen=accept_all_updates)
    assert not np.allclose(screened.centroids.means, federation.create_assignment().centroids.means)


def test_new_devices_are_assigned_from_a_stored_assignment(get_paths):
    federation = ClusteringFederation(get_paths("plain rotated"))
    checkpoint, fleet = federation.checkpoint, federation.fleet
    new_devices = sorted(federation.environment.device_datasets)[::5]
    state = export_state(federation.create_assignment(offline_devices=new_devices))
    stored = ClusterAssignment.from_state(load(save(state)))
    assert stored.cluster_by_device.keys().isdisjoint(new_devices)
    extended = assign_new_devices(stored, checkpoint, fleet, secret_seed=1)
    federation.assert_groups_match_applications(get_groups(extended))
    assert assign_new_devices(extended, checkpoint, fleet, secret_seed=1) is extended
    assert ClusterAssignment.from_state({}) is None


def test_large_fleet_is_clustered_from_a_sample(get_paths, monkeypatch):
    monkeypatch.setattr(assignment_module, "MAX_LINKAGE_DEVICES", 12)
    federation = ClusteringFederation(get_paths("plain rotated"), partition="iid")
    federation.assert_groups_match_applications(federation.find_clusters())


def test_no_cluster_is_smaller_than_min_devices(get_paths):
    federation = ClusteringFederation(get_paths("plain plain plain rotated"), min_devices=11)
    assert len(federation.create_assignment()) == 1


def test_probe_without_a_quorum_can_be_retried(get_paths):
    federation = ClusteringFederation(get_paths("plain"), devices=4)
    federation.fleet.transform_updates = lambda updates: [
        replace(update, round_number=9) for update in updates[1:]
    ]
    with pytest.raises(TooFewDevicesError, match="1 of 4 devices"):
        federation.create_assignment()
    federation.fleet.transform_updates = list
    assert len(federation.create_assignment().cluster_by_device) == 4


def test_conflicting_applications_are_learned_only_with_separate_models(get_paths):
    options = {"data": get_paths("plain permuted"), "model": "logistic", "rounds": 5, "epochs": 3}
    clustered, unclustered = mecfl.simulate(**options, auto_cluster=True), mecfl.simulate(**options)
    assert [list(cluster.applications.values()) for cluster in clustered.clusters] == [[5], [5]]
    assert min(cluster["accuracy"] for cluster in clustered.to_summary()["clusters"]) > 0.8
    assert clustered.accuracy == pytest.approx(np.mean([c.accuracy for c in clustered.clusters]))
    assert len(clustered.history[-1].verdicts) == 10
    assert unclustered.accuracy < 0.55


def test_cluster_of_attackers_does_not_count_towards_accuracy():
    result = mecfl.simulate(model="logistic", rounds=5, attack="label-flip", auto_cluster=True)
    honest, malicious = result.clusters
    assert malicious.members == result.attackers
    assert result.accuracy == honest.accuracy > malicious.accuracy


def test_auto_cluster_does_not_change_the_model_of_a_single_application():
    unclustered, clustered = (mecfl.simulate(rounds=2, auto_cluster=v) for v in (False, True))
    assert clustered.model_digest == unclustered.model_digest


def test_data_sets_of_different_shapes_cannot_be_mixed(get_paths):
    with pytest.raises(DataError, match="mix only data sets of one shape"):
        mecfl.simulate(data=get_paths("plain table"))
