"""The workloads, and the fleets that each one runs on."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from benchmarks.quality.defence import device_data as data
from mec_core.job.config import Job


@dataclass(frozen=True)
class Fleet:
    device_count: int
    kind: str = "equal"  # or "unequal" (in data and in local steps), or "async"

    def __str__(self):
        return str(self.device_count) + ("" if self.kind == "equal" else f"-{self.kind}")


@dataclass(frozen=True, eq=False)
class Workload:
    name: str
    split_data: Callable  # see `device_data`
    job_keys: dict  # every other key has its default
    fleets: tuple[Fleet, ...]
    is_held_out: bool = False
    trigger_families: tuple[str, ...] = ()


IMAGE_TRIGGERS = "patch", "stripe", "pattern", "column"
TABLE_TRIGGERS = "pattern", "column"
SMALL_CNN = "conv:8 max-pool relu dense:32 relu"
HEAD_JOB = Job(name="head", **data.BACKBONE_KEYS)  # for its defaults

WORKLOADS = (
    Workload(
        "mnist",
        partial(data.split_images, "mnist", "shards:2"),
        {"model": "logistic", "rounds": 30},
        (Fleet(10), Fleet(20, "async"), Fleet(100)),
        trigger_families=IMAGE_TRIGGERS,
    ),
    Workload(
        "distorted",
        data.split_distorted_images,
        {"model": "mlp:32", "batch_size": 16, "rounds": 40},
        (Fleet(10, "unequal"), Fleet(20)),
        trigger_families=IMAGE_TRIGGERS,
    ),
    Workload(
        "cnn",
        data.split_small_images,
        {"model": SMALL_CNN, "optimiser": "adam", "learning_rate": 0.005, "rounds": 16},
        (Fleet(5), Fleet(10, "unequal")),
        trigger_families=IMAGE_TRIGGERS,
    ),
    Workload(
        "spar",
        data.split_flattened_spar,
        {"model": "mlp:32", "rounds": 40},
        (Fleet(5, "unequal"), Fleet(10), Fleet(10, "async")),
        trigger_families=TABLE_TRIGGERS,
    ),
    Workload(
        "occupancy",
        data.split_occupancy,
        {"rounds": 30},
        (Fleet(3, "unequal"), Fleet(10, "async"), Fleet(20)),
        trigger_families=TABLE_TRIGGERS,
    ),
    Workload(
        "forecast",
        data.split_ett,
        {"task": "forecast", "window": 96, "horizon": 24, "stride": 12, "rounds": 20},
        (Fleet(5), Fleet(10, "unequal")),
    ),
    Workload(
        "regression",
        data.split_air_quality,
        {"task": "regression", "rounds": 30},
        (Fleet(3), Fleet(10, "unequal")),
    ),
    Workload(
        "fashion",
        partial(data.split_images, "fashion", "shards:2"),
        {"model": "logistic", "rounds": 30},
        (Fleet(10, "async"), Fleet(20, "unequal"), Fleet(100)),
        is_held_out=True,
        trigger_families=IMAGE_TRIGGERS,
    ),
    Workload(
        "skab",
        data.split_skab,
        {"rounds": 30},
        (Fleet(5), Fleet(10, "unequal"), Fleet(20, "async")),
        is_held_out=True,
        trigger_families=TABLE_TRIGGERS,
    ),
    Workload(
        "backbone",
        data.split_backbone_features,
        {key: getattr(HEAD_JOB, key) for key in ("model", "learning_rate", "server_momentum")}
        | {"rounds": 30},
        (Fleet(3), Fleet(10, "unequal"), Fleet(20)),
        is_held_out=True,
    ),
)

QUICK_WORKLOADS = (
    Workload(
        "generated-skew",
        partial(data.split_generated_classes, 10, "dirichlet:0.5"),
        {"model": "logistic", "rounds": 20},
        (Fleet(10), Fleet(10, "async")),
    ),
    Workload(
        "generated-sensors",
        data.split_generated_sensors,
        {"model": "mlp:32", "rounds": 20},
        (Fleet(10, "unequal"),),
    ),
    Workload(
        "generated-binary",
        partial(data.split_generated_classes, 2, "iid"),
        {"model": "logistic", "rounds": 20},
        (Fleet(3, "unequal"), Fleet(10)),
    ),
    Workload(
        "generated-regression",
        data.split_generated_regression,
        {"task": "regression", "model": "linear", "rounds": 20},
        (Fleet(10),),
    ),
)
