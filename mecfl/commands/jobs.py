"""Commands that submit, control and export jobs."""

import json
from pathlib import Path
from typing import Annotated

import typer

from mec_core.errors import ConfigError
from mec_core.validation import sanitise_text
from mecfl.commands.options import JsonOption, StateOption, create_client

JobArgument = Annotated[str, typer.Argument(metavar="JOB", help="The job's name.")]
RoundOption = Annotated[
    int | None,
    typer.Option("--round", min=0, max=2**62, help="The round.", show_default="the newest"),
]


def submit(
    job_file: Annotated[Path, typer.Argument(help="A TOML file that describes the job.")],
    wait: Annotated[
        bool, typer.Option("--wait", help="Show progress; exit with 1 if the job fails.")
    ] = False,
    state: StateOption = None,
) -> None:
    """Start a job, or queue it if its cluster is busy."""
    from mecfl.client import read_job_file

    keys = read_job_file(job_file)
    with create_client(state) as client:
        print(client.submit(keys), flush=True)
        if wait:
            from mec_core.tasks.metric_format import format_metric
            from mecfl.commands.progress_bar import show_progress_bar
            from mecfl.commands.status_display import print_jobs

            (row,) = client.status(keys["name"])["jobs"]
            with show_progress_bar(row["name"], row["rounds"]) as update_progress:
                for row in client.follow(keys["name"]):
                    score = f"{row['score']} {format_metric(row['metric'], row['accuracy'])}"
                    update_progress(row["round"], row["detail"] or score)
            print_jobs([row])
            if deployment := row["deployment"]:
                print(sanitise_text(deployment["detail"], 1000))
            if missing_devices := row["missing_devices"]:
                print(f"These boards took no part: {', '.join(missing_devices)}.")


def status(
    job: Annotated[
        str, typer.Argument(help="Show only this job, with all of its metrics.", show_default=False)
    ] = "",
    watch: Annotated[bool, typer.Option("--watch", help="Refresh until Ctrl-C.")] = False,
    as_json: JsonOption = False,
    state: StateOption = None,
) -> None:
    """Show the jobs, what any of them waits for, and the devices that need attention."""
    if job and watch:
        raise ConfigError(f"--watch shows every job; omit {job!r}, or omit --watch")
    with create_client(state) as client:
        if watch:
            from mecfl.commands.watch import watch_status

            watch_status(client, as_json)
        elif as_json:
            print(json.dumps(client.status(job), indent=2))
        elif job:
            from mecfl.commands.display import create_console
            from mecfl.commands.quality_display import render_job

            view = client.view("job", job)
            create_console().print(render_job(view["job"], view["idle_devices"]))
        else:
            from mecfl.commands.display import create_console
            from mecfl.commands.status_display import render_status

            create_console().print(render_status(client.status()))


def stop(job: JobArgument, state: StateOption = None) -> None:
    """Stop a job. Its committed rounds are kept."""
    with create_client(state) as client:
        print(client.steer_job(job, "stop"))


def resume(
    job: JobArgument,
    rounds: Annotated[int, typer.Option(min=0, max=10**9, help="Train this many more rounds.")] = 0,
    state: StateOption = None,
) -> None:
    """Continue a stopped or failed job, or extend a finished one with --rounds."""
    with create_client(state) as client:
        print(client.steer_job(job, "resume", rounds))


def rollback(
    job: JobArgument,
    round: Annotated[int, typer.Argument(min=0, max=2**62, help="The last round to keep.")],
    state: StateOption = None,
) -> None:
    """Discard a job's later rounds. Unless it is stopped, training continues from ROUND."""
    with create_client(state) as client:
        print(client.steer_job(job, "rollback", round))


def export(
    job: JobArgument,
    file: Annotated[Path, typer.Argument(help="Where to write it: NAME.onnx or NAME.safetensors.")],
    round: RoundOption = None,
    state: StateOption = None,
) -> None:
    """Write a job's meta-model, with its preprocessing and its classes' names."""
    with create_client(state) as client:
        digest = client.export(job, file, round)
    print(f"Wrote {file}, whose model_digest is {digest}.")
