"""The result of a round: the unit that is stored, replicated and resumed from."""

from dataclasses import dataclass, replace
from typing import Any

from mec_core.job.plan import Plan
from mec_core.tensors.state import ComponentState
from mec_core.tensors.weights import Weights
from mec_server.rounds.report import RoundReport


@dataclass(frozen=True)
class Checkpoint:
    """A meta-model, the state of the server's components, and the report of the round."""

    plan: Plan
    weights: Weights
    state: ComponentState
    report: RoundReport

    @property
    def round(self) -> int:
        return self.report.round

    @property
    def is_final(self) -> bool:
        return self.report.is_final_for(self.plan.job)

    @property
    def privacy_state(self) -> ComponentState:
        """The entries of `state` that are carried over whatever state the defence returns."""
        return {key: array for key, array in self.state.items() if key.startswith("privacy.")}

    def replace_report(self, **changes: Any) -> "Checkpoint":
        """Return a copy in which the named fields of the report are changed."""
        return replace(self, report=replace(self.report, **changes))
