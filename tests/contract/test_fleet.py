"""The `Fleet` contract. Each test runs on simulated devices and over gRPC."""

import math
import threading
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import pytest
from support.datasets import make_blobs
from support.factories import make_job
from support.tampering import (
    forward_reply,
    make_tampered_fleet,
    replace_updates_with_refusal,
    transform_updates,
)
from support.testbed import ServerProcess
from support.wait import wait_until

from mec_core.data.schema import DataSummary
from mec_core.messages import DescribeRequest, TrainRequest
from mec_core.reasons import ReasonCode
from mec_core.tensors.compression import encode_vector
from mec_server.daemon import Server, ServerOptions
from mec_server.initialisation.initial_checkpoint import create_initial_checkpoint
from mec_server.jobs.loop_factory import create_outer_loop
from mec_server.rounds.fleet import FleetDecorator, JobCancelledError, collect_replies
from mec_server.storage.state_directory import ServerStateDirectory
from mec_server.transport import grpc_fleet
from mec_server.transport.grpc_fleet import GrpcFleet

TIMEOUT_SECONDS = 30
DESCRIBE_REQUEST = DescribeRequest(make_job())


@pytest.fixture
def make_grpc_fleet(testbed):
    """Start a server in this process, so that the test can call its fleet directly."""

    def make_fleet(tampers):
        handle = ServerProcess(testbed.directory / "server", command=())
        handle.state.mkdir()
        exit_stack = ExitStack()
        testbed.on_exit(exit_stack.close)
        options = ServerOptions("127.0.0.1:0", 86_400, token=None, peers=(), dashboard="off")
        server = Server(ServerStateDirectory(handle.state), options, exit_stack)
        server.run_housekeeping()  # writes the operator's identity
        handle.client = handle.connect()
        for index, tamper in enumerate(tampers):
            testbed.start_device(handle, f"d{index}", make_blobs(index), tamper=tamper)
        return GrpcFleet(server.context.connections, server.context.registry, make_job().cluster)

    return make_fleet


@pytest.fixture(params=["simulated", "decorated", "grpc"])
def make_fleet(request, make_grpc_fleet):
    return {
        "simulated": make_tampered_fleet,
        "decorated": lambda tampers: FleetDecorator(make_tampered_fleet(tampers)),
        "grpc": make_grpc_fleet,
    }[request.param]


def train_with_tampered_device(make_fleet, tamper, round_count=4):
    """Return the reports of a job on three honest devices and d3, which uses `tamper`."""
    fleet = make_fleet([forward_reply] * 3 + [tamper])
    job = make_job(model="mlp:8", rounds=round_count, defence="none", adapt_to_speed=False)
    loop = create_outer_loop(create_initial_checkpoint(job, fleet), fleet, secret_seed=1)
    return [checkpoint.report for checkpoint in loop.iter_rounds()]


def fill_update(update, value, extra_size=0):
    vector = np.full(update.delta.size + extra_size, value, np.float32)
    return replace(update, delta=encode_vector(vector, update.delta.encoding))


def test_each_reply_is_yielded_once_across_several_sends(make_fleet):
    fleet = make_fleet([forward_reply] * 3)
    assert list(fleet.list_ready_devices()) == ["d0", "d1", "d2"]
    fleet.send_requests({"d2": DESCRIBE_REQUEST})
    fleet.send_requests({"d0": DESCRIBE_REQUEST, "offline": DESCRIBE_REQUEST})
    first_reply = next(fleet.iter_replies(TIMEOUT_SECONDS))
    replies = [first_reply, *fleet.iter_replies(TIMEOUT_SECONDS)]
    assert sorted(device for device, _ in replies) == ["d0", "d2"]
    assert all(isinstance(reply, DataSummary) for _, reply in replies)
    assert not list(fleet.iter_replies(TIMEOUT_SECONDS))


def test_cancelled_requests_yield_no_replies(make_fleet):
    fleet = make_fleet([forward_reply] * 2)
    fleet.send_requests({"d0": DESCRIBE_REQUEST})
    fleet.cancel_requests()
    assert list(collect_replies(fleet, {"d1": DESCRIBE_REQUEST}, TIMEOUT_SECONDS)) == ["d1"]


