"""The inputs and outputs of a defence: a detector followed by an aggregator."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from mec_core.messages import Update
from mec_core.reasons import Reason
from mec_core.tensors.state import ComponentState
from mec_core.tensors.weights import Floats, Layout

MIN_UPDATES_TO_SCREEN = 3  # two updates that disagree have no majority


@dataclass(frozen=True)
class RoundUpdates:
    """One round's validated updates, sorted by sender name."""

    updates: Sequence[Update]
    layout: Layout
    round_number: int
    secret_seed: int  # seeds every random choice that devices must not predict
    state: ComponentState  # of the previous checkpoint
    pardoned_devices: frozenset[str] = frozenset()  # their history is discarded in this round
    # By sender: multiplies the update's aggregation weight, for example because it is stale.
    weight_factors: Mapping[str, float] = field(default_factory=dict)
    # By sender: the result of `Defence.prepare`. The defence computes any that is missing.
    prepared: Mapping[str, object] = field(default_factory=dict)
    output_count: int | None = None  # of the model, which a plug-in's `layout` does not determine
    is_weighted_by_examples: bool = True  # if not, the aggregator receives equal example counts


@dataclass(frozen=True)
class Verdict:
    """The decision on one update, with the measurements (`signals`) that it is based on."""

    accepted: bool
    reason: Reason | None = None
    signals: Mapping[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class ScreeningResult:
    verdicts: Sequence[Verdict]  # one for each update
    state: ComponentState
    note: str = ""  # a remark on the whole round, for its report


@dataclass(frozen=True)
class AggregationResult:
    delta: Floats
    shares: Sequence[float]  # the aggregation weight of each update; 0 for a rejected one
    state: ComponentState
    # The factor of each update in `delta`, if that differs from its share, as after clipping.
    coefficients: Sequence[float] | None = None


Detector: TypeAlias = Callable[[RoundUpdates], ScreeningResult]
Aggregator: TypeAlias = Callable[[RoundUpdates, ScreeningResult], AggregationResult]
Preprocessor: TypeAlias = Callable[[Update, Layout, int], object]  # the last is the secret seed


@dataclass(frozen=True)
class Defence:
    """Two pure functions. They return the new state, so a failed round can be repeated.

    `aggregate` is called only if `screen` accepted at least one update. `prepare` is the part of
    `screen` that reads a single valid update, so it can run while other updates are in transit.
    """

    screen: Detector
    aggregate: Aggregator
    prepare: Preprocessor | None = None


def accept_all_updates(round_updates: RoundUpdates) -> ScreeningResult:
    """The detector of a defence that only aggregates."""
    return ScreeningResult([Verdict(True)] * len(round_updates.updates), round_updates.state)
