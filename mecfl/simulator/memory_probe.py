"""A simulated device's peak memory, measured in a subprocess that imitates an agent's worker.

Simulated devices share one process, so that process's peak describes none of them.
"""

import os
import pickle
import subprocess
import sys

from edge_agent.data.dataset import Dataset
from mec_core.errors import MecflError
from mec_core.job.plan import Plan

PROBE_ROUND_COUNT = 2  # by then a worker has allocated all of its buffers


def measure_peak_memory_mib(plan: Plan, dataset: Dataset) -> float:
    process = subprocess.run(
        [sys.executable, "-m", __name__],
        input=pickle.dumps((plan.to_json(), dataset)),
        capture_output=True,
        cwd="/",  # `python -m` would import from the working directory
    )
    if process.returncode:
        last_line = process.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise MecflError(f"the memory probe failed: {last_line or 'its process was killed'}")
    return float(process.stdout.split()[-1])


def _run_workload(plan: Plan, dataset: Dataset) -> float:
    """Run shortened rounds and an evaluation, and return this process's peak memory in MiB."""
    import edge_agent.worker.main  # noqa: F401 - its imports are part of a worker's memory
    from edge_agent.training.learner import InMemoryLearner
    from edge_agent.worker.request_handler import RequestHandler
    from edge_agent.worker.resource_monitor import read_peak_memory_mib
    from mec_core.messages import (
        DescribeRequest,
        EvaluateRequest,
        ModelTransfer,
        TrainRequest,
        Update,
    )
    from mec_core.tensors.compression import encode_vector
    from mec_core.tensors.weights import Weights, create_random_weights

    job = plan.job.model_copy(update={"protection": "tls", "epochs": 1})
    plan = plan.replace(job=job, trial=False)

    def create_transfer(weights: Weights) -> ModelTransfer:
        values = encode_vector(weights.vector, "float32")
        return ModelTransfer(plan.id, weights.digest, "", values, plan)

    handler = RequestHandler("", InMemoryLearner("", dataset))
    weights = create_random_weights(plan.layout, 0)
    handler.handle_request(DescribeRequest(job))
    round_count = min(PROBE_ROUND_COUNT, plan.family.default_keys.get("rounds", PROBE_ROUND_COUNT))
    for round_number in range(1, round_count + 1):
        request = TrainRequest(round_number, create_transfer(weights), step_fraction=0.25)
        reply = handler.handle_request(request)
    if isinstance(reply, Update):
        weights = plan.family.extrapolate_weights(weights, reply.delta.decode())
    handler.handle_request(EvaluateRequest(PROBE_ROUND_COUNT, create_transfer(weights)))
    return read_peak_memory_mib()


def main() -> None:
    plan_json, dataset = pickle.load(sys.stdin.buffer)  # written by the parent process
    print(_run_workload(Plan.parse(plan_json, "the plan"), dataset), flush=True)
    os._exit(0)  # a normal exit unloads torch, which takes as long as the measurement


if __name__ == "__main__":
    main()
