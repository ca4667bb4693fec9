"""What every call passes through: limits, authorisation, and conversion of errors to statuses."""

import asyncio
import inspect
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, TypeAlias, cast

import grpc
import structlog
from google.protobuf.message import DecodeError

from mec_core.errors import MecflError
from mec_core.pki.identity import Role
from mec_core.wire.transport import RENEWAL_TRAILER
from mec_server.federation.membership import (
    AccessDeniedError,
    Caller,
    Membership,
    parse_caller_certificate,
)
from mec_server.rpc.blocking_methods import (
    AsyncContext,
    CallAbortedError,
    Handler,
    get_method,
    run_blocking_method,
)

FIRST_MESSAGE_TIMEOUT_SECONDS = 10
FIRST_CHUNK_TIMEOUT_SECONDS = 120  # for an upload, whose first chunk may cross a slow link
MAX_CALLS_PER_CERTIFICATE = 32

# Every service on the mutual-TLS port must be listed. None admits any certificate that TLS accepts.
REQUIRED_ROLE_BY_SERVICE: dict[str, Role | None] = {
    "mecfl.v1.Agents": "device",
    "mecfl.v1.Operator": "operator",
    "mecfl.v1.Studies": "operator",
    "mecfl.v1.Peer": "server",
    "grpc.health.v1.Health": None,
}

_AnyContext: TypeAlias = "grpc.ServicerContext | AsyncContext"

log = structlog.get_logger()


class CallInterceptor(grpc.aio.ServerInterceptor):
    """Serves at most `max_call_count` calls at a time.

    With a `membership`, it checks each caller against `REQUIRED_ROLE_BY_SERVICE`. A method that is
    a coroutine runs on the event loop, and writes its responses to the context. Any other gets a
    thread.
    """

    def __init__(self, max_call_count: int, membership: Membership | None) -> None:
        self._max_call_count, self._membership = max_call_count, membership
        self._executor = ThreadPoolExecutor(max_call_count)  # so that no call waits for another
        self._call_count = 0
        self._call_count_by_certificate = Counter[bytes]()

    async def intercept_service(
        self,
        continuation: "Callable[[grpc.HandlerCallDetails], Awaitable[Handler | None]]",
        handler_call_details: grpc.HandlerCallDetails,
    ) -> "Handler | None":
        if (handler := await continuation(handler_call_details)) is None:
            return None
        _, service_name, _ = handler_call_details.method.split("/")
        # Every call is handled as a stream, because gRPC waits for a unary request with no timeout.
        return grpc.stream_stream_rpc_method_handler(
            partial(self._handle_call, service_name, handler),
            handler.request_deserializer,
            handler.response_serializer,
        )

    async def _handle_call(
        self, service_name: str, handler: Handler, _requests: object, context: AsyncContext
    ) -> None:
        try:
            with self._acquire_call_slot(_get_client_certificate(context)):
                await self._call_method(service_name, handler, context)
            return
        except grpc.aio.BaseError:  # the connection broke, or the server has stopped
            pass
        except Exception as error:
            with suppress(grpc.aio.InternalError):  # as above
                await context.abort(*_get_error_status(error))
        raise asyncio.CancelledError  # gRPC then sends no status, and logs no traceback

    async def _call_method(
        self, service_name: str, handler: Handler, context: AsyncContext
    ) -> None:
        is_upload = handler.stream_unary is not None
        timeout = FIRST_CHUNK_TIMEOUT_SECONDS if is_upload else FIRST_MESSAGE_TIMEOUT_SECONDS
        try:
            first_request = await asyncio.wait_for(context.read(), timeout)
        except asyncio.TimeoutError:
            message = f"no request arrived within {timeout} s"
            raise CallAbortedError(grpc.StatusCode.CANCELLED, message) from None
        if first_request is grpc.aio.EOF and not handler.request_streaming:
            raise MecflError("the call contained no request")
        if self._membership and (role := REQUIRED_ROLE_BY_SERVICE[service_name]):
            caller = get_caller(context)
            if new_chain := await asyncio.to_thread(_authorise, self._membership, caller, role):
                context.set_trailing_metadata(((RENEWAL_TRAILER, new_chain.encode()),))
        requests, method = _iter_requests(first_request, context), get_method(handler)
        if inspect.iscoroutinefunction(method):
            await method(requests, context)
        else:
            await run_blocking_method(handler, requests, context, self._executor)

    @contextmanager
    def _acquire_call_slot(self, certificate: bytes) -> Iterator[None]:
        counts = self._call_count_by_certificate
        if certificate and counts[certificate] >= MAX_CALLS_PER_CERTIFICATE:
            raise _create_limit_error("certificate", MAX_CALLS_PER_CERTIFICATE)
        if self._call_count >= self._max_call_count:
            raise _create_limit_error("server", self._max_call_count)
        self._call_count += 1
        counts[certificate] += 1
        try:
            yield
        finally:
            self._call_count -= 1
            counts[certificate] -= 1
            if not counts[certificate]:
                del counts[certificate]


def get_caller(context: _AnyContext) -> Caller:
    """Return the client of a call on the mutual-TLS port."""
    return parse_caller_certificate(_get_client_certificate(context).decode())


def get_caller_name(context: _AnyContext) -> str:
    return get_caller(context).subject.name


def _authorise(membership: Membership, caller: Caller, role: Role) -> str | None:
    """Raise unless `caller` has `role`. Return its renewed certificate chain, if one is due."""
    membership.authorise_caller(caller, role)
    membership.register_if_unknown(caller)
    # A device receives its renewal on its stream instead.
    return None if role == "device" else membership.renew_if_due(caller)


async def _iter_requests(first_request: Any, context: AsyncContext) -> AsyncIterator[Any]:
    request = first_request
    while request is not grpc.aio.EOF:
        yield request
        request = await context.read()


def _create_limit_error(subject: str, limit: int) -> CallAbortedError:
    message = f"this {subject} has reached the limit of {limit} open calls; wait for one to end"
    return CallAbortedError(grpc.StatusCode.RESOURCE_EXHAUSTED, message)


def _get_error_status(error: Exception) -> tuple[grpc.StatusCode, str]:
    """Return a status code and a one-line message, and log an error of the server's own."""
    match error:
        case CallAbortedError():
            return error.code, str(error)
        case AccessDeniedError():
            return grpc.StatusCode.PERMISSION_DENIED, str(error)
        case MecflError():
            return grpc.StatusCode.INVALID_ARGUMENT, str(error)
        case DecodeError():
            return grpc.StatusCode.INVALID_ARGUMENT, "a message could not be parsed"
        case NotImplementedError():
            return grpc.StatusCode.UNIMPLEMENTED, "the method is not implemented"
        case OSError():
            log.error("call failed", reason=str(error))
            return grpc.StatusCode.INTERNAL, f"on the server: {error}; check its disk"
    log.error("call failed", exc_info=error)
    return grpc.StatusCode.INTERNAL, "internal server error; see the server's log"


def _get_client_certificate(context: _AnyContext) -> bytes:
    """Return the client's PEM certificate, which is empty on the enrolment port."""
    return b"".join(cast(list[bytes], context.auth_context().get("x509_pem_cert", [])))
