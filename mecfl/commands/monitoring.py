"""Commands that show history: explanations, reports, the audit log and the dashboard."""

import json
import time
from pathlib import Path
from typing import Annotated

import typer

from mec_core.validation import sanitise_text
from mecfl.commands.jobs import JobArgument
from mecfl.commands.members import MemberArgument
from mecfl.commands.options import JsonOption, StateOption, create_client


def explain(device: MemberArgument, as_json: JsonOption = False, state: StateOption = None) -> None:
    """Say why a device was excluded or is idle, and what to do about it."""
    with create_client(state) as client:
        view = client.explain(device)
    if as_json:
        print(json.dumps(view, indent=2))
    else:
        from mecfl.commands.display import create_console
        from mecfl.commands.explanation_display import render_explanation

        create_console().print(render_explanation(view))


def report(
    job: JobArgument,
    file: Annotated[
        Path | None, typer.Argument(help="The page to write.", show_default="JOB-report.html")
    ] = None,
    tensorboard: Annotated[
        Path | None, typer.Option(help="Also write TensorBoard events to this directory.")
    ] = None,
    state: StateOption = None,
) -> None:
    """Write a job's curves and verdicts as one HTML file, with CSV files beside it."""
    with create_client(state) as client:
        page, rounds, updates = client.report(job, file)
        print(f"Wrote {page}, {rounds} and {updates}.")
        if tensorboard:
            from mecfl.reporting.tensorboard_events import write_tensorboard_events

            for directory in write_tensorboard_events(client, job, tensorboard):
                print(f"Wrote TensorBoard events to {directory}.")


def audit(as_json: JsonOption = False, state: StateOption = None) -> None:
    """Show who enrolled, who was revoked, and what each operator did."""
    with create_client(state) as client:
        entries = client.audit()
    if as_json:
        print(json.dumps({"entries": entries}, indent=2))
        return
    # Plain lines, since Rich takes seconds to lay out thousands of rows.
    width = max(len(entry["actor"]) for entry in entries)
    for entry in entries:
        timestamp = time.strftime("%Y-%m-%d %H:%M:%S %z", time.localtime(entry["time"]))
        action = f"{entry['action']} {entry['subject']}".strip()
        detail = f" ({entry['detail']})" if entry["detail"] else ""
        print(sanitise_text(f"{timestamp}  {entry['actor']:{width}}  {action}{detail}", 1000))


def dashboard(as_json: JsonOption = False, state: StateOption = None) -> None:
    """Print a link that logs in to the dashboard."""
    with create_client(state) as client:
        access = client.dashboard()
    if as_json:
        print(json.dumps(access, indent=2))
        return
    print(access["login_url"])
    if "fingerprint" in access:
        print(f"User:      {access['user']}\nPassword:  {access['password']}")
        print(f"The certificate's SHA-256 fingerprint is {access['fingerprint']}.")
