"""Resuming a partly transferred message. The idle agent imports this module, so it has no NumPy."""

from collections.abc import Iterable, Iterator

from mec_core.wire import RESUME_CHUNK_BYTES
from mec_core.wire.v1 import agent_pb2 as pb


def iter_resumed_frames(
    frame_type: type[pb.ServerFrame] | type[pb.AgentFrame], frames: Iterable[bytes], offset: int
) -> Iterator[bytes]:
    """Yield a message's serialised `frames` again, without the first `offset` payload bytes.

    A broken stream loses the chunk in transit, so the remainder is sent in small chunks.
    """
    position = 0
    for serialised in frames:
        frame = frame_type.FromString(serialised)
        chunk = frame.chunk
        if frame.WhichOneof("body"):
            frame.offset, frame.chunk = offset if frame.payload_bytes else 0, b""
            yield frame.SerializeToString()
        for start in range(max(0, offset - position), len(chunk), RESUME_CHUNK_BYTES):
            piece = chunk[start : start + RESUME_CHUNK_BYTES]
            yield frame_type(call=frame.call, chunk=piece).SerializeToString()
        position += len(chunk)
