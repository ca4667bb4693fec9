"""`mecfl status --watch`, which keeps polling while a server restarts."""

import json
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from rich.console import Console
from rich.live import Live

from mecfl.client import Client
from mecfl.commands.display import create_console
from mecfl.commands.status_display import render_status
from mecfl.connection import ServerUnreachableError

REFRESH_INTERVAL_SECONDS = 1


def watch_status(client: Client, as_json: bool) -> None:
    """Redraw the status on a terminal. Otherwise print each change, or one JSON line a second."""
    console = create_console()
    with suppress(KeyboardInterrupt):
        if as_json:
            for view in _iter_statuses(client):
                print(json.dumps(view), flush=True)
        elif console.is_terminal:
            with Live(console=console, auto_refresh=False) as live:
                for view in _iter_statuses(client):
                    live.update(
                        view.get("error") or render_status(view, console.height), refresh=True
                    )
        else:
            _print_changes(client, console)


def _print_changes(client: Client, console: Console) -> None:
    last_output = ""
    for view in _iter_statuses(client):
        with console.capture() as capture:
            console.print(view.get("error") or render_status(view))
        if capture.get() != last_output:
            print(time.strftime("%H:%M:%S"), last_output := capture.get(), sep="\n", flush=True)


def _iter_statuses(client: Client) -> Iterator[dict[str, Any]]:
    while True:
        try:
            yield client.status()
        except ServerUnreachableError as error:
            yield {"error": f"Still trying: {error}"}
        time.sleep(REFRESH_INTERVAL_SECONDS)
