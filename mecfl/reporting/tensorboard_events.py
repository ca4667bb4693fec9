"""`mecfl report --tensorboard`: a job's per-round metrics as TensorBoard event files."""

import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from mec_core.optional_imports import require_dependency
from mecfl.reporting.job_report import ReportSource, list_model_ids, list_round_rows
from mecfl.reporting.output_files import sanitise_file_name

EVENT_FILE_SUFFIX = ".mecfl"


def write_tensorboard_events(source: ReportSource, name: str, log_directory: Path) -> list[Path]:
    """Write a run for each model of the job `name`, and return the runs' directories.

    A run replaces the one that an earlier call wrote, so that rolled-back rounds disappear.
    """
    run_directories = []
    for model_id in list_model_ids(source, name):
        # A job's name may contain any character, and must not lead out of `log_directory`.
        parts = map(sanitise_file_name, model_id.split("/"))
        run_directories.append(log_directory.joinpath(*parts))
        _write_run(run_directories[-1], list_round_rows(source, source.view("job", model_id)))
    return run_directories


def _write_run(directory: Path, rows: Iterable[Mapping[str, Any]]) -> None:
    with require_dependency("--tensorboard", extra="tensorboard"):
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

    directory.mkdir(parents=True, exist_ok=True)
    outdated_paths = list(directory.glob(f"events.out.tfevents.*{EVENT_FILE_SUFFIX}"))
    writer = EventFileWriter(str(directory.absolute()), filename_suffix=EVENT_FILE_SUFFIX)
    try:
        for row in rows:
            event = Event(wall_time=time.time(), step=row["round"])
            for tag, value in row.items():
                if tag != "round" and isinstance(value, int | float):
                    event.summary.value.add(tag=tag, simple_value=value)
            writer.add_event(event)
    finally:
        writer.close()
    for path in outdated_paths:
        path.unlink()
