"""`mecfl tune` and `mecfl pick`: search for a model, and export the result."""

import json
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

from mec_core.errors import ConfigError, MissingDependencyError
from mec_core.optional_imports import require_dependency
from mecfl.commands.options import JsonOption, StateOption, add_scenario_options
from mecfl.simulator.scenario import Scenario

Status = Mapping[str, Any]


@add_scenario_options
def tune(
    scenario: Scenario,
    budget_rounds: Annotated[
        int | None, typer.Option(help="Total rounds, including the final training. Default: 500.")
    ] = None,
    budget_trials: Annotated[int | None, typer.Option(help="Number of trials.")] = None,
    budget_minutes: Annotated[
        float | None, typer.Option(help="Total time. Default with --data: 45.")
    ] = None,
    objective: Annotated[
        list[str] | None,
        typer.Option(
            help="Repeatable; the first selects the model. Default: score,cpu_seconds,memory_mib."
        ),
    ] = None,
    limit: Annotated[
        list[str] | None, typer.Option(help="Such as memory_mib=400 or latency_ms=2. Repeatable.")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(help="Output directory. Default: in studies/.")
    ] = None,
    scheduler: Annotated[str | None, typer.Option(help="Simulate on this Dask scheduler.")] = None,
    detach: Annotated[bool, typer.Option("--detach", help="Start the study and return.")] = False,
    stop: Annotated[bool, typer.Option("--stop", help="Stop the study on the fleet.")] = False,
    as_json: JsonOption = False,
    state: StateOption = None,
) -> None:
    """Search for the best model: on the fleet, or with --data on simulated devices.

    The file configures the study: job keys shared by all trials, and the search space.
    Run the same command again to resume it, or to see its results.
    """
    keys = scenario.read_job_keys()
    if scenario.job_file and "backbone" in keys and "backbone" not in scenario.job_keys:
        from mecfl.backbones.preparation import resolve_backbone_path

        keys = resolve_backbone_path(keys, Path(scenario.job_file).parent)
    budgets = {"rounds": budget_rounds, "trials": budget_trials, "minutes": budget_minutes}
    keys |= {f"budget_{name}": value for name, value in budgets.items() if value is not None}
    if objective:
        keys["objectives"] = [name.strip() for names in objective for name in names.split(",")]
    if limit and isinstance(file_limits := keys.get("limits", {}), dict):
        keys["limits"] = file_limits | dict(map(_parse_limit, limit))

    if scenario.data:
        if detach or stop:
            raise ConfigError("--detach and --stop apply to a fleet; Ctrl-C stops a simulation")
        status, directory = _run_simulated_study(keys, scenario, out, scheduler)
        _report_results(status, directory, str(directory), as_json)
        return
    if not scenario.job_file:
        raise ConfigError("give a study file to search on the fleet, or --data to simulate one")
    if scheduler or not scenario.has_default_simulation_options:
        raise ConfigError("some of the options apply only to a simulation; add --data or omit them")
    from mecfl.backbones.preparation import prepare_job_backbone
    from mecfl.study_client import StudyClient, parse_fleet_study

    config = parse_fleet_study(prepare_job_backbone(keys), str(scenario.job_file))
    with StudyClient(state) as client:
        if not stop:
            prepare_job_backbone(config.fixed, client.upload_file)
        message = client.stop_study(config.name) if stop else client.start_study(config)
        print(message, file=sys.stderr)
        if stop or detach:
            return
        print("Ctrl-C leaves it running on the server.", file=sys.stderr)
        with _show_study_progress() as update_progress:
            for status in client.follow_study(config.name):
                update_progress(status)
        if request_id := status["deployment_request_id"]:
            deployment = client.wait_for_deployment(request_id)
            print(f"Deployment: {deployment['detail']}", file=sys.stderr)
    _report_results(status, out or Path("studies", config.id), config.name, as_json)


