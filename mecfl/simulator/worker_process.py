"""Forked processes that run some of a simulation's devices.

A fork shares the data sets with its parent, and inherits the user's functions. So nothing of the
user's is pickled or imported again, and a script needs no `if __name__ == "__main__"` guard.
"""

import multiprocessing
import os
import pickle
import signal
import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import Connection
from typing import Any

from threadpoolctl import threadpool_limits

from edge_agent.training.threads import get_thread_count, set_thread_count
from mec_core.errors import ConfigError, MecflError

# Libraries that are loaded after the fork read their thread counts from these.
THREAD_COUNT_VARIABLES = "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"


def validate_worker_count(worker_count: int | None) -> None:
    if worker_count is not None and not (isinstance(worker_count, int) and worker_count >= 1):
        raise ConfigError(f"--workers is {worker_count!r}; give 1 or more")


@contextmanager
def limit_to_one_thread() -> Iterator[None]:
    """Run NumPy and training on one thread, whatever this process used before.

    The order of floating-point sums depends on the thread count, and a digest must not. A fork
    also lacks the threads of its parent's pools, and would wait for them forever.
    """
    with ExitStack() as exit_stack:
        exit_stack.callback(set_thread_count, get_thread_count())
        set_thread_count(1)
        if torch := sys.modules.get("torch"):  # threadpoolctl cannot see torch's own copy of MKL
            exit_stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(1)
        exit_stack.enter_context(threadpool_limits(1))
        yield


def count_usable_cores(max_count: int | None) -> int:
    """Return how many processes a simulation may use, including this one.

    That is `max_count` if given, and otherwise the cores within the affinity mask and the cgroup's
    quota. It is 1 where a fork is unsafe, and in the worker of a thread pool or a process pool,
    whose owner already divides the cores.
    """
    torch = sys.modules.get("torch")
    if (
        sys.platform != "linux"
        or (torch and torch.cuda.is_initialized())
        or multiprocessing.parent_process()
        or threading.current_thread() is not threading.main_thread()
    ):
        return 1
    if max_count:
        return max_count
    from joblib import cpu_count  # slow to import, and a short simulation never gets here

    return int(cpu_count())


class WorkerProcess:
    """Calls `function` in a fork of this process, once for each `submit_call`.

    `siblings` are the earlier workers, whose connections the fork must not keep open. Raises
    `ChildProcessError` if torch cannot train in the fork.
    """

    def __init__(self, function: Callable[..., Any], siblings: Sequence["WorkerProcess"]) -> None:
        context = multiprocessing.get_context("fork")
        self._connection, child_connection = context.Pipe()
        parent_connections = [worker._connection for worker in (*siblings, self)]
        self._process = context.Process(
            target=_serve_calls, args=(function, child_connection, parent_connections), daemon=True
        )
        with warnings.catch_warnings(), child_connection:
            # The other threads are idle BLAS threads and the progress bar's. The fork uses neither.
            warnings.filterwarnings("ignore", ".*multi-threaded", DeprecationWarning)
            self._process.start()
        if not self.receive_result():
            self.close()
            raise ChildProcessError("autograd has started threads, so it cannot run in a fork")

    def submit_call(self, *arguments: Any) -> None:
        with suppress(OSError):  # `receive_result` reports that the process has died
            self._connection.send_bytes(pickle.dumps(arguments, pickle.HIGHEST_PROTOCOL))

    def receive_result(self) -> Any:
        """Wait for the result of the submitted call, or raise its exception."""
        try:
            result, error = pickle.loads(self._connection.recv_bytes())
        except (EOFError, OSError):
            self._process.join()
            raise MecflError(
                f"a simulation process died with exit code {self._process.exitcode}; "
                "if memory ran out, use --workers 1"
            ) from None
        if error:
            raise error from RuntimeError(f"in a simulation process:\n{result}")
        return result

    def close(self) -> None:
        self._process.kill()
        self._process.join()
        self._connection.close()


def _serve_calls(
    function: Callable[..., Any], connection: Connection, parent_connections: Sequence[Connection]
) -> None:
    """Serve until the parent closes `connection`, which also happens if it is killed."""
    for parent_connection in parent_connections:
        parent_connection.close()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C
    os.environ.update(dict.fromkeys(THREAD_COUNT_VARIABLES, "1"))
    set_thread_count(1)
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)
    # A progress bar replaces both streams, and its thread may have held their lock at the fork.
    sys.stdout, sys.stderr = (open(fd, "w", 1, closefd=False) for fd in (1, 2))  # noqa: SIM115
    with suppress(EOFError, OSError):
        connection.send((_can_run_autograd(), None))
        while True:
            arguments = pickle.loads(connection.recv_bytes())
            try:
                message = pickle.dumps((function(*arguments), None), pickle.HIGHEST_PROTOCOL)
            except Exception as error:
                message = _serialise_error(error)
            connection.send_bytes(message)


def _can_run_autograd() -> bool:
    """Return true also if torch is not loaded, since it then has no threads."""
    if torch := sys.modules.get("torch"):
        try:
            with torch.enable_grad():
                torch.ones((), requires_grad=True).backward()
        except RuntimeError:
            return False
    return True


def _serialise_error(error: Exception) -> bytes:
    """Pickle the traceback's text with `error`, or with a substitute if it cannot be restored."""
    try:
        pickle.loads(message := pickle.dumps((traceback.format_exc(), error)))
    except Exception:
        substitute = (MecflError if isinstance(error, MecflError) else RuntimeError)(str(error))
        return pickle.dumps(("".join(traceback.format_exception(error)), substitute))
    return message
