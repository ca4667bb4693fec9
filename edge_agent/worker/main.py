"""The entry point of the worker process, which the agent runs only while there are requests."""

import gc
import sys
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

from edge_agent.state_directory import AgentStateDirectory
from edge_agent.worker.allocator import configure_allocator
from edge_agent.worker.device import Device
from mec_core.errors import MecflError
from mec_core.messages import Refusal, Reply, Request
from mec_core.reasons import Reason
from mec_core.wire.chunks import ChunkAssembler
from mec_core.wire.codec import decode_request, encode_reply
from mec_core.wire.v1.agent_pb2 import ServerFrame


def serve_requests(pipe: Connection, handle_request: Callable[[Request], Reply]) -> None:
    """Read request frames from `pipe` and write reply frames, until the agent closes it."""
    first_frame, assembler = ServerFrame(), None
    with suppress(EOFError, ConnectionError):
        while True:
            frame = ServerFrame.FromString(pipe.recv_bytes())
            try:
                if frame.WhichOneof("body") or frame.call != first_frame.call:
                    # Drop any incomplete request first, in case the new frame is invalid.
                    first_frame, assembler = frame, None
                    assembler = ChunkAssembler(frame)
                if assembler is None or not assembler.add_chunk(frame.chunk):
                    continue
                if vector := assembler.get_vector():
                    configure_allocator(vector.size)
                reply = handle_request(decode_request(first_frame, vector))
            except MecflError as error:
                reply = Refusal(Reason.from_error(error))
            assembler = vector = None
            for encoded_frame in encode_reply(first_frame.call, reply, first_frame.allows_deflate):
                pipe.send_bytes(encoded_frame)


def main(create_device: Callable[[AgentStateDirectory], Device] = Device) -> None:
    """Serve requests. The last two arguments are the state directory and the pipe's descriptor."""
    *_, state_path, file_descriptor = sys.argv
    device = create_device(AgentStateDirectory(Path(state_path)))
    gc.freeze()  # later collections skip the objects of the imported modules
    gc.enable()
    serve_requests(Connection(int(file_descriptor)), device.handle_request)


if __name__ == "__main__":
    main()