def pick(
    study: Annotated[
        str, typer.Argument(help="The name of a fleet's study, or a simulated study's directory.")
    ],
    file: Annotated[Path, typer.Argument(help="NAME.toml, NAME.onnx or NAME.safetensors.")],
    trial: Annotated[int, typer.Option(min=0, max=10**6, help="Default: the chosen one.")] = 0,
    state: StateOption = None,
) -> None:
    """Write one trial of a study as a job file, or as a model."""
    from tempfile import TemporaryDirectory

    from mec_server.tuning.study_store import StudyStore
    from mecfl.experiments.trial_export import export_trial
    from mecfl.study_client import StudyClient

    if file.suffix.lower() not in (".toml", ".onnx", ".safetensors"):
        raise ConfigError(f"{file} has an unknown suffix; use .toml, .onnx or .safetensors")
    if not file.parent.is_dir():
        raise ConfigError(f"the directory {file.parent} does not exist; create it first")
    if (store := StudyStore(Path(study))).state_path.exists():
        export_trial(store.find_model_path(trial), file)
    elif "/" in study:
        raise ConfigError(
            f"{study} holds no simulated study; give the directory that `mecfl tune` printed"
        )
    else:
        with TemporaryDirectory(dir=file.parent) as directory, StudyClient(state) as client:
            checkpoint_path = Path(directory, "checkpoint")
            client.download_trial(study, trial, checkpoint_path)
            export_trial(checkpoint_path, file)
    print(f"Wrote {file}.")


def _parse_limit(text: str) -> tuple[str, float]:
    name, _, value = text.partition("=")
    try:
        return name.strip(), float(value)
    except ValueError:
        raise ConfigError(
            f"--limit {text!r:.60} is not NAME=NUMBER; write, for example, memory_mib=400"
        ) from None


def _run_simulated_study(
    keys: Mapping[str, Any],
    scenario: Scenario,
    output_directory: Path | None,
    scheduler_address: str | None,
) -> tuple[Status, Path]:
    from mec_server.monitoring.study_status import build_study_status
    from mecfl.experiments.simulated_study import run_simulated_study

    with _show_study_progress() as update_progress:
        state, directory = run_simulated_study(
            keys,
            scenario,
            output_directory,
            scheduler_address,
            on_progress=lambda state: update_progress(build_study_status(state)),
        )
    return build_study_status(state), directory


@contextmanager
def _show_study_progress() -> Iterator[Callable[[Status], None]]:
    """Yield a function that updates a progress bar. Its first call creates the bar."""
    from mecfl.commands.progress_bar import show_progress_bar
    from mecfl.reporting.study_report import format_progress

    update_bar: Callable[[int, str], None] | None = None
    with ExitStack() as exit_stack:

        def update_progress(status: Status) -> None:
            nonlocal update_bar
            if update_bar is None:
                bar = show_progress_bar(status["name"], status["budget_rounds"])
                update_bar = exit_stack.enter_context(bar)
            update_bar(status["rounds_spent"], format_progress(status))

        yield update_progress


def _report_results(status: Status, directory: Path, pick_argument: str, as_json: bool) -> None:
    """Print the results and write their files. `pick_argument` names the study in `mecfl pick`."""
    import shlex

    from mecfl.commands.display import print_table
    from mecfl.reporting import study_report

    if as_json:
        print(json.dumps({**status, "folder": str(directory)}, indent=2))
    else:
        for build_table in (study_report.build_front_table, study_report.build_baseline_table):
            print_table(*build_table(status))
            print()
        print("\n".join(study_report.format_summary_lines(status)))
    directory.mkdir(parents=True, exist_ok=True)
    study_report.write_trials_csv(status, directory / "trials.csv")
    try:
        with require_dependency("pareto.png"):
            study_report.plot_pareto_front(status, directory / "pareto.png")
        message = f"trials.csv and pareto.png are in {directory}."
    except MissingDependencyError as error:
        message = f"trials.csv is in {directory}. {error}."
    command = f"mecfl pick {shlex.quote(pick_argument)} best.onnx"
    hint = f"`{command}` writes the model; with best.toml it writes the job."
    print(message, hint, sep="\n", file=sys.stderr)
