"""Options that several commands share."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from mecfl.simulator.scenario import Scenario

if TYPE_CHECKING:
    from mecfl.client import Client

StateOption = Annotated[
    Path | None,
    typer.Option(envvar="MECFL_STATE", help="The state directory of a server or of `login`."),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]


def create_client(state: Path | None) -> "Client":
    from mecfl.client import Client

    return Client(state)


def add_scenario_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add an option for each `Scenario` field, and pass `command` the result as `scenario`.

    An option that the command declares itself is left to the command.
    """
    declared = dict(inspect.signature(command).parameters)
    del declared["scenario"]
    job_file = Annotated[Path | None, typer.Argument(help="A job file; options override its keys.")]
    shared = {"job_file": (job_file, None)} | {
        field.name: (
            Annotated[field.type, typer.Option(help=field.metadata["help"])],
            field.default,
        )
        for field in fields(Scenario)
        if "help" in field.metadata and field.name not in declared
    }

    @functools.wraps(command)
    def run_command(**options: Any) -> None:
        command(scenario=Scenario(**{name: options.pop(name) for name in shared}), **options)

    keyword = inspect.Parameter.KEYWORD_ONLY
    parameters = [
        inspect.Parameter(name, keyword, default=default, annotation=annotation)
        for name, (annotation, default) in shared.items()
    ] + [parameter.replace(kind=keyword) for parameter in declared.values()]
    run_command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run_command
