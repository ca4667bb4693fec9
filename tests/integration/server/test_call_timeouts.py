"""Calls that are opened and then send no message, or no further one."""

import threading

import grpc
import pytest
from support.wait import wait_until

from edge_agent.rpc.session import ATTACH_METHOD_PATH
from mec_core.pki.identity import Identity
from mec_core.wire.transport import open_channel, open_enrolment_channel
from mec_core.wire.v1.operator_pb2 import Chunk
from mec_server.rpc.interceptors import MAX_CALLS_PER_CERTIFICATE

ENROL_METHOD_PATH = "/mecfl.v1.Enrolment/Enrol"
HEALTH_METHOD_PATH = "/grpc.health.v1.Health/Check"


@pytest.fixture
def start_idle_call(testbed):
    test_finished = threading.Event()
    testbed.on_exit(test_finished.set)

    def start_call(channel, method_path):
        testbed.on_exit(channel.close)
        return channel.stream_stream(method_path)(iter(test_finished.wait, True), timeout=30)

    return start_call


def test_idle_calls_block_no_other_call_and_are_cancelled(testbed, server, start_idle_call):
    device, operator = testbed.enrol(server, "pi"), Identity.load(server.state / "operator.json")
    calls = [
        start_idle_call(open_enrolment_channel(server.endpoint, device.root), method_path)
        for method_path in [ENROL_METHOD_PATH, HEALTH_METHOD_PATH] * 4
    ]
    calls += [
        start_idle_call(open_channel(server.endpoint, identity), method_path)
        for identity, method_path in [
            (device, ATTACH_METHOD_PATH),
            (device, HEALTH_METHOD_PATH),
            (operator, "/mecfl.v1.Operator/View"),
            (operator, "/mecfl.v1.Operator/Download"),
        ]
    ]
    testbed.enrol(server, "new-device")
    assert {call.code() for call in calls} == {grpc.StatusCode.CANCELLED}
    assert "Traceback" not in server.log_path.read_text()


def test_open_calls_are_limited_per_certificate(testbed, server, start_idle_call):
    limited_device, other_device = testbed.enrol(server, "limited"), testbed.enrol(server, "other")

    def is_served(identity):
        with open_channel(server.endpoint, identity) as channel:
            call = channel.unary_unary(HEALTH_METHOD_PATH).future(b"", timeout=30)
            return call.code() == grpc.StatusCode.OK

    calls = [
        start_idle_call(open_channel(server.endpoint, limited_device), ATTACH_METHOD_PATH)
        for _ in range(MAX_CALLS_PER_CERTIFICATE + 1)
    ]
    rejected_call = wait_until(lambda: next((call for call in calls if call.done()), None))
    assert rejected_call.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    assert is_served(other_device)
    for call in calls:
        call.cancel()
    wait_until(lambda: is_served(limited_device))


def test_a_cancelled_upload_is_deleted_and_logs_no_error(testbed, server):
    operator, test_finished = Identity.load(server.state / "operator.json"), threading.Event()
    testbed.on_exit(test_finished.set)

    def iter_chunks():
        yield Chunk(data=bytes(100_000)).SerializeToString()
        test_finished.wait()

    def list_partial_files():
        return [path for path in server.state.rglob("*") if path.is_file() and path not in files]

    files = set(server.state.rglob("*"))
    with open_channel(server.endpoint, operator) as channel:
        upload = channel.stream_unary("/mecfl.v1.Operator/Upload").future(iter_chunks(), timeout=30)
        wait_until(list_partial_files)
        upload.cancel()
        wait_until(lambda: not list_partial_files())
    server.client.token()
    assert "Traceback" not in server.log_path.read_text()
