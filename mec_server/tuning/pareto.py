"""The Pareto front of a study's trials (AutoFL, section 5.3)."""

from collections.abc import Mapping, Sequence
from typing import TypeVar

from mec_server.tuning.config import COSTS, is_maximised

_K = TypeVar("_K")
ObjectiveValues = Mapping[str, float]


def compute_pareto_front(
    points: Mapping[_K, ObjectiveValues], objectives: Sequence[str], tolerance: float = 0
) -> list[_K]:
    """Return the keys of the non-dominated points, best first.

    Each improves on every earlier one in at least one objective. A cost counts as an
    improvement only if it is lower by the fraction `tolerance`.
    """
    losses = {
        key: [-values[name] if is_maximised(name) else values[name] for name in objectives]
        for key, values in points.items()
    }

    def has_improvement(key: _K, other_key: _K) -> bool:
        return any(
            loss < other_loss and (name not in COSTS or loss <= (1 - tolerance) * other_loss)
            for name, loss, other_loss in zip(
                objectives, losses[key], losses[other_key], strict=True
            )
        )

    front: list[_K] = []
    for key in sorted(points, key=losses.__getitem__):
        if all(has_improvement(key, other_key) for other_key in front):
            front.append(key)
    return front
