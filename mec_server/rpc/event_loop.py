"""The event loop on which a process's gRPC servers run."""

import asyncio
import threading
from collections.abc import Coroutine
from functools import cache
from typing import Any, TypeVar

_ResultT = TypeVar("_ResultT")


@cache
def get_event_loop() -> asyncio.AbstractEventLoop:
    """Return the loop, which runs on its own thread. gRPC supports only one loop in a process."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="grpc-loop", daemon=True).start()
    return loop


def run_on_event_loop(coroutine: Coroutine[Any, Any, _ResultT]) -> _ResultT:
    """Run `coroutine` on the loop, and block the calling thread until it returns."""
    return asyncio.run_coroutine_threadsafe(coroutine, get_event_loop()).result()
