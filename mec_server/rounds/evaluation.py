"""Periodic evaluation of the meta-model on the devices' held-out data."""

from collections.abc import Callable, Mapping
from typing import TypeAlias

from mec_core.messages import EvaluationReply
from mec_server.rounds.callbacks import RoundCallback
from mec_server.rounds.checkpoint import Checkpoint
from mec_server.rounds.model_distributor import ModelDistributor
from mec_server.rounds.quality import EvaluationResult, pool_evaluation

MetricAggregator: TypeAlias = Callable[
    [Checkpoint, Mapping[str, EvaluationReply]], EvaluationResult
]
"""Given the replies by device, returns the metrics of the meta-model and personalised models."""


class EvaluationCallback(RoundCallback):
    """Adds metrics to the report every `evaluate_every` rounds, and after the final round."""

    def __init__(self, distributor: ModelDistributor, aggregate_metrics: MetricAggregator) -> None:
        self._distributor, self._aggregate_metrics = distributor, aggregate_metrics

    def on_round_end(self, checkpoint: Checkpoint) -> Checkpoint:
        interval = checkpoint.plan.job.evaluate_every
        if not (checkpoint.is_final or (interval and checkpoint.round % interval == 0)):
            return checkpoint
        result = self._aggregate_metrics(checkpoint, self._collect_replies(checkpoint))
        return checkpoint.replace_report(
            meta=result.meta, personal=result.personal, quality=result.quality
        )

    def _collect_replies(self, checkpoint: Checkpoint) -> dict[str, EvaluationReply]:
        """Return the replies of the devices that the defence does not distrust in this round.

        The final model goes to every ready device, and other models to the round's participants.
        """
        verdicts, is_final = checkpoint.report.verdicts, checkpoint.is_final
        ready_devices = self._distributor.list_ready_devices()
        devices = [name for name in ready_devices if is_final or name in verdicts]
        replies = self._distributor.request_scores(
            devices, checkpoint.weights, checkpoint.round, is_final
        )
        distrusted = checkpoint.report.list_distrusted_devices()
        return {
            name: reply
            for name in devices
            if name not in distrusted and isinstance(reply := replies.get(name), EvaluationReply)
        }


def pool_reply_metrics(
    checkpoint: Checkpoint, replies: Mapping[str, EvaluationReply]
) -> EvaluationResult:
    """Pool the metric counts that the devices of an unprotected job send in the clear."""
    meta_counts = [reply.meta for reply in replies.values()]
    personal_counts = [reply.personal for reply in replies.values()]
    return pool_evaluation(checkpoint.plan, meta_counts, personal_counts)
