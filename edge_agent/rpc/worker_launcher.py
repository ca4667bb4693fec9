"""Runs the worker's entry point, and exits with a distinct status if it runs out of memory."""

import errno
import gc
import runpy
import sys
import traceback

OUT_OF_MEMORY_EXIT_STATUS = errno.ENOMEM

# torch, the dynamic loader and `threading` report a failed allocation only in their messages.
_OUT_OF_MEMORY_PHRASES = (
    "allocate memory",
    "out of memory",
    "bad_alloc",
    "failed to map segment",
    "cannot map zero-fill pages",
    "can't start new thread",
)


def is_out_of_memory(error: BaseException | None) -> bool:
    """Return whether `error`, or any error that led to it, is a failed allocation."""
    if error is None:
        return False
    message = str(error).lower()
    return (
        isinstance(error, MemoryError)
        or any(phrase in message for phrase in _OUT_OF_MEMORY_PHRASES)
        or is_out_of_memory(error.__cause__ or error.__context__)
    )


def main() -> None:
    gc.disable()  # collections would slow the imports; the worker enables them afterwards
    try:
        runpy.run_module("edge_agent.worker.main", run_name="__main__")
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        try:
            traceback.print_exc()
        finally:
            sys.exit(OUT_OF_MEMORY_EXIT_STATUS)


if __name__ == "__main__":
    main()
