"""A simulated fleet that records and drops messages, to test what a server receives."""

from mec_core.data.schema import Schema
from mec_core.job.config import Job
from mec_core.job.plan import Plan
from mec_core.messages import ModelTransfer, TrainRequest
from mec_core.tensors.compression import encode_vector
from mec_core.tensors.weights import create_random_weights
from mec_server.initialisation.initial_checkpoint import create_initial_checkpoint
from mec_server.jobs.loop_factory import create_outer_loop
from mecfl.simulator.devices import create_simulated_device
from mecfl.simulator.fleet import SimulatedFleet
from support.datasets import make_blobs

DECLARED_SCHEMA = {"shape": [12], "classes": ["0", "1", "2"], "mean": [0] * 12, "scale": [2] * 12}
LOCAL_DP_KEYS = {"privacy": "local", "epsilon": 8, "declared": DECLARED_SCHEMA}


class RecordingFleet(SimulatedFleet):
    """Devices d0, d1, ... with the datasets `shards`, or with that many synthetic datasets.

    A request for which `should_drop(name, request)` is true never reaches its device. `exchanges`
    lists `(name, request, reply)` for the others.
    """

    def __init__(self, shards, policy=None):
        datasets = map(make_blobs, range(shards)) if isinstance(shards, int) else shards
        super().__init__(
            {
                f"d{index}": create_simulated_device(f"d{index}", dataset, policy)
                for index, dataset in enumerate(datasets)
            }
        )
        self.exchanges = []
        self.should_drop = lambda name, request: False
        self._last_requests = {}

    def send_requests(self, requests):
        requests = {n: r for n, r in requests.items() if not self.should_drop(n, r)}
        self._last_requests |= requests
        super().send_requests(requests)

    def iter_replies(self, timeout):
        for name, reply in super().iter_replies(timeout):
            self.exchanges.append((name, self._last_requests[name], reply))
            yield name, reply

    def get_replies(self, reply_type):
        return [reply for _, _, reply in self.exchanges if isinstance(reply, reply_type)]


def make_job(**keys):
    defaults = {"name": "job", "model": "logistic", "rounds": 3, "adapt_to_speed": False}
    return Job.parse(defaults | keys, "the job")


def make_plan_and_weights(
    noise_multiplier=1.0, mean_example_count=0, schema=DECLARED_SCHEMA, **keys
):
    plan = Plan(
        job=make_job(**keys),
        data=Schema(**schema),
        noise_multiplier=noise_multiplier,
        mean_example_count=mean_example_count,
    )
    return plan, create_random_weights(plan.layout, 0)


def make_outer_loop(fleet, **keys):
    checkpoint = create_initial_checkpoint(make_job(**keys), fleet)
    return create_outer_loop(checkpoint, fleet, secret_seed=1)


def run_to_completion(loop):
    """Run the remaining rounds, and return their reports."""
    return [checkpoint.report for checkpoint in loop.iter_rounds()]


def make_train_request(plan, weights, round_number=1, **keys):
    values = encode_vector(weights.vector, "float32")
    return TrainRequest(
        round_number, ModelTransfer(plan.id, weights.digest, "", values, plan), **keys
    )
