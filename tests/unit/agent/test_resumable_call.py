"""A real server-side connection and agent-side call, joined by streams that break at random."""

import asyncio
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from support.wait import wait_until

from edge_agent.rpc import reply_store
from edge_agent.rpc.download_cache import DownloadCache
from edge_agent.rpc.resumable_call import ResumableCall
from mec_core.messages import ModelTransfer, TrainRequest, Update
from mec_core.pki.certificates import CertificateSubject
from mec_core.reasons import ReasonCode
from mec_core.tensors.compression import encode_vector
from mec_core.wire.chunks import ChunkAssembler
from mec_core.wire.codec import encode_reply, encode_request
from mec_core.wire.v1 import agent_pb2 as pb
from mec_server.transport import device_connection
from mec_server.transport.device_call import DeviceCall, TrafficRecorder
from mec_server.transport.device_connection import DeviceConnection
from mec_server.transport.receive_buffers import ReceiveBufferAllocator

VALUES = np.random.default_rng(0).standard_normal(300_000, np.float32)
VECTOR = encode_vector(VALUES, "float32")
CALLER = SimpleNamespace(subject=CertificateSubject("pi", "device", "default"))


class EchoAgent:
    """An agent whose worker returns each request's payload as its update."""

    def __init__(self, state_path):
        self.state_path, self.request_count = state_path, 0
        self.restart()

    def restart(self):
        self.call = ResumableCall(self.state_path, self.submit_frame)

    def submit_frame(self, call_id, serialised):
        frame = pb.ServerFrame.FromString(serialised)
        if frame.WhichOneof("body"):
            self.assembler, self.allows_deflate = ChunkAssembler(frame), frame.allows_deflate
        if self.assembler.add_chunk(frame.chunk):
            self.request_count += 1
            update = Update(1, "", frozenset(), 1, self.assembler.get_vector())
            for each in encode_reply(call_id, update, self.allows_deflate):
                self.call.handle_reply_frame(pb.AgentFrame.FromString(each), each)


def create_call(replies, call_id=7):
    request = TrainRequest(1, ModelTransfer("plan", "digest", "", VECTOR))
    frames, expected = list(encode_request(call_id, request)), ("float32", len(VALUES))
    return DeviceCall(
        call_id, "pi", frames, expected, lambda _, reply: replies.append(reply), TrafficRecorder()
    )


def run_stream(agent, call, frame_limit, is_new_call=False, before_transfer=lambda: None):
    """Deliver up to `frame_limit` frames. Return the unfinished call and the payload bytes sent."""
    hello, uploads, byte_count = pb.Hello(), [], 0
    agent.call.describe_progress(hello)
    before_transfer()
    connection = DeviceConnection(CALLER, hello, ReceiveBufferAllocator(agent.state_path))
    connection.send_request(call) if is_new_call else connection.resume_call(call)
    downloads = list(iter_queued_frames(connection))[:frame_limit]
    for serialised in downloads:
        frame = pb.ServerFrame.FromString(serialised)
        byte_count += len(frame.chunk)
        if frame.HasField("resume"):
            agent.call.resume_reply(frame.resume, uploads.extend)
        elif frame.WhichOneof("body"):
            agent.call.begin_request(frame, serialised, uploads.extend)
        else:
            agent.call.continue_request(frame, serialised)
    uploads = uploads[: frame_limit - len(downloads)]
    for serialised in uploads:
        connection.handle_frame(serialised)
    agent.call.suspend()
    byte_count += sum(len(pb.AgentFrame.FromString(each).chunk) for each in uploads)
    return connection.detach_call(), byte_count


def iter_queued_frames(connection):
    return connection._send_queue.iter_frames()


@settings(max_examples=30)
@given(st.lists(st.tuples(st.integers(0, 12), st.booleans()), min_size=1, max_size=12))
def test_each_payload_byte_is_sent_once_across_breaks_and_restarts(tmp_path_factory, breaks):
    agent, replies, total_bytes = EchoAgent(tmp_path_factory.mktemp("agent")), [], 0
    call = create_call(replies)
    for index, (frame_limit, is_restarted) in enumerate([*breaks, (1000, False)]):
        call, byte_count = run_stream(agent, call, frame_limit, is_new_call=index == 0)
        total_bytes += byte_count
        if call is None:
            break
        if is_restarted:
            agent.call.save_reply()
            agent.restart()
    (update,) = replies
    assert np.array_equal(update.delta.decode(), VALUES)
    assert (total_bytes, agent.request_count) == (2 * VALUES.nbytes, 1)


