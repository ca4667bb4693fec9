"""Commits a model's checkpoints in the background, with a bound on the rate of disk writes."""

import math
import threading
import time
from collections.abc import Callable, Sequence

from mec_server.rounds.checkpoint import Checkpoint
from mec_server.rounds.report import RoundReport

# A token bucket of checkpoint files: a burst, and then a sustained rate.
MAX_BURST_COMMIT_COUNT = 1000
COMMITS_PER_SECOND = 1.0
MILESTONE_INTERVAL = 100  # multiples of this round always get a file, so rollbacks can reach them


class CheckpointCommitter:
    """Overlaps each commit with the next round. Use it as a context manager.

    While the token bucket is empty and `may_batch()` is true, rounds are committed in batches:
    `commit` receives the batch's last checkpoint, and the reports of the rounds before it.
    An exception from `commit` is raised by the next `submit`, or on leaving the context.
    """

    def __init__(
        self,
        commit: Callable[[Checkpoint, Sequence[RoundReport]], None],
        may_batch: Callable[[], bool],
    ) -> None:
        self._commit, self._may_batch = commit, may_batch
        self._condition = threading.Condition()
        self._checkpoint: Checkpoint | None = None  # submitted, and not yet being written
        self._earlier_reports: list[RoundReport] = []
        self._is_writing = self._is_closing = False
        self._error: Exception | None = None
        self._token_count, self._counted_at = float(MAX_BURST_COMMIT_COUNT), time.monotonic()
        self._thread = threading.Thread(target=self._write_until_closed, daemon=True)

    def __enter__(self) -> "CheckpointCommitter":
        self._thread.start()
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        with self._condition:
            self._is_closing = True
            self._condition.notify_all()
        self._thread.join()
        if self._error and error_type is None:
            raise self._error

    def submit(self, checkpoint: Checkpoint) -> None:
        """Wait until the previous checkpoint is written or can be batched, and queue this one."""
        with self._condition:
            self._condition.wait_for(lambda: self._error or self._can_accept())
            if self._error:
                raise self._error
            if self._checkpoint is not None:
                self._earlier_reports.append(self._checkpoint.report)
            self._checkpoint = checkpoint
            self._condition.notify_all()

    def _can_accept(self) -> bool:
        if self._is_writing:
            return False
        if self._checkpoint is None or self._get_delay_seconds() > 0:
            return True
        self._condition.notify_all()  # it is due, and the writer may still be sleeping
        return False

    def _get_delay_seconds(self) -> float:
        """Return how long the queued checkpoint must wait for a token."""
        assert self._checkpoint is not None
        now = time.monotonic()
        refill = (now - self._counted_at) * COMMITS_PER_SECOND
        self._token_count = min(MAX_BURST_COMMIT_COUNT, self._token_count + refill)
        self._counted_at = now
        is_milestone = self._checkpoint.round % MILESTONE_INTERVAL == 0
        if self._token_count >= 1 or self._is_closing or is_milestone or not self._may_batch():
            return 0
        return (1 - self._token_count) / COMMITS_PER_SECOND

    def _write_until_closed(self) -> None:
        while self._write_next_batch():
            pass

    def _write_next_batch(self) -> bool:
        """Return False when there is nothing more to write."""
        with self._condition:
            while delay := math.inf if self._checkpoint is None else self._get_delay_seconds():
                if self._is_closing:
                    return False
                self._condition.wait(None if delay == math.inf else delay)
            checkpoint, reports = self._checkpoint, self._earlier_reports
            assert checkpoint is not None
            self._checkpoint, self._earlier_reports, self._is_writing = None, [], True
            self._token_count = max(0, self._token_count - 1)
        try:
            self._commit(checkpoint, reports)
        except Exception as error:
            self._error = error
        with self._condition:
            self._is_writing = False
            self._condition.notify_all()
        return self._error is None
