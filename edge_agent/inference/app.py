"""The HTTP routes of `edge-agent serve`: predictions for the other programs on a board.

A web page in the owner's browser can also reach loopback. Its requests are refused: they have an
`Origin` header or, after DNS rebinding, a `Host` that is neither an address nor this host's name.
"""

import asyncio
import ipaddress
import json
import socket
import tempfile
from collections.abc import Awaitable, Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import IO, Any
from urllib.parse import urlsplit

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from edge_agent.data.readers.parquet import PARQUET_MAGIC
from edge_agent.data.selection import ColumnSelection
from edge_agent.inference.inputs import InferenceInputs, parse_json_inputs, read_inputs
from edge_agent.inference.outputs import build_predictions_json, format_outputs_json
from edge_agent.inference.predictor import Predictor
from mec_core.data.schema import Schema
from mec_core.errors import DataError, MecflError

MAX_BODY_BYTES = 16 << 20
MAX_IN_MEMORY_BODY_BYTES = 64 << 10  # a larger body waits for its turn in a temporary file
MAX_SMALL_BODY_BYTES = 4 << 10  # for a larger body, the fixed costs of a request matter little
MAX_OUTPUT_VALUE_COUNT = 1_000_000  # examples times outputs, in one response
BODY_TIMEOUT_SECONDS = 60

# These formats can decompress to gigabytes: ZIP (and so .npz), gzip and Parquet.
_COMPRESSED_MAGICS = (b"PK\3\4", b"\x1f\x8b", PARQUET_MAGIC)


def create_app(
    get_predictor: Callable[[], Predictor], listen_host: str, selection: ColumnSelection
) -> Starlette:
    """Return the ASGI application. `listen_host` is accepted in the `Host` header."""
    handler = _PredictionHandler(get_predictor, listen_host, selection)
    error_handlers: dict[Any, Callable[[Request, Exception], Awaitable[Response]]] = dict.fromkeys(
        (HTTPException, MecflError, ClientDisconnect), _handle_error
    )
    routes = [
        Route("/model", handler.handle_model, methods=["GET"]),
        Route("/predict", handler.handle_predict, methods=["POST"]),
    ]
    app = Starlette(routes=routes, exception_handlers=error_handlers)
    app.router.redirect_slashes = False  # a redirect would echo an unchecked Host header
    return app


class _PredictionHandler:
    def __init__(
        self, get_predictor: Callable[[], Predictor], listen_host: str, selection: ColumnSelection
    ) -> None:
        self._get_predictor = get_predictor
        self._selection = selection
        hostname = socket.gethostname().lower()
        short_name = hostname.partition(".")[0]
        self._host_names = frozenset(
            {"localhost", listen_host, hostname, short_name, f"{short_name}.local"}
        )
        self._executor = ThreadPoolExecutor(1)  # one prediction at a time bounds the memory
        self._pending_count = 0  # requests in the executor

    async def handle_model(self, request: Request) -> Response:
        self._reject_web_pages(request)
        return await self._create_response(lambda predictor: predictor.description, is_small=True)

    async def handle_predict(self, request: Request) -> Response:
        self._reject_web_pages(request)
        media_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()

        def predict(predictor: Predictor) -> dict[str, Any]:
            body.seek(0)
            return self._predict_body(predictor, body.read(), media_type)

        with tempfile.SpooledTemporaryFile(MAX_IN_MEMORY_BODY_BYTES) as body:
            try:
                await asyncio.wait_for(_receive_body(request, body), BODY_TIMEOUT_SECONDS)
            except asyncio.TimeoutError:
                raise HTTPException(408, f"send the body within {BODY_TIMEOUT_SECONDS} s") from None
            return await self._create_response(
                predict, is_small=body.tell() <= MAX_SMALL_BODY_BYTES
            )

    def _predict_body(self, predictor: Predictor, body: bytes, media_type: str) -> dict[str, Any]:
        is_small_json = media_type == "application/json" and len(body) <= MAX_SMALL_BODY_BYTES
        requires_text_parser = predictor.plan.job.window or self._selection.missing
        if is_small_json and not requires_text_parser:
            feed = predictor.typed_row_parser.parse_feed(body)
            if feed is not None:
                return format_outputs_json(predictor, [predictor.run_graph(feed)]) | {"notes": []}
        max_example_count = MAX_OUTPUT_VALUE_COUNT // predictor.output_count
        with _open_inputs(body, media_type, predictor.schema, self._selection) as inputs:
            return build_predictions_json(predictor, inputs, max_example_count)

    async def _create_response(
        self, build: Callable[[Predictor], Mapping[str, Any]], is_small: bool
    ) -> Response:
        """A small request runs on the event loop's thread if the executor is idle."""

        def build_response() -> Response:
            try:
                predictor = self._get_predictor()
            except (MecflError, OSError) as error:
                raise HTTPException(503, str(error)) from None
            return _create_json_response(build(predictor))

        if is_small and not self._pending_count:
            return build_response()
        self._pending_count += 1
        try:
            return await asyncio.get_running_loop().run_in_executor(self._executor, build_response)
        finally:
            self._pending_count -= 1

    def _reject_web_pages(self, request: Request) -> None:
        host_header = request.headers.get("host", "")
        if "origin" in request.headers or not _is_allowed_host(host_header, self._host_names):
            message = "requests from web pages are refused; use the board's address or host name"
            raise HTTPException(403, message)


@lru_cache(16)
def _is_allowed_host(host_header: str, host_names: frozenset[str]) -> bool:
    with suppress(ValueError):
        name = (urlsplit(f"//{host_header}").hostname or "").removesuffix(".")
        return name in host_names or bool(ipaddress.ip_address(name))
    return False


async def _receive_body(request: Request, file: IO[bytes]) -> None:
    """Copy the body to `file`, or raise status 413 if it exceeds `MAX_BODY_BYTES`."""
    chunks = request.stream()
    if int(request.headers.get("content-length", 0)) <= MAX_BODY_BYTES:
        async for chunk in chunks:
            file.write(chunk)
            if file.tell() > MAX_BODY_BYTES:
                break
        else:
            return
    # uvicorn discards the rest of the body only if the connection stays open. Closing it with
    # unread data would break the client's pipe before the client reads the response.
    if request.headers.get("connection", "").lower() == "close":
        async for _ in chunks:
            pass
    raise HTTPException(413, f"send at most {MAX_BODY_BYTES >> 20} MiB at a time")


@contextmanager
def _open_inputs(
    body: bytes, media_type: str, schema: Schema, selection: ColumnSelection
) -> Iterator[InferenceInputs]:
    if media_type == "application/json":
        yield parse_json_inputs(body, schema, selection)
        return
    if body.startswith(_COMPRESSED_MAGICS):
        raise HTTPException(415, "send JSON, CSV or an image")
    with tempfile.NamedTemporaryFile() as file:
        file.write(body)
        file.flush()
        try:
            yield read_inputs(Path(file.name), schema, selection, is_strict=True)
        except MecflError as error:
            raise DataError(str(error).replace(file.name, "the body")) from None


async def _handle_error(request: Request, error: Exception) -> Response:
    if not isinstance(error, HTTPException):
        return _create_json_response({"error": str(error)}, 400)
    if error.status_code in (404, 405):
        return _create_json_response({"error": "use POST /predict or GET /model"}, 404)
    return _create_json_response({"error": error.detail}, error.status_code)


def _create_json_response(content: Mapping[str, Any], status: int = 200) -> Response:
    return Response(json.dumps(content) + "\n", status, media_type="application/json")