def test_slow_rounds_are_deflated_unless_the_job_is_protected(make_grpc_fleet, monkeypatch):
    fleet = make_grpc_fleet([forward_reply])

    def run_second_round(slow_rate, **keys):
        monkeypatch.setattr(grpc_fleet, "SLOW_BYTES_PER_SECOND", slow_rate)
        checkpoint = create_initial_checkpoint(make_job(model="mlp:100,100", **keys), fleet)
        loop = create_outer_loop(checkpoint, fleet, secret_seed=1)
        loop.run_round()
        return loop.run_round().report

    fast, slow = run_second_round(0, name="fast"), run_second_round(math.inf, name="slow")
    assert slow.digest == fast.digest
    assert slow.bytes < 0.9 * fast.bytes
    declared = {"shape": [12], "mean": [0] * 12, "scale": [1] * 12, "classes": list("012")}
    protected = run_second_round(math.inf, privacy="central", epsilon=1000, declared=declared)
    assert protected.bytes > 0.98 * fast.bytes


def test_a_grpc_request_stays_pending_after_a_timeout(make_grpc_fleet):
    may_reply = threading.Event()

    def wait_before_reply(request, reply):
        may_reply.wait(TIMEOUT_SECONDS)
        return reply

    fleet = make_grpc_fleet([wait_before_reply, forward_reply])
    fleet.send_requests(dict.fromkeys(["d0", "d1"], DESCRIBE_REQUEST))
    assert next(fleet.iter_replies(TIMEOUT_SECONDS))[0] == "d1"
    assert not list(fleet.iter_replies(0))
    wait_until(lambda: fleet.list_ready_devices() == ["d1"])
    may_reply.set()
    assert [device for device, _ in fleet.iter_replies(TIMEOUT_SECONDS)] == ["d0"]
    fleet.cancel()
    with pytest.raises(JobCancelledError):
        collect_replies(fleet, {"d1": DESCRIBE_REQUEST}, TIMEOUT_SECONDS)


# For each round: a fault, and the reason codes that may report it.
FAULTS = [
    (lambda update: fill_update(update, np.nan), {ReasonCode.INVALID_VALUES}),
    (lambda update: fill_update(update, 0.1, extra_size=-1), {ReasonCode.WRONG_SHAPE}),
    (
        lambda update: fill_update(update, 0.1, extra_size=10**6),
        {ReasonCode.WRONG_SHAPE, ReasonCode.PAYLOAD_TOO_LARGE},  # gRPC rejects it by its header
    ),
    (lambda update: replace(update, round_number=99), {ReasonCode.STALE_UPDATE}),
    (lambda update: replace(update, base_digest="0" * 32), {ReasonCode.STALE_UPDATE}),
    (lambda update: replace(update, example_count=0), {ReasonCode.NO_EXAMPLES}),
]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_each_invalid_update_is_rejected_with_its_code_and_the_round_continues(make_fleet):
    def inject_fault(request, reply):
        if not isinstance(request, TrainRequest):
            return reply
        corrupt_update, _ = FAULTS[request.round_number - 1]
        return corrupt_update(reply)

    reports = train_with_tampered_device(make_fleet, inject_fault, round_count=len(FAULTS))
    for report, (_, expected_codes) in zip(reports, FAULTS, strict=True):
        assert report.verdicts["d3"].code in expected_codes
        accepted = [device for device, outcome in report.verdicts.items() if outcome.accepted]
        assert accepted == ["d0", "d1", "d2"]
    assert reports[-1].meta["accuracy"] > 0.9


def test_an_inflated_example_count_is_capped(make_fleet):
    inflate_count = transform_updates(lambda update: replace(update, example_count=10**9))
    outcome = train_with_tampered_device(make_fleet, inflate_count)[0].verdicts["d3"]
    assert "reported 1,000,000,000 examples" in outcome.reason
    assert outcome.share < 0.55


def test_a_refusal_is_reported_as_an_absence_with_its_reason(make_fleet):
    for report in train_with_tampered_device(make_fleet, replace_updates_with_refusal("too hot")):
        assert report.absent_codes == {"d3": ReasonCode.OWNER_POLICY}
        assert report.absent["d3"].endswith("too hot")
        assert report.bytes > 0
