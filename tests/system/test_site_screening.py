"""Ten devices on one real server, and three on another."""

import numpy as np
import pytest
from sklearn.datasets import load_digits
from support.sites import TwoSites, compute_test_score, load_final_model
from support.testbed import Testbed
from support.wait import wait_until

from edge_agent.data.dataset import Dataset
from mec_core.reasons import ReasonCode
from mecfl.simulator.attacks.data_poisoning import flip_labels

pytestmark = pytest.mark.system

JOB_KEYS = {"model": "logistic", "rounds": 30, "learning_rate": 0.2}


@pytest.fixture(scope="module")
def digits():
    """The training split and the test split."""
    digits = load_digits()
    rows = Dataset(digits.images[:, None].astype(np.uint8), digits.target)
    test_indices, train_indices = np.split(np.random.default_rng(0).permutation(len(rows)), [500])
    return rows[train_indices], rows[test_indices]


@pytest.fixture(scope="module")
def start_sites(tmp_path_factory, digits):
    train, test = digits
    with Testbed(tmp_path_factory.mktemp("sites")) as testbed:
        server = testbed.start_server()
        peer = testbed.start_peer(server)

        def start(cluster, partition):
            datasets = [train[indices] for indices in partition(train.y)]
            return TwoSites(testbed, server, peer, datasets, test, cluster)

        yield start


@pytest.fixture(scope="module")
def sites(start_sites):
    return start_sites("iid", lambda labels: np.array_split(np.arange(len(labels)), 13))


@pytest.mark.parametrize(
    "attack",
    [
        {"scale": -5, "example_factor": 1000},
        {"scale": -3, "start_round": 15},
        {"flips_labels": True, "example_factor": 1000},
    ],
    ids=str,
)
def test_three_attackers_on_their_own_server_cost_at_most_two_points(sites, attack):
    job_name, accuracy = sites.run_job(JOB_KEYS, **attack)
    assert accuracy > sites.simulate_one_server(JOB_KEYS, has_smaller_site=False) - 0.02

    reports = list(sites.server.client.history(job_name))
    assert reports[-1]["lineage"][sites.server.name] == JOB_KEYS["rounds"]
    outcomes = [r["sites"][sites.peer.name] for r in reports if sites.peer.name in r["sites"]]
    rejection = next(outcome for outcome in outcomes if not outcome["accepted"])
    assert rejection["code"] == ReasonCode.SITE_UPDATES_REJECTED
    assert rejection["reason"].startswith("every update of the site was rejected: ")
    events = sites.server.read_log_events("site screened out")
    assert (job_name, sites.peer.name) in {(event["job"], event["server"]) for event in events}


def test_an_honest_site_with_its_own_classes_keeps_its_influence(start_sites):
    def partition_by_class(labels):
        larger, smaller = np.flatnonzero(labels < 7), np.flatnonzero(labels >= 7)
        return [*np.array_split(larger, 10), *np.array_split(smaller, 3)]

    sites = start_sites("classes", partition_by_class)
    _, accuracy = sites.run_job(JOB_KEYS, round_seconds=0.3)
    assert sites.simulate_one_server(JOB_KEYS, has_smaller_site=False) < 0.75
    assert accuracy > sites.simulate_one_server(JOB_KEYS, has_smaller_site=True) - 0.05


def get_deployed_digest(server):
    rows = server.client.view("versions")["models"]
    return next((row["digest"] for row in rows if row["state"] == "deployed"), None)


def test_a_hostile_site_that_finishes_during_a_partition_does_not_end_the_job(network, digits):
    train, test = digits
    server = network.start_server(network.add_host("first"))
    peer = network.start_peer(network.add_host("second"), server)
    parts = [train[indices] for indices in np.array_split(np.arange(len(train)), 8)]
    honest = {f"a{index}": (part, 0.1) for index, part in enumerate(parts[:5])}
    hostile = {f"b{n}": (flip_labels(part, np.arange(10)), 0) for n, part in enumerate(parts[5:])}
    network.start_fleet(network.add_host("here"), server, honest, pinned=True)
    network.start_fleet(hostile_host := network.add_host("there"), peer, hostile, pinned=True)
    wait_until(lambda: len(server.get_online_devices()) == len(peer.get_online_devices()) == 8)
    server.client.submit({"name": "j", **JOB_KEYS, "rounds": 60})
    wait_until(lambda: peer.get_job("j")["round"] >= 3)

    for host in peer.host, hostile_host:
        host.connect_to_switch("right")
    wait_until(lambda: peer.get_job("j")["state"] == "done", 120)
    for host in peer.host, hostile_host:
        host.connect_to_switch("left")

    wait_until(lambda: server.get_job("j")["state"] == "done", 120)
    wait_until(lambda: server.get_model_digest("j") == peer.get_model_digest("j"), 120)
    # The digests are equal as soon as the peer has merged, which can be before this server has.
    wait_until(lambda: peer.name in list(server.client.history("j"))[-1]["sites"])
    report = list(server.client.history("j"))[-1]
    assert report["lineage"][server.name] == 60
    assert not report["sites"][peer.name]["accepted"]
    assert compute_test_score(load_final_model(peer, "j", 60), test) > 0.9

    # Each server decided on its own final model. The larger site's must end up deployed.
    digest = server.get_model_digest("j")
    wait_until(lambda: all(get_deployed_digest(each) == digest for each in (server, peer)))
    assert len(server.read_log_events("model not deployed")) <= 1
