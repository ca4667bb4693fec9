"""Changes to the default search space that suit one kind of data.

A study's *traits* select the presets. Some follow from its job keys, and `DataTraits` measures
the others. With few trials, the points that are tried first matter more than the sampler does.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from mec_core.job.config import Job
from mec_server.tuning.default_space import GLOBAL_SCOPE, DomainTables, create_log_range
from mec_server.tuning.parameter_domain import ParameterRange

IID_IMAGES = "iid images"
OTHER_IMAGES = "images"  # the devices' labels differ, or their counts are protected
IMBALANCED_CLASSES = "imbalanced classes"
WINDOWS = "windows"
BACKBONE = "backbone"


@dataclass(frozen=True)
class SpacePreset:
    families: tuple[str, ...] = ()  # replaces the default families, unless it is empty
    domains: DomainTables = field(default_factory=dict)
    # The first trials: a family, and the values that differ from its initial ones.
    priors: Sequence[tuple[str, Mapping[str, Any]]] = ()


_IMAGE_FAMILIES = "cnn", "mlp", "logistic", "forest"
_ADAM_FIRST: dict[str, Any] = {"optimiser": ("adam", "momentum")}
# A linear model is hard to beat on a short log, and it is the cheapest.
_UNLABELLED_SERIES = SpacePreset(
    families=("linear", "mlp", "cnn", "lstm"),
    domains={
        # The next value depends on where in the window a pattern occurs.
        "cnn": {"pooling": ("flatten",), "width": create_log_range(16, 64, 256)},
        "adam": {"learning_rate": create_log_range(0.0003, 0.003, 0.02)},  # a round has few steps
    },
    priors=[("linear", {"optimiser": "adam"}), ("linear", {"server_momentum": 0.8})],
)

# In order of precedence. A task's name is a trait too.
PRESETS: dict[str, SpacePreset] = {
    IMBALANCED_CLASSES: SpacePreset(domains={GLOBAL_SCOPE: {"class_weight": ("balanced", None)}}),
    "forecast": _UNLABELLED_SERIES,
    "anomaly": _UNLABELLED_SERIES,
    WINDOWS: SpacePreset(
        families=("cnn", "mlp", "lstm", "logistic"),
        domains={
            "cnn": {
                "blocks": ParameterRange(low=1, start=3, high=4),
                "kernel": (5, 3, 7),
                "pooling": ("global", "flatten"),
                **_ADAM_FIRST,
            },
            "mlp": _ADAM_FIRST,
            "lstm": _ADAM_FIRST,
        },
    ),
    # Frozen features are close to linearly separable, and a head overfits them quickly.
    BACKBONE: SpacePreset(
        families=("logistic", "mlp"),
        domains={
            GLOBAL_SCOPE: {"weight_decay": (0.0, 0.001, 0.01)},
            "mlp": {"depth": (1,), "width": create_log_range(64, 256, 1024)},
        },
        priors=[("logistic", {"optimiser": "adam"}), ("logistic", {"weight_decay": 0.01})],
    ),
    # Batch norm makes a small CNN learn several times as fast, but only if the devices' batches
    # are alike. A few devices then also advance the model almost as far as all of them.
    IID_IMAGES: SpacePreset(
        families=_IMAGE_FAMILIES,
        domains={
            "cnn": {
                "blocks": ParameterRange(low=1, start=3, high=4),
                "normalisation": ("batch", "none"),
                "dense_layers": (0, 1),
            }
        },
        priors=[("cnn", {"participation": 0.3})],
    ),
    OTHER_IMAGES: SpacePreset(families=_IMAGE_FAMILIES, priors=[("cnn", {"server_momentum": 0.8})]),
}


def select_presets(job: Job, data_traits: Collection[str]) -> list[SpacePreset]:
    """Return the presets of a study that has the keys of `job`, in order of precedence."""
    traits = {job.task, *data_traits, job.window and WINDOWS, job.backbone and BACKBONE}
    return [preset for trait, preset in PRESETS.items() if trait in traits]
