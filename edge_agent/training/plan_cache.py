"""A cache of values that depend only on a data set and a plan, and so are equal in each round."""

from collections.abc import Callable
from typing import Generic, TypeVar

from mec_core.job.plan import Plan

_T = TypeVar("_T")


class PlanCache(Generic[_T]):
    """Holds the value for the most recent plan. Plans are compared by identity, which is fast."""

    def __init__(self) -> None:
        self._entry: tuple[Plan, _T] | None = None

    def get_value(self, plan: Plan, compute_value: Callable[[], _T]) -> _T:
        if (entry := self._entry) is None or entry[0] is not plan:
            entry = self._entry = plan, compute_value()
        return entry[1]
