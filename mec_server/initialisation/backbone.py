"""The server's checks of a job's `backbone`."""

from collections.abc import Callable
from pathlib import Path

from mec_core.backbones.file import is_content_name, read_backbone
from mec_core.errors import ConfigError
from mec_core.job.config import Job


def check_job_backbone(job: Job, get_upload_path: Callable[[str], Path]) -> None:
    """Raise `ConfigError` unless the job has no backbone, or names a valid uploaded one."""
    if not job.backbone:
        return
    if not is_content_name(job.backbone) or not get_upload_path(job.backbone).exists():
        raise ConfigError(
            f"backbone = {job.backbone[:100]!r} was not uploaded; submit the job with `mecfl`"
        )
    from mec_core.backbones.validation import validate_backbone  # imports `onnx`

    validate_backbone(read_backbone(get_upload_path(job.backbone)))
