"""Entry-point set-up shared by all programs: error reporting and signal handling."""

import os
import signal
import sys
import threading
from collections.abc import Callable

from mec_core.errors import MecflError
from mec_core.optional_imports import require_dependency
from mec_core.validation import sanitise_text

MAX_ERROR_LENGTH = 2000


def get_package_version() -> str:
    from importlib import metadata

    return metadata.version("mecfl")


def run_entry_point(main: Callable[[], object]) -> None:
    """Call `main`. Report a user-correctable error as one line, with exit status 1."""
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # mecfl logs each gRPC failure itself
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")  # children are spawned, never forked
    try:
        with require_dependency("this command"):
            main()
        return
    except MecflError as error:
        message = str(error)
    except OSError as error:
        message = f"{error.filename}: {error.strerror}" if error.filename else str(error)
    sys.exit(f"error: {sanitise_text(message, MAX_ERROR_LENGTH)}")


def install_stop_handlers() -> threading.Event:
    """Return an event that is set on SIGINT or SIGTERM."""
    stop_event = threading.Event()
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, lambda *_: stop_event.set())
    return stop_event
