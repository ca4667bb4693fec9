"""The job keys that are invalid with each `schedule`."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from mec_core.job.config import Job


def find_schedule_config_errors(job: "Job") -> Iterator[str]:
    """Yield a message, with a remedy, for each setting that the job's schedule cannot honour."""
    if job.schedule == "sync":
        if job.buffer_size is not None:
            yield 'buffer_size requires schedule = "async"; set it, or remove buffer_size'
        return
    subject = 'schedule = "async"'
    if job.is_masked:
        yield (
            f'protection = "{job.protection}" requires devices that are online together, which '
            f'{subject} does not provide; use privacy = "record" or "local" with '
            'protection = "tls", or remove `schedule`'
        )
    if job.privacy == "central":
        yield (
            f"{subject} weights updates by their timing, which voids the sensitivity bound of "
            'privacy = "central"; use privacy = "record" or "local", or remove `schedule`'
        )
    if job.auto_cluster:
        yield (
            f"auto_cluster probes devices that are online together, which {subject} does not "
            "provide; assign clusters manually, or remove `schedule`"
        )
    if job.participation != 1 or job.selection != "random":
        yield (
            f"{subject} asks every device that is online, so `participation` and `selection` do "
            "not apply; remove them, and set buffer_size instead"
        )
    if job.buffer_size is not None and job.buffer_size < job.min_devices:
        yield (
            f"buffer_size = {job.buffer_size} is below min_devices = {job.min_devices}; "
            "raise buffer_size"
        )
