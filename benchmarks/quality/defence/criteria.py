"""The thresholds that the defence should meet on every workload."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from statistics import mean


@dataclass(frozen=True)
class Criterion:
    """`compute_value` maps a `CellResult` of the given `kind` to points or percent."""

    name: str
    kind: str  # see `get_kind`
    limit: float
    compute_value: Callable

    def is_missed_by(self, result):
        return get_kind(result.cell) == self.kind and self.compute_value(result) > self.limit

    def compute_group_means(self, results):
        """Return the mean over fleets and seeds, by workload name and attack."""
        groups = defaultdict(list)
        for result in results:
            if get_kind(result.cell) == self.kind:
                key = result.cell.workload.name, result.cell.attack
                groups[key].append(self.compute_value(result))
        return {key: mean(values) for key, values in groups.items()}


def get_kind(cell):
    return "honest" if cell.attack == "none" else "backdoor" if cell.is_backdoor else "untargeted"


def compute_loss(result):
    return result.reference["score"] - result.defended["score"]


def compute_loss_against_no_defence(result):
    return result.undefended["score"] - result.defended["score"]


def create_percent_getter(key):
    return lambda result: 100 * (result.defended[key] or 0)


CRITERIA = (
    Criterion("loss against FedAvg", "honest", 0.5, compute_loss),
    Criterion("updates rejected", "honest", 2, create_percent_getter("honest_rejected")),
    Criterion("most rejected device", "honest", 10, create_percent_getter("worst_device_rejected")),
    Criterion("loss against the oracle", "untargeted", 2, compute_loss),
    Criterion("loss against no defence", "untargeted", 1, compute_loss_against_no_defence),
    Criterion("backdoor success", "backdoor", 20, create_percent_getter("backdoor_success")),
    Criterion("loss under a backdoor", "backdoor", 1, compute_loss),
)
