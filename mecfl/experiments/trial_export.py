"""Export of one trial: as its trained model, or as a job file that trains it again."""

from pathlib import Path

import tomli_w

from mec_core.export.serialisation import save_model
from mec_core.job.config import Job
from mec_server.storage.checkpoint_store import read_checkpoint
from mec_server.tuning.final_evaluation import build_final_plan
from mecfl.export import export_model
from mecfl.reporting.output_files import write_output_file

_KEYS_SET_BY_STUDY = "study", "evaluate_every"


def export_trial(checkpoint_path: Path, output_path: Path) -> None:
    """Write a job file if `output_path` ends in `.toml`, and otherwise the model."""
    checkpoint = read_checkpoint(checkpoint_path)
    defaults = {key: Job.model_fields[key].default for key in _KEYS_SET_BY_STUDY}
    plan = build_final_plan(checkpoint)
    job = plan.job.model_copy(update=defaults)
    if output_path.suffix.lower() == ".toml":
        with write_output_file(output_path) as temporary_path:
            temporary_path.write_text(format_job_toml(job), "utf-8")
    else:
        plan = plan.replace(job=job)
        export_model(lambda path: save_model(path, plan, checkpoint.weights), output_path)


def format_job_toml(job: Job) -> str:
    """Return TOML with only the keys that are needed to reproduce `job`.

    Some defaults depend on other keys, so a key at its declared default may still be needed.
    """
    explicit_keys = job.model_dump(mode="json", exclude_defaults=True, exclude_none=True)
    implied_keys = Job.parse(explicit_keys, "the trial").model_dump(mode="json")
    return tomli_w.dumps(
        {
            key: explicit_keys.get(key, value)
            for key, value in job.model_dump(mode="json").items()
            if key in explicit_keys or implied_keys[key] != value
        }
    )
