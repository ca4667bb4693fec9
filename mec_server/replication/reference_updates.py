"""Screens a smaller site's updates together with a larger site's, its *reference updates*.

A defence compares a round's updates with each other, so it accepts attackers that have a server to
themselves. The larger site's server therefore attaches its updates to its checkpoints. The smaller
site's server passes them to the defence with its own, and applies only its own devices' part.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import xxhash

from mec_core.errors import ProtocolError
from mec_core.job.config import Job
from mec_core.job.plan import Plan
from mec_core.messages import Update
from mec_core.tensors.compression import EncodedVector, get_encoded_size
from mec_core.tensors.state import ComponentState
from mec_server.aggregation.base import (
    AggregationResult,
    Defence,
    RoundUpdates,
    ScreeningResult,
)
from mec_server.aggregation.mean import compute_sum_with_median_buffers
from mec_server.rounds.update_validation import compute_example_count_cap

MAX_REFERENCE_COUNT = 64
MAX_REFERENCE_BYTES = 64 << 20

_STATE_PREFIX = "sites.v1."
_HEADER_KEY = f"{_STATE_PREFIX}header"


def encode_reference_updates(server_name: str, updates: Sequence[Update]) -> ComponentState:
    """Return state entries for `updates`. Above the limits, they hold a stable sample."""
    if not updates:
        return {}
    count = min(MAX_REFERENCE_COUNT, MAX_REFERENCE_BYTES // updates[0].delta.data.nbytes)
    sample = sorted(updates, key=lambda update: xxhash.xxh3_64_intdigest(update.sender.encode()))
    sample = sample[:count]
    rows = [
        (u.round_number, u.base_digest, sorted(u.contributors), u.example_count, u.delta.encoding)
        for u in sample
    ]
    classes = [update.class_indices for update in sample]
    header = json.dumps({"server": server_name, "updates": rows, "classes": classes}).encode()
    arrays = {f"{_STATE_PREFIX}{index}": u.delta.data for index, u in enumerate(sample)}
    return {_HEADER_KEY: np.frombuffer(header, np.uint8), **arrays}


def decode_reference_updates(state: ComponentState, plan: Plan) -> dict[str, list[Update]]:
    """Return the reference updates in `state` by server name, or raise `ProtocolError`."""
    if _HEADER_KEY not in state:
        return {}
    updates, size = [], plan.update_layout.size
    try:
        header = json.loads(state[_HEADER_KEY].tobytes())
        for index, (round_number, digest, names, count, encoding) in enumerate(header["updates"]):
            delta = EncodedVector(encoding, size, state[f"{_STATE_PREFIX}{index}"])
            if delta.data.nbytes < get_encoded_size(encoding, size) or not delta.is_valid():
                raise ValueError(f"update {index} is not a valid vector of {size} values")
            update = Update(round_number, digest, frozenset(names), count, delta)
            class_indices = tuple(header["classes"][index])
            if not all(type(each) is int and each >= 0 for each in class_indices):
                raise ValueError(f"update {index} has an invalid class index")
            updates.append(replace(update, class_indices=class_indices))
        return {header["server"]: updates}
    except (LookupError, TypeError, ValueError) as error:
        raise ProtocolError(f"its reference updates are malformed: {error}") from None


def remove_reference_updates(state: ComponentState) -> ComponentState:
    return {key: array for key, array in state.items() if not key.startswith(_STATE_PREFIX)}


def supports_reference_updates(job: Job) -> bool:
    """The defence must see single updates, and its aggregate must be a weighted sum of them."""
    return job.defence == "rafl" and job.protection != "sealed"


@dataclass
class ReferenceRound:
    """One round's `references`, and what the defence made of them."""

    references: Sequence[Update] = ()
    local_updates: Sequence[Update] = ()
    # The weight of a local example relative to that of a reference's example, at most 1.
    relative_weight: float = 1.0
    _screening: ScreeningResult = field(init=False)  # of local and reference updates

    def screen_updates(self, defence: Defence, local: RoundUpdates) -> ScreeningResult:
        local_names = {name for update in local.updates for name in update.contributors}
        by_sender = {u.sender: u for u in self.references if local_names.isdisjoint(u.contributors)}
        self.references, self.local_updates = list(by_sender.values()), local.updates
        if not self.references:
            return defence.screen(local)
        joint = self._add_references(local)
        screening = self._screening = defence.screen(joint)
        verdicts = [screening.verdicts[index] for index in _find_indices(local, joint)]
        if any(v.accepted for v in screening.verdicts) and not any(v.accepted for v in verdicts):
            # The pipeline will not aggregate, and the defence must still follow the model.
            screening = replace(screening, state=defence.aggregate(joint, screening).state)
        return replace(screening, verdicts=verdicts)

    def aggregate_updates(
        self, defence: Defence, local: RoundUpdates, screening: ScreeningResult
    ) -> AggregationResult:
        if not self.references:
            return defence.aggregate(local, screening)
        joint = self._add_references(local)
        if not local.is_weighted_by_examples:  # as the pipeline has done for `local`
            uniform = [replace(u, example_count=len(u.contributors)) for u in joint.updates]
            joint = replace(joint, updates=uniform)
        result = defence.aggregate(joint, self._screening)
        indices = _find_indices(local, joint)
        shares = np.array(result.shares)[indices]
        counts = np.array([update.example_count for update in joint.updates], float)
        counts[indices] = [update.example_count for update in local.updates]  # without the cap
        counts *= [verdict.accepted for verdict in self._screening.verdicts]
        share, example_fraction = float(shares.sum()), float(counts[indices].sum() / counts.sum())
        if share < example_fraction:
            self.relative_weight = _compute_odds(share) / _compute_odds(example_fraction)
        coefficients = np.array(result.coefficients or result.shares)[indices] / (share or 1)
        delta = compute_sum_with_median_buffers(local, coefficients)
        return AggregationResult(delta, (shares / (share or 1)).tolist(), result.state)

    def _add_references(self, local: RoundUpdates) -> RoundUpdates:
        """Example counts are capped as if one server had received all updates."""
        updates = sorted([*local.updates, *self.references], key=lambda update: update.sender)
        cap = compute_example_count_cap(u.example_count // len(u.contributors) for u in updates)
        capped = [
            replace(u, example_count=min(u.example_count, cap * len(u.contributors)))
            for u in updates
        ]
        return replace(local, updates=capped)


def _find_indices(local: RoundUpdates, joint: RoundUpdates) -> list[int]:
    index_by_sender = {update.sender: index for index, update in enumerate(joint.updates)}
    return [index_by_sender[update.sender] for update in local.updates]


def _compute_odds(probability: float) -> float:
    return probability / max(1 - probability, 1e-12)
