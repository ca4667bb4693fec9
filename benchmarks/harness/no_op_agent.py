"""A real agent whose learner does no training, so that only the federation is timed.

Imports are local, so that the agent's main process loads no more than a real agent's does.
"""

import sys
from pathlib import Path

from edge_agent.state_directory import AgentStateDirectory
from mec_core.system.process import run_entry_point

POOL_LIFETIME_SECONDS = 3600


class NoOpLearner:
    def __init__(self, device_index):
        self._device_index = device_index
        self._delta = self._counts = None

    def describe_data(self, job):
        import numpy as np

        from benchmarks.harness.workload import CLASS_COUNT
        from edge_agent.data.dataset import Dataset

        images = np.random.default_rng(0).integers(256, size=(CLASS_COUNT, 1, 28, 28), dtype="u1")
        return Dataset(images, np.arange(CLASS_COUNT)).summarise()

    def compute_update(self, plan, weights, round_number, step_fraction=1):
        from benchmarks.harness.workload import EXAMPLES_PER_DEVICE, create_synthetic_delta
        from edge_agent.training.local_update import LocalUpdate
        from mec_core.tensors.weights import Weights

        if self._delta is None:
            self._delta = create_synthetic_delta(weights.layout.size, self._device_index)
        personal = Weights(weights.layout, weights.vector + self._delta)
        return LocalUpdate(personal.vector, weights.vector, EXAMPLES_PER_DEVICE, personal)

    def train_local_model(self, plan, weights, round_number, step_fraction=1):
        update = self.compute_update(plan, weights, round_number)
        return update.personal, update.example_count

    def evaluate_model(self, plan, weights):
        """Return the counts of random predictions, which are computed once."""
        import numpy as np

        from benchmarks.harness.workload import CLASS_COUNT, EXAMPLES_PER_DEVICE

        if self._counts is None:
            labels = np.arange(round(EXAMPLES_PER_DEVICE * plan.job.holdout)) % CLASS_COUNT
            outputs = np.random.default_rng(self._device_index).random((len(labels), CLASS_COUNT))
            self._counts = plan.task.count_metrics(plan.data, outputs, labels, len(labels))
        return self._counts


def create_request_handler(directory):
    from edge_agent.worker.request_handler import RequestHandler

    name = Path(directory).name
    return RequestHandler(name, NoOpLearner(int(name)))


def run_worker(directory, descriptor):
    from multiprocessing.connection import Connection

    from edge_agent.worker.main import serve_requests

    serve_requests(Connection(int(descriptor)), create_request_handler(directory).handle_request)


def run_agent(directory):
    from edge_agent import daemon

    worker_command = [sys.executable, "-m", "benchmarks.harness.no_op_agent", "worker"]
    daemon.run_agent(AgentStateDirectory(Path(directory)), worker_command=worker_command)


def run_pool(*directories):
    """Run one agent for each state directory, as threads of this process."""
    import time

    import grpc._common
    from support.threaded_agent import start_threaded_agent

    # These set how often waiting threads wake. At the defaults, 1,000 idle agents use two cores.
    sys.setswitchinterval(1)
    grpc._common.MAXIMUM_WAIT_TIMEOUT = 10
    for directory in map(Path, directories):
        handler = create_request_handler(directory)
        start_threaded_agent(AgentStateDirectory(directory), handler.handle_request)
    time.sleep(POOL_LIFETIME_SECONDS)


if __name__ == "__main__":
    run_role = {"worker": run_worker, "agent": run_agent, "pool": run_pool}[sys.argv[1]]
    run_entry_point(lambda: run_role(*sys.argv[2:]))
