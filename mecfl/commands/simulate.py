"""Commands that run a federation on this computer."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from mecfl.commands.options import JsonOption, add_scenario_options
from mecfl.simulator.scenario import Scenario

if TYPE_CHECKING:
    from mec_core.job.config import Job
    from mec_server.rounds.report import RoundReport
    from mecfl.simulator.result import SimulationResult


@add_scenario_options
def demo(
    scenario: Scenario,
    stay: Annotated[
        bool, typer.Option("--stay", help="Keep the processes running until Ctrl-C.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Run a real server and real agents on loopback, through enrolment, mDNS and TLS."""
    from mecfl.commands.display import create_console
    from mecfl.demo.run import run_demo
    from mecfl.simulator.environment import build_environment

    environment, console = build_environment(scenario), create_console(stderr=True)

    def print_round(report: "RoundReport") -> None:
        if report.meta or report.round == 1:
            console.print(
                f"round {report.round:>3}/{environment.job.rounds}  {_format_round_summary(report)}"
            )

    with run_demo(environment, console.print, print_round) as (result, testbed):
        _print_result(environment.job, result, as_json)
        if stay:
            console.print(
                "\nThe testbed and its dashboard stay up until Ctrl-C. In another terminal:"
            )
            console.print(f"MECFL_STATE={testbed.server_state} mecfl status", soft_wrap=True)
            testbed.wait_for_interrupt()
        else:
            console.print("\nThe dashboard has closed; `mecfl demo --stay` keeps it up.")


@add_scenario_options
def simulate(
    scenario: Scenario,
    export: Annotated[
        Path | None, typer.Option(help="Write the final model to this .onnx or .safetensors file.")
    ] = None,
    workers: Annotated[
        int | None, typer.Option(min=1, help="Processes that train. Default: one for each core.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Run the same rounds without a server or a network."""
    from mecfl.commands.progress_bar import show_progress_bar
    from mecfl.export import validate_export_path
    from mecfl.simulator.environment import build_environment
    from mecfl.simulator.run import run_simulation

    if export:
        validate_export_path(export)
    environment = build_environment(scenario)
    with show_progress_bar(environment.job.name, environment.job.rounds) as update_progress:
        result = run_simulation(
            environment,
            lambda report: update_progress(report.round, _format_round_summary(report)),
            workers,
        )
    if export:
        result.export(export)
    _print_result(environment.job, result, as_json)


def _format_round_summary(report: "RoundReport") -> str:
    from mec_core.tasks.metric_format import format_metric, format_metric_interval

    rejected = [name for name, verdict in report.verdicts.items() if not verdict.accepted]
    accuracy = ""
    if "accuracy" in report.meta:
        score = format_metric("accuracy", report.meta["accuracy"])
        interval = format_metric_interval("accuracy", report.meta)
        accuracy = f"accuracy {score} ({interval})  " if interval else f"accuracy {score}  "
    rejected_text = ", ".join(rejected) if 0 < len(rejected) <= 4 else str(len(rejected) or "none")
    return f"{accuracy}rejected: {rejected_text}"


def _print_result(job: "Job", result: "SimulationResult", as_json: bool) -> None:
    from mec_core.tasks.metric_format import format_metric
    from mec_core.tasks.registry import get_task
    from mecfl.commands.display import print_table

    if as_json:
        print(json.dumps(result.to_summary(), indent=2), flush=True)
        return
    task = get_task(job.task)
    metric, label = task.primary_metric, task.primary_metric_label
    rows = [
        [f"{label[0].upper()}{label[1:]} on the test split", format_metric(metric, result.accuracy)]
    ]
    rows += [
        [f"  {name}", f"{value:.4g}"] for name, value in result.metrics.items() if name != metric
    ]
    if result.personal_accuracy is not None:
        score = format_metric(metric, result.personal_accuracy)
        rows.append(["Personalised, on devices' own data", score])
    rates = {
        "Hostile updates rejected": result.true_positive_rate,
        "Honest updates rejected": result.false_positive_rate,
        "Backdoor success": result.backdoor_success,
    }
    rows += [[name, f"{rate:.1%}"] for name, rate in rates.items() if rate is not None]
    if result.skipped_count:
        rows.append(["Damaged records skipped", f"{result.skipped_count:,}"])
    for number, cluster in enumerate(result.clusters, 1):
        name = f"Cluster {number} ({len(cluster.members)} devices)"
        rows.append([name, format_metric(metric, cluster.accuracy)])
    if result.epsilon is not None:
        rows.append(
            [f"ε for each {job.privacy_unit}, at δ = {job.delta:g}", f"{result.epsilon:.3g}"]
        )
    cost = f"{result.seconds_per_round:.3f} s, {result.bytes_per_round / 1e6:.2f} MB"
    print_table(
        ["RESULT", ""], [*rows, ["Each round", cost], ["Model digest", result.model_digest]]
    )
