"""The `Agents` service: one bidirectional stream for each device."""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import dataclass

import grpc

from mec_core.wire import PROTOCOL_VERSION
from mec_core.wire.v1 import agent_pb2 as pb
from mec_server.rpc.blocking_methods import AsyncContext, CallAbortedError
from mec_server.rpc.interceptors import get_caller
from mec_server.transport.connection_registry import ConnectionRegistry
from mec_server.transport.device_connection import DeviceConnection
from mec_server.transport.receive_buffers import ReceiveBufferAllocator


@dataclass(frozen=True)
class AgentService:
    connections: ConnectionRegistry
    buffer_allocator: ReceiveBufferAllocator

    def add_to_server(self, server: grpc.Server) -> None:
        # The generated servicer would serialise a broadcast once per device, so this takes bytes.
        handlers: dict[str, grpc.RpcMethodHandler[bytes, bytes]]
        handlers = {"Attach": grpc.stream_stream_rpc_method_handler(self.Attach)}
        generic_handler = grpc.method_handlers_generic_handler("mecfl.v1.Agents", handlers)
        server.add_generic_rpc_handlers([generic_handler])

    async def Attach(self, frames: AsyncIterator[bytes], context: AsyncContext) -> None:
        hello = pb.AgentFrame.FromString(await anext(frames, b"")).hello
        if hello.protocol != PROTOCOL_VERSION:
            outdated_side = "agent" if hello.protocol < PROTOCOL_VERSION else "server"
            raise CallAbortedError(
                grpc.StatusCode.FAILED_PRECONDITION,
                f"the agent uses protocol {hello.protocol} and the server uses protocol "
                f"{PROTOCOL_VERSION}; upgrade mecfl on the {outdated_side}",
            )
        connection = DeviceConnection(get_caller(context), hello, self.buffer_allocator)
        self.connections.add(connection)
        reader = asyncio.create_task(connection.read_frames(frames))
        # The writer may be blocked on a link that is full, so the reader also ends the connection.
        reader.add_done_callback(lambda _: self.connections.remove(connection))
        try:
            await connection.write_frames(context.write)
        finally:
            reader.cancel()
            self.connections.remove(connection)
        if connection.close_status:
            raise CallAbortedError(*connection.close_status)
