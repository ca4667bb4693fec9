"""A program that runs devices which train, then sleep for as long as a slower board would take.

The devices share one process and one copy of torch, so two cores can emulate a fleet of boards.
"""

import json
import sys
import time
from pathlib import Path

from edge_agent.data.readers.registry import read_dataset
from edge_agent.state_directory import AgentStateDirectory
from edge_agent.training.learner import InMemoryLearner
from edge_agent.worker.request_handler import RequestHandler
from mec_core.messages import TrainRequest
from mec_core.system.log_config import configure_logging
from mec_core.wire.enrolment import enrol_with_token
from mec_core.wire.tokens import EnrolmentToken
from support.threaded_agent import start_threaded_agent

MAX_LIFETIME_SECONDS = 900


def create_delayed_handler(handler, training_seconds):
    """Return a request function for which all of a job's local steps take `training_seconds`."""

    def handle_request(request):
        step_fraction = request.step_fraction if isinstance(request, TrainRequest) else 0
        reply_at = time.monotonic() + training_seconds * step_fraction
        reply = handler.handle_request(request)
        time.sleep(max(0, reply_at - time.monotonic()))
        return reply

    return handle_request


def main():
    configure_logging()
    config, parent_directory = json.loads(sys.argv[1]), Path(sys.argv[-1])
    token, addresses = EnrolmentToken.decode(config["token"], "device"), config["addresses"]
    for name, (data_path, training_seconds) in config["devices"].items():
        state_directory = AgentStateDirectory(parent_directory / name)
        enrol_with_token(token, state_directory.identity_path, name, "", addresses)
        handler = RequestHandler(name, InMemoryLearner(name, read_dataset(Path(data_path)).train))
        handle_request = create_delayed_handler(handler, training_seconds)
        start_threaded_agent(state_directory, handle_request, addresses)
    time.sleep(MAX_LIFETIME_SECONDS)


if __name__ == "__main__":
    main()
