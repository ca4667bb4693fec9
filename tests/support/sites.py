"""One cluster on two real servers, whose second site can attack."""

import time
from dataclasses import replace

import numpy as np

from edge_agent.training.evaluation import evaluate_model
from edge_agent.training.learner import InMemoryLearner
from edge_agent.worker.request_handler import RequestHandler
from mec_core.export.serialisation import load_model
from mec_core.job.config import Job
from mec_core.messages import Update
from mec_core.tasks.registry import get_primary_metric
from mec_core.tensors.compression import encode_vector
from mec_server.storage.checkpoint_store import CheckpointStore
from mecfl.simulator.attacks.data_poisoning import flip_labels
from mecfl.simulator.fleet import SimulatedFleet
from support.factories import train_job
from support.wait import wait_until

SMALLER_SITE_SIZE = 3


def load_final_model(server, job_name, round_count):
    store = CheckpointStore(server.state / "checkpoints", None)
    return load_model(store.get_path(job_name, round_count))


def compute_test_score(model, test_set):
    """An example of a class that the model lacks counts as an error."""
    plan = model.plan
    known = test_set[np.flatnonzero(plan.task.get_known_label_mask(test_set, plan.data))]
    metrics = plan.task.pool_metrics([evaluate_model(plan, model.weights, known)])
    return get_primary_metric(metrics) * len(known) / len(test_set)


class TwoSites:
    """The last three of `datasets` are on `peer`, and the others on `server`."""

    def __init__(self, testbed, server, peer, datasets, test_set, cluster="default"):
        self.server, self.peer, self._test_set, self._cluster = server, peer, test_set, cluster
        self._attack, self._job_count, self._round_seconds = {}, 0, 0
        self.datasets = {f"{cluster}-{index:02}": data for index, data in enumerate(datasets)}
        self.smaller_site_names = list(self.datasets)[-SMALLER_SITE_SIZE:]
        classes = np.unique(np.concatenate([dataset.y for dataset in datasets]))
        for name, dataset in self.datasets.items():
            if name in self.smaller_site_names:
                tamper = self._create_tamper_function(name, flip_labels(dataset, classes))
                testbed.start_device(peer, name, dataset, cluster, tamper)
            else:
                testbed.start_device(server, name, dataset, cluster, self._delay_update)
        names = self.datasets.keys()
        wait_until(lambda: all(names <= each.get_online_devices() for each in (server, peer)))

    def run_job(self, keys, round_seconds=0, **attack):
        """Return the job's name and its test score, once both servers have the same model.

        `attack` takes `flips_labels`, `scale`, `noise`, `example_factor` and `start_round`.
        Without `round_seconds`, a round is shorter than an exchange between the servers.
        """
        self._round_seconds = round_seconds
        self._attack, self._job_count = attack, self._job_count + 1
        name, servers = f"{self._cluster}-job-{self._job_count}", (self.server, self.peer)
        self.server.client.submit({"name": name, "cluster": self._cluster, **keys})
        wait_until(lambda: all(s.get_job(name).get("state") == "done" for s in servers), 240)
        wait_until(lambda: len({each.get_model_digest(name) for each in servers}) == 1)
        model = load_final_model(self.server, name, keys["rounds"])
        return name, compute_test_score(model, self._test_set)

    def simulate_one_server(self, keys, has_smaller_site):
        """Return the test score of the plain mean, over honest devices on one server."""
        handlers = {
            name: RequestHandler(name, InMemoryLearner(name, dataset))
            for name, dataset in self.datasets.items()
            if has_smaller_site or name not in self.smaller_site_names
        }
        job = Job(name="reference", **keys, defence="none")
        return compute_test_score(train_job(job, SimulatedFleet(handlers)), self._test_set)

    def _delay_update(self, request, reply):
        if isinstance(reply, Update):
            time.sleep(self._round_seconds)
        return reply

    def _create_tamper_function(self, name, flipped_dataset):
        flipped_handler = RequestHandler(name, InMemoryLearner(name, flipped_dataset))
        rng = np.random.default_rng(list(name.encode()))

        def replace_update(request, reply):
            attack, reply = self._attack, self._delay_update(request, reply)
            flipped = (
                flipped_handler.handle_request(request) if attack.get("flips_labels") else reply
            )
            if not (attack and isinstance(reply, Update)):
                return reply
            if reply.round_number < attack.get("start_round", 1):
                return reply
            values = attack.get("scale", 1) * flipped.delta.decode()
            values += attack.get("noise", 0) * rng.standard_normal(len(values), np.float32)
            return replace(
                reply,
                delta=encode_vector(values, reply.delta.encoding),
                example_count=reply.example_count * attack.get("example_factor", 1),
            )

        return replace_update
