"""Defences that users write. A job can name only those that the server's host has installed."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from importlib.metadata import entry_points
from typing import Any

import numpy as np

from mec_core.errors import ConfigError, MissingDependencyError
from mec_core.models.plugin import PLUGIN_PREFIX
from mec_core.reasons import Reason, ReasonCode
from mec_core.tensors.state import ComponentState, get_component_state
from mec_core.tensors.weights import Array, Floats
from mec_core.validation import sanitise_text
from mec_server.aggregation.base import (
    AggregationResult,
    Defence,
    RoundUpdates,
    ScreeningResult,
    Verdict,
    accept_all_updates,
)
from mec_server.aggregation.mean import compute_effective_example_counts

ENTRY_POINT_GROUP = "mecfl.defences"
STATE_PREFIX = "plugin-defence.v1"
MAX_STATE_BYTES = 256 << 20  # it is written with every checkpoint
MAX_SIGNAL_COUNT = 32  # of each verdict

_registered_definitions: dict[str, object] = {}


def register_defence(name: str, definition: object) -> None:
    """Make `plugin:NAME` refer to `definition` in this process, without an entry point."""
    _registered_definitions[name] = definition


def load_plugin_defence(reference: str) -> Defence:
    """Return the defence `plugin:NAME`. Any fault in it raises `ConfigError`, which fails the job.

    Its definition is a function `f(updates, example_counts)`, an object with the attributes
    `screen` and `aggregate`, or a class of such objects.
    """
    name = reference.removeprefix(PLUGIN_PREFIX)
    definition: Any = _registered_definitions.get(name)
    matches = [] if definition else list(entry_points(group=ENTRY_POINT_GROUP, name=name))
    if not (definition or matches):
        raise MissingDependencyError(
            f'defence = "{reference}" is not installed on the server; pip install the package '
            f"that provides it in the entry point group {ENTRY_POINT_GROUP}"
        )
    with _report_errors(f"the defence {reference} failed to load"):
        definition = definition or matches[0].load()
        definition = definition() if isinstance(definition, type) else definition
        if not (hasattr(definition, "screen") and hasattr(definition, "aggregate")):
            definition = _create_function_defence(definition)
    checked = _CheckedDefence(reference, definition)
    return Defence(checked.screen, checked.aggregate)


def _create_function_defence(function: Callable[[Floats, Array], Any]) -> Defence:
    if not callable(function):
        raise TypeError("it is neither a function nor an object with `screen` and `aggregate`")

    def aggregate(round_updates: RoundUpdates, screening: ScreeningResult) -> AggregationResult:
        rows = np.stack([update.delta.decode() for update in round_updates.updates])
        delta = function(rows, compute_effective_example_counts(round_updates))
        return AggregationResult(delta, [1 / len(rows)] * len(rows), screening.state)

    return Defence(accept_all_updates, aggregate)


class _CheckedDefence:
    """Gives `definition` only its own state, and validates all that it returns."""

    def __init__(self, reference: str, definition: Defence) -> None:
        self._reference, self._definition = reference, definition

    def screen(self, round_updates: RoundUpdates) -> ScreeningResult:
        with self._report_round_errors("screen", round_updates):
            result = self._definition.screen(_select_own_state(round_updates))
            _require_type(result, ScreeningResult)
            _require_length("verdicts", result.verdicts, len(round_updates.updates))
            verdicts = [_normalise_verdict(verdict) for verdict in result.verdicts]
            state = _replace_own_state(round_updates.state, result.state)
            return replace(result, verdicts=verdicts, state=state, note=sanitise_text(result.note))

    def aggregate(
        self, round_updates: RoundUpdates, screening: ScreeningResult
    ) -> AggregationResult:
        with self._report_round_errors("aggregate", round_updates):
            screening = replace(screening, state=_import_own_state(screening.state))
            result = self._definition.aggregate(_select_own_state(round_updates), screening)
            _require_type(result, AggregationResult)
            size = round_updates.updates[0].delta.size
            delta = _convert_finite_vector("delta", result.delta, size, np.float32)
            shares = _convert_finite_vector("shares", result.shares, len(screening.verdicts), float)
            state = _replace_own_state(round_updates.state, result.state)
            return AggregationResult(delta, shares.tolist(), state)

    def _report_round_errors(
        self, step: str, round_updates: RoundUpdates
    ) -> AbstractContextManager[None]:
        number = round_updates.round_number
        return _report_errors(f"the defence {self._reference} failed to {step} round {number}")


@contextmanager
def _report_errors(summary: str) -> Iterator[None]:
    """Convert even `OSError`, which a job would retry for ever, and `sys.exit`."""
    try:
        yield
    except (Exception, SystemExit) as error:
        raise ConfigError(f"{summary}: {type(error).__name__}: {error}") from error


def _select_own_state(round_updates: RoundUpdates) -> RoundUpdates:
    return replace(round_updates, state=_import_own_state(round_updates.state))


def _import_own_state(state: ComponentState) -> dict[str, Array]:
    """Return copies, so that a change in place cannot alter the previous checkpoint."""
    return {key: array.copy() for key, array in get_component_state(state, STATE_PREFIX).items()}


def _replace_own_state(previous_state: ComponentState, state: ComponentState) -> dict[str, Array]:
    """Return `previous_state` with the plug-in's entries replaced by `state`."""
    arrays = {f"{STATE_PREFIX}.{key}": np.array(value, order="C") for key, value in state.items()}
    for key, array in zip(state, arrays.values(), strict=True):
        if array.dtype.kind not in "biuf" or array.dtype.itemsize > 8:
            raise TypeError(f"state[{key!r}] has dtype {array.dtype}; store arrays of numbers")
    if (byte_count := sum(array.nbytes for array in arrays.values())) > MAX_STATE_BYTES:
        raise ValueError(f"state has {byte_count:,} bytes; the limit is {MAX_STATE_BYTES:,}")
    return {k: v for k, v in previous_state.items() if not k.startswith(STATE_PREFIX)} | arrays


def _normalise_verdict(verdict: Verdict) -> Verdict:
    """Accept text as a reason, and NumPy scalars as the decision and the signals."""
    _require_type(verdict, Verdict)
    signals = {sanitise_text(name, 64): float(value) for name, value in verdict.signals.items()}
    if len(signals) > MAX_SIGNAL_COUNT or not all(map(math.isfinite, signals.values())):
        raise ValueError(f"a verdict's signals must be at most {MAX_SIGNAL_COUNT} finite numbers")
    if verdict.accepted:
        return Verdict(True, None, signals)
    if isinstance(verdict.reason, Reason):
        return Verdict(False, verdict.reason, signals)
    detail = sanitise_text(str(verdict.reason or "rejected by the job's defence"))
    return Verdict(False, Reason(ReasonCode.OTHER, detail), signals)


def _convert_finite_vector(name: str, values: object, size: int, dtype: type) -> Array:
    with np.errstate(over="ignore"):
        vector: Array = np.asarray(values, dtype)
    if vector.shape != (size,):
        raise ValueError(f"{name} has shape {vector.shape}; return shape ({size},)")
    if not np.isfinite(vector).all():
        raise ValueError(f"{name} has values that are not finite")
    return vector


def _require_type(value: object, expected_type: type) -> None:
    if not isinstance(value, expected_type):
        raise TypeError(f"it returned {type(value).__name__}; return {expected_type.__name__}")


def _require_length(name: str, values: Any, update_count: int) -> None:
    if len(values) != update_count:
        raise ValueError(f"it returned {len(values)} {name} for {update_count} updates")
