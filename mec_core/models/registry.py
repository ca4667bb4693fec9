"""The model families that a job can use."""

import re

from mec_core.models.base import ModelFamily
from mec_core.models.forest import ForestFamily
from mec_core.models.plugin import PluginFamily
from mec_core.models.sequential import SequentialFamily

FAMILIES: dict[str, type[ModelFamily]] = {
    family.name: family for family in (ForestFamily, PluginFamily, SequentialFamily)
}


def get_family(model: str) -> ModelFamily:
    """Return the family instance for a value of the job key `model`, or raise `ValueError`."""
    for family_type in FAMILIES.values():
        if family := family_type.parse(model):
            return family
    raise ValueError(f"use {', '.join(family.syntax for family in FAMILIES.values())}")


def normalise_model(model: object) -> object:
    """Validate the job key `model` and return its canonical form.

    A list of layers becomes one space-separated string. Any other type that is not a string is
    returned unchanged, for pydantic to reject.
    """
    if isinstance(model, list | tuple):
        model = " ".join(str(layer).replace(" ", "") for layer in model)
    if not isinstance(model, str):
        return model
    return get_family(re.sub(r" ?([:,]) ?", r"\1", " ".join(model.split()))).model
