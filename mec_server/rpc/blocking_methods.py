"""Runs an ordinary, blocking method of a service for a call on the event loop.

gRPC's own adapter for such methods has no `is_active`, and its `abort` does not raise.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import Executor
from typing import Any, NoReturn, TypeAlias

import grpc

from mec_server.rpc.event_loop import run_on_event_loop

AsyncContext: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"
Handler: TypeAlias = "grpc.RpcMethodHandler[Any, Any]"


class CallAbortedError(Exception):
    """Ends the call with the status `code`. The exception's message becomes its details."""

    def __init__(self, code: grpc.StatusCode, message: str) -> None:
        super().__init__(message)
        self.code = code


class BlockingContext:
    """The part of `grpc.ServicerContext` that services use. Any thread may call it."""

    def __init__(self, context: AsyncContext) -> None:
        self._auth_context = context.auth_context()
        self._is_active = True
        # Generated code calls these in a method that is not implemented.
        self.set_code, self.set_details = context.set_code, context.set_details

    def auth_context(self) -> object:
        return self._auth_context

    def is_active(self) -> bool:
        return self._is_active

    def abort(self, code: grpc.StatusCode, details: str) -> NoReturn:
        raise CallAbortedError(code, details)

    def deactivate(self) -> None:
        self._is_active = False


def get_method(handler: Handler) -> Callable[[Any, Any], Any]:
    methods = handler.unary_unary, handler.unary_stream, handler.stream_unary, handler.stream_stream
    return next(method for method in methods if method is not None)


async def run_blocking_method(
    handler: Handler, requests: AsyncIterator[Any], context: AsyncContext, executor: Executor
) -> None:
    """Call the method of `handler` on a thread of `executor`, and write its responses.

    A cancelled call returns only with its thread, so that limits on calls also bound threads.
    """
    blocking_context = BlockingContext(context)

    async def read_request() -> Any:
        return await anext(requests, None)

    def iter_requests() -> Iterator[Any]:
        yield from iter(lambda: run_on_event_loop(read_request()), None)
        if not blocking_context.is_active():  # which also ends the requests
            raise CallAbortedError(grpc.StatusCode.CANCELLED, "the client cancelled the call")

    def call_method(request: Any) -> None:
        result = get_method(handler)(request, blocking_context)
        for response in result if handler.response_streaming else [result]:
            run_on_event_loop(context.write(response))

    request = iter_requests() if handler.request_streaming else await anext(requests)
    outcome = asyncio.get_running_loop().run_in_executor(executor, call_method, request)
    try:
        await asyncio.wait([outcome])  # unlike `await outcome`, cancellation leaves it pending
    except asyncio.CancelledError:
        blocking_context.deactivate()
        await asyncio.gather(outcome, return_exceptions=True)
        raise
    outcome.result()
