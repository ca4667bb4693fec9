"""Hooks that the outer loop calls before and after each round."""

from mec_server.rounds.checkpoint import Checkpoint


class RoundCallback:
    """Base class of the hooks. The loop calls its callbacks in order; each method is optional."""

    def on_round_start(self, checkpoint: Checkpoint) -> None:
        """Run before each attempt at a round, with the checkpoint that the round starts from."""

    def on_round_end(self, checkpoint: Checkpoint) -> Checkpoint:
        """Return the new `checkpoint`, or an amended copy of it. It is not yet committed."""
        return checkpoint

    def should_stop(self, checkpoint: Checkpoint) -> bool:
        """Return whether `OuterLoop.iter_rounds` must stop after `checkpoint`."""
        return False