def test_deflated_payloads_resume(tmp_path):
    vector, replies = encode_vector(np.tile(VALUES, 8), "int4"), []
    request = TrainRequest(1, ModelTransfer("plan", "digest", "", vector))
    call = replace(
        create_call(replies),
        request_frames=list(encode_request(7, request, allows_deflate=True)),
        expected_vector=("int4", vector.size),
    )
    agent = EchoAgent(tmp_path)
    call, total_bytes = run_stream(agent, call, 1, is_new_call=True)
    while call:
        call, byte_count = run_stream(agent, call, 5)
        total_bytes += byte_count
    assert bytes(replies[0].delta.data) == bytes(vector.data)
    assert total_bytes < 1.8 * vector.data.nbytes


def test_download_resumes_in_another_call_with_the_same_payload(tmp_path):
    agent, replies = EchoAgent(tmp_path), []
    _, first_bytes = run_stream(agent, create_call([]), 1, is_new_call=True)
    agent.restart()
    _, second_bytes = run_stream(agent, create_call(replies, 8), 1000, is_new_call=True)
    assert first_bytes + second_bytes == 2 * VALUES.nbytes
    assert np.array_equal(replies[0].delta.decode(), VALUES)


def test_completed_download_is_reported_before_the_reply(tmp_path, monkeypatch):
    monkeypatch.setattr(DownloadCache, "_is_slow", lambda _: True)
    agent, uploads = EchoAgent(tmp_path), []
    first_frame, *other_frames = create_call([]).request_frames
    agent.call.begin_request(pb.ServerFrame.FromString(first_frame), first_frame, uploads.extend)
    for serialised in other_frames:
        agent.call.continue_request(pb.ServerFrame.FromString(serialised), serialised)

    connection = DeviceConnection(CALLER, pb.Hello(), ReceiveBufferAllocator(tmp_path))
    connection.handle_frame(uploads[0])
    connection.send_request(create_call([], 8))
    (frame,) = map(pb.ServerFrame.FromString, iter_queued_frames(connection))
    assert (frame.offset, frame.chunk) == (VALUES.nbytes, b"")


def test_deleted_partial_download_gives_a_retryable_refusal(tmp_path):
    agent, replies = EchoAgent(tmp_path), []
    call, _ = run_stream(agent, create_call(replies), 1, is_new_call=True)
    run_stream(agent, call, 1000, before_transfer=(tmp_path / "download.partial").unlink)
    assert replies[0].reason.code is ReasonCode.MODEL_MISSING


def test_fast_transfer_writes_no_file(tmp_path):
    agent = EchoAgent(tmp_path)
    run_stream(agent, create_call([]), 1000, is_new_call=True)
    agent.call.acknowledge_reply(7)
    agent.call.save_reply()
    assert not list(tmp_path.iterdir())


def test_unacknowledged_reply_is_saved_after_the_timeout(tmp_path, monkeypatch):
    monkeypatch.setattr(reply_store, "SLOW_UPLOAD_SECONDS", 0.01)
    agent = EchoAgent(tmp_path)
    for call_id in (7, 8):
        run_stream(agent, create_call([], call_id), 1000, is_new_call=True)
        wait_until(lambda: agent.call._reply._is_on_disk)
        assert reply_store.ReplyStore(tmp_path / "upload.partial").call_id == call_id


def test_server_sends_empty_frames_until_the_reply_and_then_acknowledges_it(tmp_path, monkeypatch):
    monkeypatch.setattr(device_connection, "LIVENESS_FRAME_INTERVAL_SECONDS", 0.001)
    connection = DeviceConnection(CALLER, pb.Hello(), ReceiveBufferAllocator(tmp_path))
    connection.send_request(call := create_call([]))
    written = []

    async def write_frame(serialised):
        written.append(serialised)
        if written.count(b"") == 2 and connection.is_busy:
            for frame in encode_reply(call.call_id, Update(1, "", frozenset(), 1, VECTOR)):
                connection.handle_frame(frame)
        elif pb.ServerFrame.FromString(serialised).acknowledged_call:
            connection.close()

    asyncio.run(asyncio.wait_for(connection.write_frames(write_frame), 30))
    acknowledgement = pb.ServerFrame(acknowledged_call=call.call_id).SerializeToString()
    assert written == [*call.request_frames, b"", b"", acknowledgement]


def test_damaged_saved_reply_is_deleted(tmp_path):
    (tmp_path / "upload.partial").write_bytes(b"\x0a\xff\xff")
    hello = pb.Hello()
    EchoAgent(tmp_path).call.describe_progress(hello)
    assert hello.call == 0
    assert not list(tmp_path.iterdir())
