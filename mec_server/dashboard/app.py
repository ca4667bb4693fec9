"""The dashboard's HTTP routes, all of which are read-only."""

import threading
import time
from collections.abc import Callable, Hashable
from pathlib import Path

import structlog
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, PlainTextResponse, Response
from starlette.routing import Route

from mec_core.errors import MecflError
from mec_server.dashboard.auth import DashboardAuthenticator
from mec_server.dashboard.page import render_page
from mec_server.monitoring.liveness import LivenessMonitor
from mec_server.monitoring.views import MonitoringViews

CACHE_TTL_FACTOR = 100
MAX_CACHE_TTL_SECONDS = 5.0
MAX_CACHED_RESPONSES = 32
MAX_ROUND_DIGITS = 18

Handler = Callable[[Request], Response]

_SECURITY_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}

log = structlog.get_logger()


class ResponseCache:
    """Renders one response at a time, and caches it for 100 times the CPU time that it took.

    A view therefore uses about 1% of a core, independent of the number of clients.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._entries: dict[Hashable, tuple[float, bytes]] = {}  # expiry time and body

    def get_or_render(self, key: Hashable, render: Callable[[], bytes]) -> bytes:
        with self._lock:
            now, start_cpu_time = time.monotonic(), time.thread_time()
            unexpired = [item for item in self._entries.items() if item[1][0] > now]
            self._entries = dict(unexpired[-MAX_CACHED_RESPONSES:])
            if key not in self._entries:
                body = render()
                cpu_seconds = time.thread_time() - start_cpu_time
                ttl_seconds = min(CACHE_TTL_FACTOR * cpu_seconds, MAX_CACHE_TTL_SECONDS)
                self._entries[key] = time.monotonic() + ttl_seconds, body
            return self._entries[key][1]


def create_app(
    views: MonitoringViews,
    liveness: LivenessMonitor,
    authenticator: DashboardAuthenticator,
    state_directory: Path,
) -> Starlette:
    """Return the ASGI application."""
    cache, html = ResponseCache(), render_page()

    def handle_view(request: Request) -> Response:
        kind, query = request.path_params["kind"], request.query_params
        key = kind, query.get("name", ""), _parse_round_number(query.get("round", "0"))
        body = cache.get_or_render(key, lambda: views.render_view(*key))
        return Response(body, media_type="application/json")

    def handle_metrics(request: Request) -> Response:
        from mec_server.monitoring.prometheus import render_metrics  # loaded only if scraped

        body = cache.get_or_render(
            "metrics", lambda: render_metrics(views.get_status(), state_directory)
        )
        return Response(body, media_type="text/plain; version=0.0.4; charset=utf-8")

    def handle_health(request: Request) -> Response:
        if liveness.is_healthy:
            return PlainTextResponse("ok\n")
        return PlainTextResponse("housekeeping is failing or blocked; see the server's log\n", 503)

    # The page itself contains no data. Without TLS the server is on loopback, where Prometheus
    # may scrape without a login.
    is_plain_loopback = authenticator.tls is None
    app = Starlette(
        routes=[
            _create_route("/", lambda request: HTMLResponse(html), authenticator, is_public=True),
            _create_route("/api/{kind}", handle_view, authenticator),
            _create_route("/metrics", handle_metrics, authenticator, is_public=is_plain_loopback),
            _create_route("/healthz", handle_health, authenticator, is_public=True),
        ]
    )
    app.router.redirect_slashes = False  # a redirect would echo an unchecked Host header
    return app


def _parse_round_number(text: str) -> int:
    if not (text.isdecimal() and len(text) <= MAX_ROUND_DIGITS):
        raise MecflError(f"invalid round {text[:40]!r}; give a non-negative integer, such as 12")
    return int(text)


def _create_route(
    path: str, handler: Handler, authenticator: DashboardAuthenticator, is_public: bool = False
) -> Route:
    """Return a GET route with access checks, error responses and security headers."""

    def handle_request(request: Request) -> Response:
        denial = _check_access(request, authenticator, is_public)
        response = denial or _call_handler(handler, request)
        response.headers.update(_SECURITY_HEADERS)
        return response

    return Route(path, handle_request, methods=["GET"])


def _check_access(
    request: Request, authenticator: DashboardAuthenticator, is_public: bool
) -> Response | None:
    """Return an error response if the request is denied."""
    if not authenticator.is_allowed_host(request.headers.get("host", "")):
        return PlainTextResponse("unknown host; use the address from `mecfl dashboard`\n", 400)
    if not (is_public or authenticator.is_authorised(request.headers.get("authorization", ""))):
        # A Basic challenge makes a browser prompt for a password, which suits a remote login.
        scheme = "Basic" if authenticator.tls else "Bearer"
        challenge = {"WWW-Authenticate": f'{scheme} realm="mecfl", charset="UTF-8"'}
        message = "not logged in; open the link that `mecfl dashboard` prints\n"
        return PlainTextResponse(message, 401, challenge)
    return None


def _call_handler(handler: Handler, request: Request) -> Response:
    try:
        return handler(request)
    except MecflError as error:
        return JSONResponse({"error": str(error)}, 404)
    except Exception:
        log.exception("dashboard request failed")
        return JSONResponse({"error": "internal server error; see the server's log"}, 500)
