"""`mecfl models`, `deploy` and `evaluate`: list, deploy and score the versions of a model."""

import json
import os
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from mec_core.errors import ConfigError, MecflError
from mec_core.optional_imports import require_dependency
from mecfl.commands.jobs import RoundOption
from mecfl.commands.options import JsonOption, StateOption, create_client

if TYPE_CHECKING:
    from mec_core.export.serialisation import ModelFile
    from mec_core.tasks.base import Task

MAX_LISTED_BOARDS = 5
UNCALIBRATED_NOTE = (
    "Each board calibrates its own alarm threshold, and the meta-model has none; "
    "of the detection metrics, only roc_auc is meaningful."
)


def models(as_json: JsonOption = False, state: StateOption = None) -> None:
    """List the model versions, their scores, and which boards serve each."""
    from mecfl.commands.display import print_table

    with create_client(state) as client:
        view = client.view("versions")
    if as_json:
        print(json.dumps(view, indent=2))
    elif view["models"]:
        headings = "CLUSTER", "MODEL", "ROUND", "SCORE", "BASELINE", "STATE", "SERVED BY", "DETAIL"
        print_table(headings, map(_format_version, view["models"]))
    else:
        print("There is no model yet; train one with `mecfl submit`.")


def deploy(
    job: Annotated[str, typer.Argument(help="The job whose model to deploy.")] = "",
    round_number: RoundOption = None,
    force: Annotated[bool, typer.Option("--force", help="Skip the deployment check.")] = False,
    previous: Annotated[
        bool, typer.Option("--previous", help="Return to the previous deployment.")
    ] = False,
    cluster: Annotated[str, typer.Option(help="With --previous: the cluster.")] = "",
    state: StateOption = None,
) -> None:
    """Deploy a job's model to its cluster, and wait until the online boards serve it."""
    if bool(job) == previous:
        raise ConfigError("give either a JOB or --previous")
    if previous and round_number is not None:
        raise ConfigError(f"--round {round_number} requires a JOB in place of --previous")
    if job and cluster:
        raise ConfigError("--cluster applies only to --previous; a job deploys to its own cluster")
    with create_client(state) as client:
        status = client.deploy(job, round_number, force=force, previous=previous, cluster=cluster)
    if status["state"] != "deployed":
        raise MecflError(f"not deployed: {status['detail']}")
    print(status["detail"])


def evaluate(
    model: Annotated[str, typer.Argument(help="A job's name, or an exported .safetensors file.")],
    data: Annotated[Path, typer.Option(help="The labelled examples to score.")],
    label: Annotated[str | None, typer.Option(help="The column to predict, in a table.")] = None,
    round_number: RoundOption = None,
    drop: Annotated[list[str] | None, typer.Option(help="A column to ignore. Repeatable.")] = None,
    categorical: Annotated[
        list[str] | None, typer.Option(help="A column of categories. Repeatable.")
    ] = None,
    missing: Annotated[
        list[str] | None, typer.Option(help="A cell value that means missing. Repeatable.")
    ] = None,
    column_names: Annotated[
        str, typer.Option(help="A,B,...: the columns of a table that has no header.")
    ] = "",
    as_json: JsonOption = False,
    state: StateOption = None,
) -> None:
    """Score a meta-model on a file of your own, or on its test split if it has one."""
    from edge_agent.data.selection import ColumnSelection

    selection = ColumnSelection(
        label,
        drop=tuple(drop or ()),
        categorical=tuple(categorical or ()),
        missing=tuple(missing or ()),
        column_names=tuple(filter(None, map(str.strip, column_names.split(",")))),
    )
    model_file = _load_model(model, round_number, state)
    with require_dependency("mecfl evaluate"):
        from edge_agent.training.threads import set_thread_count
        from mecfl.evaluation import evaluate_on_file
    set_thread_count(os.cpu_count() or 1)
    result = evaluate_on_file(model_file, data, selection)
    if model_file.plan.task.get_calibration_specs(model_file.plan.data):
        print(UNCALIBRATED_NOTE, file=sys.stderr)
    if as_json:
        print(json.dumps(result, indent=2))
        return
    _print_evaluation(model_file.plan.task, result)


def _print_evaluation(task: "Task", result: Mapping[str, Any]) -> None:
    from mecfl.commands.display import create_console
    from mecfl.commands.quality_display import render_quality

    metrics, quality = result["metrics"], result["quality"]
    print(f"{result['example_count']:,} examples, {result['skipped_count']:,} skipped")
    if unknown_count := result["unknown_label_count"]:
        print(f"{unknown_count:,} have a label that the model lacks, and count as errors.")
    if warning := task.format_warning(metrics, quality):
        print(f"This model is {warning}.")
    if metrics:
        create_console().print(render_quality(metrics, quality, {}))


def _load_model(name: str, round_number: int | None, state: Path | None) -> "ModelFile":
    from mec_core.export.serialisation import load_model

    path = Path(name)
    if path.suffix.lower() == ".onnx":
        raise ConfigError(f"{path} is an ONNX file; export the model as .safetensors to score it")
    if path.suffix.lower() == ".safetensors":
        if round_number is not None:
            raise ConfigError(f"--round {round_number} applies to a job, and {path} is a file")
        if not path.is_file():
            raise ConfigError(f"{path} does not exist; check the path")
        return load_model(path)
    with tempfile.TemporaryDirectory() as directory, create_client(state) as client:
        path = Path(directory, "model.safetensors")
        client.export(name, path, round_number)
        return load_model(path)


def _format_version(version: Mapping[str, Any]) -> list[str]:
    example_count = version["examples"]
    return [
        version["cluster"],
        version["model_id"],
        str(version["round"]),
        (version["score"] or "-") + (f", n={example_count:,}" if example_count else ""),
        version["baseline_score"] or "-",
        version["state"],
        _format_boards(version["boards"]),
        "; ".join(filter(None, [version["warning"], version["detail"]])),
    ]


def _format_boards(names: Sequence[str]) -> str:
    omitted_count = len(names) - MAX_LISTED_BOARDS
    suffix = f" and {omitted_count} more" if omitted_count > 0 else ""
    return ", ".join(names[:MAX_LISTED_BOARDS]) + suffix or "-"
