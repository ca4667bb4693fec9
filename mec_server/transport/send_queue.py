"""A stream's outgoing frames, which any thread may queue and one coroutine sends."""

import asyncio
from collections import deque
from collections.abc import Iterable, Iterator
from functools import cache


class _Waker:
    """Completes futures of one event loop from any thread.

    A broadcast then interrupts the loop a few times, instead of once for each device.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop, self._is_scheduled = loop, False
        self._futures = deque[asyncio.Future[None]]()

    def complete_future(self, future: asyncio.Future[None]) -> None:
        self._futures.append(future)
        if not self._is_scheduled:
            self._is_scheduled = True
            self._loop.call_soon_threadsafe(self._complete_all)

    def _complete_all(self) -> None:
        self._is_scheduled = False  # first, so that no concurrently added future is missed
        while self._futures:
            if not (future := self._futures.popleft()).done():
                future.set_result(None)


_get_waker = cache(_Waker)


class SendQueue:
    def __init__(self) -> None:
        self._messages = deque[Iterable[bytes]]()
        self._waiter: asyncio.Future[None] | None = None

    @property
    def is_empty(self) -> bool:
        return not self._messages

    def put(self, frames: Iterable[bytes]) -> None:
        """Queue the serialised `frames` of one message, and end a pending `wait`."""
        self._messages.append(frames)
        if (waiter := self._waiter) is not None:
            _get_waker(waiter.get_loop()).complete_future(waiter)

    def iter_frames(self) -> Iterator[bytes]:
        """Remove and yield frames until the queue is empty."""
        while self._messages:
            yield from self._messages.popleft()

    async def wait(self) -> None:
        """Wait until a message is queued."""
        # The waiter is published before the check, so a concurrent `put` sees it or is seen.
        self._waiter = waiter = asyncio.get_running_loop().create_future()
        if not self._messages:
            await waiter
        self._waiter = None
