import zlib
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mec_core.errors import MecflError
from mec_core.job.config import Job
from mec_core.messages import DescribeRequest, ModelTransfer, Refusal, TrainRequest, Update
from mec_core.reasons import Reason, ReasonCode, ReasonError
from mec_core.tensors.compression import EncodedVector, encode_vector
from mec_core.tensors.weights import Layout, TensorSpec
from mec_core.wire import CHUNK_BYTES
from mec_core.wire.chunks import ChunkAssembler, MemoryBuffer, VectorHeader
from mec_core.wire.codec import decode_reply, decode_request, encode_reply, encode_request
from mec_core.wire.v1 import agent_pb2 as pb
from mec_server.transport.receive_buffers import ReceiveBufferAllocator

CALL_ID = 7
SIZES = st.integers(1, 600) | st.sampled_from([CHUNK_BYTES // 4 + n for n in (-1, 0, 1, 10**6)])
ENCODINGS = st.sampled_from(["float32", "int8", "int4", "sparse"])


def make_vector(size, encoding):
    layout = Layout((TensorSpec("weight", (size - 1,)), TensorSpec("bias", (1,))))
    values = np.random.default_rng(size).standard_normal(size, np.float32)
    return encode_vector(values, encoding, layout=layout)


def assemble_frames(frame_type, serialised_frames, allocate_buffer=MemoryBuffer):
    frames = [frame_type.FromString(serialised) for serialised in serialised_frames]
    assembler = ChunkAssembler(frames[0], allocate_buffer)
    is_complete = [assembler.add_chunk(frame.chunk) for frame in frames]
    assert is_complete == [False] * (len(frames) - 1) + [True]
    assert all(len(frame.chunk) <= CHUNK_BYTES and frame.call == CALL_ID for frame in frames)
    return frames[0], assembler.get_vector()


def send_request(request):
    return decode_request(*assemble_frames(pb.ServerFrame, encode_request(CALL_ID, request)))


def send_reply(reply, allocate_buffer=MemoryBuffer):
    frames = encode_reply(CALL_ID, reply)
    return decode_reply(*assemble_frames(pb.AgentFrame, frames, allocate_buffer), "pi")


@given(SIZES, ENCODINGS, st.integers(0, 2**63))
def test_train_request_of_any_size_round_trips(size, encoding, round_number):
    delta = make_vector(size, encoding)
    model = ModelTransfer("plan", "new", "old", delta)
    received = send_request(TrainRequest(round_number, model, step_fraction=0.25))
    assert (received.round_number, received.step_fraction) == (round_number, 0.25)
    assert (received.model.digest, received.model.base_digest) == ("new", "old")
    assert np.array_equal(received.model.values.decode(), delta.decode())


@given(SIZES, ENCODINGS)
def test_several_deltas_round_trip_in_order(size, encoding):
    first = make_vector(size, encoding)
    second = EncodedVector(encoding, size, first.data[::-1].copy())
    model = ModelTransfer("plan", "new", "old", first, earlier_deltas=(second, second))
    received = send_request(TrainRequest(1, model)).model
    assert [bytes(v.data) for v in received.vectors] == [bytes(v.data) for v in model.vectors]


def test_job_keys_at_their_default_are_not_sent():
    request = DescribeRequest(Job(name="rooms", model="logistic", rounds=7))
    (frame,) = encode_request(CALL_ID, request)
    assert b'"rounds"' in frame
    assert b'"batch_size"' not in frame
    assert send_request(request) == request


@given(SIZES, ENCODINGS, st.sampled_from([0, 1 << 30]))
def test_update_round_trips_in_memory_and_on_disk(tmp_path_factory, size, encoding, budget_bytes):
    sent = Update(3, "base", frozenset({"another device"}), 40, make_vector(size, encoding))
    sent = replace(sent, class_indices=(0, 999))
    allocator = ReceiveBufferAllocator(tmp_path_factory.getbasetemp(), budget_bytes)
    received = send_reply(sent, allocator.allocate)
    assert (received.round_number, received.base_digest, received.example_count) == (3, "base", 40)
    assert (received.contributors, received.class_indices) == ({"pi"}, (0, 999))
    assert np.array_equal(received.delta.decode(), sent.delta.decode())


@given(SIZES, ENCODINGS)
def test_deflated_update_round_trips_and_is_never_longer(size, encoding):
    sent = Update(3, "base", frozenset(), 40, make_vector(size, encoding))
    first_frame, vector = assemble_frames(pb.AgentFrame, encode_reply(CALL_ID, sent, True))
    assert bytes(vector.data) == bytes(sent.delta.data)
    max_ratio = 0.9 if encoding == "int4" and size > 10 * 512 else 1
    assert first_frame.payload_bytes <= max_ratio * vector.data.nbytes


@pytest.mark.parametrize(
    "chunk",
    [
        zlib.compress(bytes(2_000_000))[2:-4],
        zlib.compress(bytes(3999))[2:-4],
        b"\xff" * 20,
        bytes(4001),
    ],
    ids=["too long", "too short", "damaged", "longer than the vector"],
)
def test_deflated_payload_must_decompress_to_its_declared_length(chunk):
    update = pb.Update(delta=pb.Vector(encoding=pb.Vector.FLOAT32, size=1000))
    frame = pb.AgentFrame(update=update, is_deflated=True, payload_bytes=len(chunk))
    with pytest.raises(MecflError, match=r"declared|DEFLATE"):
        ChunkAssembler(frame).add_chunk(chunk)


def test_bytes_beyond_the_declared_size_are_rejected():
    header = pb.Vector(encoding=pb.Vector.FLOAT32, size=2)
    assembler = ChunkAssembler(pb.AgentFrame(update=pb.Update(delta=header)))
    with pytest.raises(ReasonError) as caught:
        assembler.add_chunk(bytes(9))
    assert caught.value.reason.code is ReasonCode.PAYLOAD_TOO_LARGE


@pytest.mark.parametrize(
    ("encoding", "table_bytes"), [(pb.Vector.INT4, 10**6), (pb.Vector.INT8, 4)]
)
def test_oversized_table_of_exact_values_is_rejected_before_allocation(encoding, table_bytes):
    header = pb.Vector(encoding=encoding, size=100, table_bytes=table_bytes)
    with pytest.raises(ReasonError, match="table_bytes"):
        ChunkAssembler(pb.AgentFrame(update=pb.Update(delta=header)), pytest.fail)


def test_freed_buffer_returns_to_the_memory_budget(tmp_path):
    allocator = ReceiveBufferAllocator(tmp_path, memory_budget_bytes=400)
    buffer = allocator.allocate(VectorHeader("float32", 100, 400))
    assert not isinstance(allocator.allocate(VectorHeader("float32", 100, 400)), MemoryBuffer)
    del buffer
    assert isinstance(allocator.allocate(VectorHeader("float32", 100, 400)), MemoryBuffer)


@given(st.sampled_from(ReasonCode), st.text())
def test_refusal_keeps_its_code_and_has_a_short_printable_detail(code, detail):
    reason = send_reply(Refusal(Reason(code, detail * 99))).reason
    assert reason.code is code
    assert reason.detail.isprintable()
    assert len(reason.detail) <= 400


def test_unknown_refusal_code_is_kept_as_text():
    frame = pb.AgentFrame(refusal=pb.Refusal(code="future_code", detail="details"))
    assert decode_reply(frame, None, "pi").reason == Reason(
        ReasonCode.OTHER, "future_code: details"
    )
