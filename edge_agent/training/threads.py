"""The threads that training and evaluation may use in this process.

There is one unless a worker's thread policy allows more. NumPy's BLAS always has one, because its
results could depend on its thread count. Large operations are split into a fixed set of blocks
instead, so that a dense model's digest is the same on any number of threads.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import TYPE_CHECKING, TypeVar

import numpy as np

if TYPE_CHECKING:
    from concurrent.futures import ThreadPoolExecutor

_T = TypeVar("_T")

_thread_count = 1


def get_thread_count() -> int:
    return _thread_count


def set_thread_count(thread_count: int) -> None:
    global _thread_count
    _thread_count = thread_count


def run_in_parallel(function: Callable[[_T], object], items: Sequence[_T]) -> None:
    """Call `function` on each of `items`, on up to `get_thread_count()` threads."""
    thread_count = min(_thread_count, len(items))
    if thread_count <= 1:
        for item in items:
            function(item)
        return

    def run_partition(index: int) -> None:
        with np.errstate(all="ignore"):  # as in the calling thread, which reports divergence
            for item in items[index::thread_count]:
                function(item)

    list(_get_executor().map(run_partition, range(thread_count)))


@cache
def _get_executor() -> "ThreadPoolExecutor":
    from concurrent.futures import ThreadPoolExecutor

    return ThreadPoolExecutor()
