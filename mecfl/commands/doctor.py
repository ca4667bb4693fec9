"""`mecfl doctor DEVICE`."""

import json

import typer

from mecfl.commands.members import MemberArgument
from mecfl.commands.options import JsonOption, StateOption, create_client


def run_doctor(
    device: MemberArgument, as_json: JsonOption = False, state: StateOption = None
) -> None:
    """Run a board's checks from here. No value of its data is sent. Fails if any check fails."""
    with create_client(state) as client:
        report = client.diagnose(device)
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        for finding in report["checks"]:
            print(f"{finding['result']:8}{finding['check']:13}{finding['detail']}")
    if any(finding["result"] == "failed" for finding in report["checks"]):
        raise typer.Exit(1)
