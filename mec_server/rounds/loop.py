"""RAFL's outer loop for one meta-model. Servers, simulations and studies all run this class."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TypeAlias

from mec_server.rounds.callbacks import RoundCallback
from mec_server.rounds.checkpoint import Checkpoint
from mec_server.rounds.model_distributor import ModelDistributor
from mec_server.rounds.pipeline import RoundPipeline
from mec_server.rounds.report import RoundReport
from mec_server.rounds.scheduler import RoundSkippedError

RoundExecutor: TypeAlias = Callable[[Callable[[], Checkpoint]], Checkpoint]
"""Receives `OuterLoop.run_round` and returns the next checkpoint, for example with retries."""


def _execute_once(run_round: Callable[[], Checkpoint]) -> Checkpoint:
    return run_round()


class OuterLoop:
    """Runs rounds from `checkpoint`. `jobs.loop_factory.create_outer_loop` builds one for a job."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        pipeline: RoundPipeline,
        callbacks: Sequence[RoundCallback],
    ) -> None:
        self.checkpoint = checkpoint
        # The next round clears the defence's history of these devices.
        self.pardoned_devices: frozenset[str] = frozenset()
        self._pipeline, self._callbacks = pipeline, callbacks

    @property
    def distributor(self) -> ModelDistributor:
        return self._pipeline.distributor

    def run(self, execute: RoundExecutor = _execute_once) -> Checkpoint:
        """Run all rounds of `iter_rounds`, and return the last checkpoint."""
        for _ in self.iter_rounds(execute):
            pass
        return self.checkpoint

    def iter_rounds(self, execute: RoundExecutor = _execute_once) -> Iterator[Checkpoint]:
        """Yield each new checkpoint, until one is final or a callback stops the loop."""
        while not self.checkpoint.is_final:
            self.checkpoint = execute(self.run_round)
            yield self.checkpoint
            if any(callback.should_stop(self.checkpoint) for callback in self._callbacks):
                return

    def run_round(self) -> Checkpoint:
        """Run one round. After `TooFewDevicesError`, `checkpoint` is unchanged: retry the call."""
        for callback in self._callbacks:
            callback.on_round_start(self.checkpoint)
        try:
            checkpoint = self._pipeline.run_round(self.checkpoint, self.pardoned_devices)
        except RoundSkippedError as error:
            checkpoint = _skip_round(self.checkpoint, error)
        for callback in self._callbacks:
            checkpoint = callback.on_round_end(checkpoint)
        self.checkpoint, self.pardoned_devices = checkpoint, frozenset()
        return checkpoint


def _skip_round(previous: Checkpoint, error: RoundSkippedError) -> Checkpoint:
    digest = previous.weights.digest
    report = RoundReport(previous.round + 1, digest, digest, note=str(error), final=error.is_final)
    return replace(previous, report=report)
