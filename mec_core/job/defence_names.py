"""The values of a job's `defence` key."""

import re

from mec_core.models.plugin import PLUGIN_PREFIX

BUILT_IN_DEFENCES = (
    "rafl",
    "none",
    "fedavg",
    "median",
    "trimmed-mean",
    "geometric-median",
    "krum",
    "multi-krum",
    "centred-clipping",
    "arc-nnm",
)


def validate_defence_name(name: str) -> str:
    """Return `name`, or raise `ValueError` as a pydantic validator must."""
    if name in BUILT_IN_DEFENCES or re.fullmatch(rf"{PLUGIN_PREFIX}[\w.-]{{1,64}}", name, re.A):
        return name
    if ".py:" in name:
        raise ValueError(
            "FILE.py:FUNCTION runs only in a simulation; install it on each server, and use "
            f"{PLUGIN_PREFIX}NAME"
        )
    raise ValueError(
        f"unknown defence {name[:80]!r}; use {', '.join(BUILT_IN_DEFENCES)} or {PLUGIN_PREFIX}NAME"
    )
