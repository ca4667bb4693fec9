"""State that server components carry from round to round, stored in each checkpoint.

A key has the form `NAME.vN.FIELD`, where `NAME` identifies the component and `N` is the version of
its state. A key without `.vN` has version 1.
"""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import ClassVar, Protocol, TypeAlias

from mec_core.errors import MecflError
from mec_core.tensors.weights import Array

ComponentState: TypeAlias = Mapping[str, Array]

_VERSIONED_PREFIX = re.compile(r"(?P<name>[^.]*)(?:\.v(?P<version>\d+)(?:\.|$))?")


class StatefulComponent(Protocol):
    """A component whose state is saved with each checkpoint and restored from it."""

    state_prefix: ClassVar[str]
    """The prefix of the component's keys without the final dot, such as `momentum.v1`."""

    def state_dict(self) -> ComponentState:
        """Return the component's arrays, under keys without `state_prefix`."""

    def load_state_dict(self, state: ComponentState) -> None:
        """Restore a result of `state_dict`. The arrays are shared: never modify them."""


def export_state(*components: StatefulComponent) -> dict[str, Array]:
    """Return the arrays of all `components`, under prefixed keys."""
    return {
        f"{component.state_prefix}.{key}": array
        for component in components
        for key, array in component.state_dict().items()
    }


def restore_state(component: StatefulComponent, state: ComponentState) -> bool:
    """Load the arrays of `component` from `state`, and return whether there were any."""
    if component_state := get_component_state(state, component.state_prefix):
        component.load_state_dict(component_state)
    return bool(component_state)


def get_component_state(state: ComponentState, prefix: str) -> dict[str, Array]:
    """Return the arrays under `prefix`, with the prefix removed from their keys.

    Raises `MecflError` if `state` has a newer version of the component's state.
    """
    name, supported_version = _parse_prefix(prefix)
    for key_name, version in map(_parse_prefix, state):
        if key_name == name and version > supported_version:
            raise MecflError(
                f"the checkpoint's {name!r} state has version {version}, and this release reads "
                f"version {supported_version}; install a newer mecfl"
            )
    prefix += "."
    return {key[len(prefix) :]: array for key, array in state.items() if key.startswith(prefix)}


@lru_cache(1024)  # every component checks every key in each round
def _parse_prefix(key: str) -> tuple[str, int]:
    """Return the component name and the state version of a key or a prefix."""
    match = _VERSIONED_PREFIX.match(key)
    assert match is not None  # the pattern also matches an empty string
    return match["name"], int(match["version"] or 1)
