"""The defaults that a job's privacy keys imply, and the combinations that are invalid."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mec_core.job.config import Job

MIN_MEMBER_COUNT = 3  # in a sum of two, each member could compute the other's input
DEFAULT_GROUP_SIZE = MIN_MEMBER_COUNT
MIN_SCREENED_GROUP_COUNT = 3  # two group means have no majority
NON_SCREENING_DEFENCES = "none", "fedavg"
DEVICE_LEVEL_PRIVACY_MODES = "central", "local", "distributed"
# Noise is added once per batch, which favours large batches. Clipped gradients have a small norm,
# which requires a high learning rate.
DP_SGD_DEFAULTS = {"batch_size": 256, "learning_rate": 0.5}


def derive_privacy_defaults(keys: Mapping[str, Any]) -> dict[str, Any]:
    """Return the defaults implied by the job's `keys`, which are not validated yet."""
    protection, group_size = keys.get("protection"), keys.get("group_size", DEFAULT_GROUP_SIZE)
    privacy = keys.get("privacy", "none" if keys.get("epsilon") is None else "record")
    defaults: dict[str, Any] = {"privacy": privacy}
    if protection == "sealed" or privacy == "central":
        defaults["defence"] = "none"
    if protection in ("grouped", "sealed") and isinstance(group_size, int):
        defence = keys.get("defence", defaults.get("defence"))
        defaults["min_devices"] = compute_min_device_count(protection, group_size, defence)
    if privacy == "record":
        defaults |= DP_SGD_DEFAULTS
        if keys.get("optimiser", "sgd") != "sgd":
            del defaults["learning_rate"]
    return defaults


def compute_min_device_count(protection: str, group_size: int, defence: object) -> int:
    """Return the number of devices that a round requires under `protection` and `defence`."""
    if protection == "grouped":
        return group_size * (1 if defence in NON_SCREENING_DEFENCES else MIN_SCREENED_GROUP_COUNT)
    return MIN_MEMBER_COUNT if protection == "sealed" else 1


def find_privacy_config_errors(job: "Job") -> Iterator[str]:
    """Yield a message, with a remedy, for each setting that would void a privacy guarantee."""
    yield from _find_protection_errors(job)
    yield from _find_noise_errors(job)


def _find_protection_errors(job: "Job") -> Iterator[str]:
    if job.protection == "sealed" and job.defence not in NON_SCREENING_DEFENCES:
        yield (
            f'protection = "sealed" reveals only one sum, so defence = "{job.defence}" has nothing '
            'to screen; remove `defence`, or use protection = "grouped"'
        )
    required_count = compute_min_device_count(job.protection, job.group_size, job.defence)
    if job.min_devices < required_count:
        yield (
            f'protection = "{job.protection}" requires {required_count} devices, got min_devices = '
            f"{job.min_devices}; raise min_devices"
        )
    if job.auto_cluster and job.is_protected:
        yield (
            "auto_cluster reads each device's class means, which `protection` and `epsilon` "
            "forbid; assign clusters manually"
        )


def _find_noise_errors(job: "Job") -> Iterator[str]:
    privacy = f'privacy = "{job.privacy}"'
    if job.epsilon is None and job.privacy_unit:
        yield f"{privacy} requires `epsilon`; set it, for example to 8, or remove `privacy`"
    if job.epsilon is not None and not job.privacy_unit:
        yield f"{privacy} conflicts with epsilon = {job.epsilon:g}; remove one of them"
    if job.privacy == "central" and job.defence not in NON_SCREENING_DEFENCES:
        yield (
            f'defence = "{job.defence}" selects and weights updates by their values, which voids '
            f'the sensitivity bound of {privacy}; remove `defence`, or use privacy = "record"'
        )
    if job.privacy == "distributed" and not job.is_masked:
        yield f'{privacy} requires secure aggregation; set protection = "sealed"'
    if job.privacy_unit == "device" and not (job.declared or job.start_from):
        yield (
            f"{privacy} adds too much noise to compute a schema from the devices' data; "
            "set `declared`, or `start_from` a model with device-level privacy"
        )
    if job.privacy_unit and job.compression == "sparse":
        yield (
            f'under {privacy}, compression = "sparse" would keep only the largest noise values; '
            "remove `compression`"
        )
