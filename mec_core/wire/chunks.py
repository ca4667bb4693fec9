"""Splitting an encoded vector across frames, and reassembling it."""

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple, Protocol, TypeAlias

import numpy as np
import xxhash

from mec_core.errors import ProtocolError
from mec_core.reasons import ReasonCode, ReasonError
from mec_core.tensors.compression import EncodedVector, Encoding, get_encoded_size
from mec_core.tensors.exact_values import get_max_table_bytes
from mec_core.wire import CHUNK_BYTES, RESUME_CHUNK_BYTES
from mec_core.wire.deflate import PayloadInflater, deflate_payload
from mec_core.wire.v1 import agent_pb2 as pb

Frame: TypeAlias = pb.ServerFrame | pb.AgentFrame

_ENCODING_TO_PROTO: dict[Encoding, pb.Vector.Encoding] = {
    "float32": pb.Vector.FLOAT32,
    "int8": pb.Vector.INT8,
    "int4": pb.Vector.INT4,
    "sparse": pb.Vector.SPARSE,
    "words": pb.Vector.WORDS,
}
_PROTO_TO_ENCODING = {value: encoding for encoding, value in _ENCODING_TO_PROTO.items()}

_INCOMPRESSIBLE_ENCODINGS = ("float32", "words")
_MODEL_FIELDS = ("train", "evaluate", "deployment")

_LENGTH_DELIMITED_WIRE_TYPE = 2
_CHUNK_TAG = bytes([pb.ServerFrame.CHUNK_FIELD_NUMBER << 3 | _LENGTH_DELIMITED_WIRE_TYPE])


class VectorHeader(NamedTuple):
    encoding: Encoding
    size: int  # the number of values
    byte_count: int


def encode_vector_header(vector: EncodedVector) -> pb.Vector:
    return pb.Vector(
        encoding=_ENCODING_TO_PROTO[vector.encoding],
        size=vector.size,
        table_bytes=vector.data.nbytes - get_encoded_size(vector.encoding, vector.size),
    )


def get_vector_header(first_frame: Frame) -> VectorHeader | None:
    """Return the header of the vector that `first_frame` starts, if any."""
    vector_count, body_field = 1, first_frame.WhichOneof("body")
    if body_field in _MODEL_FIELDS:
        parent, field = getattr(first_frame, body_field).model, "values"
        vector_count += parent.extra_delta_count
    elif body_field in ("update", "summand"):
        parent = getattr(first_frame, body_field)
        field = "delta" if body_field == "update" else "words"
    else:
        return None
    if not parent.HasField(field):
        return None
    header: pb.Vector = getattr(parent, field)
    if header.encoding not in _PROTO_TO_ENCODING:
        raise ProtocolError(f"unknown vector encoding {header.encoding}; upgrade mecfl")
    encoding = _PROTO_TO_ENCODING[header.encoding]
    max_table_bytes = get_max_table_bytes(header.size) if encoding == "int4" else 0
    if header.table_bytes > max_table_bytes:
        raise ReasonError(
            ReasonCode.PAYLOAD_TOO_LARGE,
            f"table_bytes is {header.table_bytes:,}, and the limit is {max_table_bytes:,}",
        )
    byte_count = vector_count * (get_encoded_size(encoding, header.size) + header.table_bytes)
    return VectorHeader(encoding, header.size, byte_count)


def serialise_frames(
    first_frame: Frame, vectors: Sequence[EncodedVector], allows_deflate: bool
) -> Iterator[bytes]:
    """Yield `first_frame` with the first chunk of `vectors`, and a frame for each further chunk."""
    parts = [vector.data.data for vector in vectors]
    payload = parts[0] if len(parts) == 1 else memoryview(b"".join(parts))
    if allows_deflate and vectors and vectors[0].encoding not in _INCOMPRESSIBLE_ENCODINGS:
        deflated = deflate_payload(payload)
        if len(deflated) < len(payload):
            payload, first_frame.is_deflated = memoryview(deflated), True
    first_frame.payload_bytes = len(payload)
    if isinstance(first_frame, pb.ServerFrame) and len(payload) > RESUME_CHUNK_BYTES:
        first_frame.payload_id = xxhash.xxh3_128_hexdigest(payload)
    for offset in range(0, max(1, len(payload)), CHUNK_BYTES):
        frame = type(first_frame)(call=first_frame.call) if offset else first_frame
        chunk = payload[offset : offset + CHUNK_BYTES]
        # Serialised protobuf fields concatenate. Appending `chunk` copies it once, not three times.
        yield b"".join((frame.SerializeToString(), _get_chunk_prefix(len(chunk)), chunk))


@lru_cache(8)
def _get_chunk_prefix(byte_count: int) -> bytes:
    """Return the tag and the length of a `chunk` field."""
    # protobuf has no public varint encoder, so serialise a uint64 field and drop its tag.
    return _CHUNK_TAG + (pb.ServerFrame(call=byte_count).SerializeToString()[1:] or b"\0")


class ReceiveBuffer(Protocol):
    """Storage for the bytes of one incoming vector."""

    def write(self, offset: int, chunk: bytes) -> None: ...

    def to_vector(self) -> EncodedVector:
        """Return the vector without copying. Every call returns the same object."""


class MemoryBuffer:
    def __init__(self, header: VectorHeader) -> None:
        data = np.empty(header.byte_count, np.uint8)
        self._vector = EncodedVector(header.encoding, header.size, data)

    def write(self, offset: int, chunk: bytes) -> None:
        self._vector.data.data[offset : offset + len(chunk)] = chunk

    def to_vector(self) -> EncodedVector:
        return self._vector


class ChunkAssembler:
    """Reassembles the vector of one message, which may have none, from its chunks."""

    def __init__(
        self,
        first_frame: Frame,
        allocate_buffer: Callable[[VectorHeader], ReceiveBuffer] = MemoryBuffer,
    ) -> None:
        header = get_vector_header(first_frame)
        self._payload_bytes = self._vector_bytes = header.byte_count if header else 0
        self._inflater = PayloadInflater() if first_frame.is_deflated else None
        if self._inflater:
            self._payload_bytes = first_frame.payload_bytes
            _require_at_most(self._payload_bytes, self._vector_bytes)
        self._buffer = allocate_buffer(header) if header else None
        self.received_bytes = self._written_bytes = 0

    def add_chunk(self, chunk: bytes) -> bool:
        """Append `chunk`, and return whether the message is complete."""
        _require_at_most(self.received_bytes + len(chunk), self._payload_bytes)
        self.received_bytes += len(chunk)
        if self._buffer is not None:
            for piece in self._inflater.iter_pieces(chunk) if self._inflater else [chunk]:
                _require_at_most(self._written_bytes + len(piece), self._vector_bytes)
                self._buffer.write(self._written_bytes, piece)
                self._written_bytes += len(piece)
        is_complete = self.received_bytes == self._payload_bytes
        if is_complete and self._written_bytes < self._vector_bytes:
            raise ProtocolError(
                f"the payload has {self._written_bytes:,} bytes, and its header declared "
                f"{self._vector_bytes:,}"
            )
        return is_complete

    def get_vector(self) -> EncodedVector | None:
        return self._buffer.to_vector() if self._buffer is not None else None


def _require_at_most(byte_count: int, declared_bytes: int) -> None:
    if byte_count > declared_bytes:
        raise ReasonError(
            ReasonCode.PAYLOAD_TOO_LARGE,
            f"received more than the {declared_bytes:,} bytes that the header declared",
        )
