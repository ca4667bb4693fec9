"""Set-up of a mecfl server and its agents on loopback."""

import sys
import time

from edge_agent.state_directory import AgentSettings, AgentStateDirectory
from mec_core.export.serialisation import load_model
from mec_core.wire.enrolment import enrol_with_token
from mec_core.wire.tokens import EnrolmentToken
from mecfl.client import Client

AGENTS_PER_POOL = 50
# Each command takes state directories as its remaining arguments.
AGENT_COMMAND = sys.executable, "-m", "edge_agent", "run", "--state"
NO_OP_AGENT_COMMAND = sys.executable, "-m", "benchmarks.harness.no_op_agent", "agent"
NO_OP_POOL_COMMAND = sys.executable, "-m", "benchmarks.harness.no_op_agent", "pool"


def start_server(monitor, state_directory):
    """Start a server, and return an operator's client for it."""
    options = "--state", state_directory, "--listen", "127.0.0.1"
    monitor.start_server(sys.executable, "-m", "mec_server", "run", *options)
    monitor.wait_for_event("serving")
    while not (state_directory / "operator.json").exists():
        time.sleep(0.05)
    return monitor.enter_context(Client(state_directory))


def enrol_device(client, directory, data_path=""):
    """Create an agent's state in `directory`, whose name becomes the device's name."""
    state_directory = AgentStateDirectory(directory)
    token = EnrolmentToken.decode(client.token(), "device")
    enrol_with_token(token, state_directory.identity_path, directory.name, addresses=["127.0.0.1"])
    state_directory.save_settings(AgentSettings(directory.name, str(data_path)))


def start_no_op_pools(monitor, directories):
    """Attach a no-op agent for each state directory, `AGENTS_PER_POOL` in each process."""
    for start in range(0, len(directories), AGENTS_PER_POOL):
        pool_directories = directories[start : start + AGENTS_PER_POOL]
        monitor.start_device(*NO_OP_POOL_COMMAND, *pool_directories)
        monitor.wait_for_event("device attached", len(pool_directories))


def evaluate_job(client, job_name, dataset, download_path):
    """Return the metrics of a job's final model on `dataset`."""
    from edge_agent.training.evaluation import evaluate_model

    client.download(job_name, download_path)
    model = load_model(download_path)
    return model.plan.task.pool_metrics([evaluate_model(model.plan, model.weights, dataset)])
