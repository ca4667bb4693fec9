"""The `edge-agent` command. Each subcommand imports its own dependencies, to save memory."""

import io
import os
import re
import socket
import sys
from pathlib import Path
from typing import Annotated

import typer

from edge_agent.cli_options import (
    DATA_OPTION,
    CategoricalOption,
    ColumnNamesOption,
    DropOption,
    JsonOption,
    LabelOption,
    MissingOption,
    ModelOption,
    ServedModel,
    ServersOption,
    StateOption,
    format_data_options,
    get_single_path,
    invocation,
    load_selection,
    resolve_state_directory,
    split_names,
)
from mec_core.cli.app import VersionOption, create_app, format_repeated_options, read_token
from mec_core.cli.config_file import create_config_option
from mec_core.errors import ConfigError
from mec_core.system.file_ownership import drop_privileges_to_owner, run_as_directory_owner
from mec_core.system.process import install_stop_handlers, run_entry_point

app = create_app("Train on this board's data, as a device of a federation.")

KEYS = {"servers": list}  # the keys of agent.toml, and their types
ConfigOption = Annotated[Path | None, create_config_option("agent.toml", "EDGE_AGENT_CONFIG", KEYS)]


@app.callback()
def select_instance(
    instance: Annotated[
        str, typer.Option(help="Use the service edge-agent@NAME, for a board's second data set.")
    ] = "",
    version: VersionOption = False,
) -> None:
    if not re.fullmatch(r"[a-z0-9_-]{0,32}", instance):
        raise ConfigError(f"--instance {instance!r} must be at most 32 of a-z, 0-9, _ and -")
    invocation.instance = instance


@app.command("join")
def join_federation(
    token: Annotated[
        str, typer.Argument(help="The output of `mecfl token`, or - to read it from stdin.")
    ],
    data: Annotated[list[Path], DATA_OPTION],
    label: LabelOption = None,
    drop: DropOption = None,
    categorical: CategoricalOption = None,
    missing: MissingOption = None,
    column_names: ColumnNamesOption = None,
    cluster: Annotated[str, typer.Option(help="The cluster that this device joins.")] = "",
    name: Annotated[
        str, typer.Option(help="This device's name.", show_default="the host name")
    ] = "",
    servers: ServersOption = None,
    state: StateOption = None,
    config: ConfigOption = None,
) -> None:
    """Enrol this device, and start its service if one is installed and --state is not given.

    If it is run again, the device keeps its identity and its dropped columns.
    """
    token, servers, data_path = read_token(token), servers or [], get_single_path(data)
    name = name or "-".join(filter(None, [socket.gethostname(), invocation.instance]))
    if invocation.is_for_service(state):
        arguments = format_data_options(
            data_path,
            label=label,
            drop=drop,
            categorical=categorical,
            missing=missing,
            column_names=column_names,
            server=servers,
            cluster=cluster,
            name=name,
        )
        invocation.unit.run_in_sandbox("edge_agent", ["join", *arguments, "--", token])
        invocation.unit.start()
        print("The service is running, and starts at boot. `sudo edge-agent doctor` checks it.")
        return

    from edge_agent.data.owner_options import DataOptions
    from edge_agent.enrolment import enrol_device

    options = DataOptions(
        data_path,
        label,
        drop or (),
        (),
        categorical or None,
        missing or None,
        split_names(column_names),
    )
    device, example_count = enrol_device(
        resolve_state_directory(state), token, data[0], name, options, cluster, servers, print
    )
    print(
        f"Enrolled as {device.name} in cluster {device.cluster}, with {example_count:,} examples."
    )


@app.command("configure")
def configure_data(
    data: Annotated[list[Path] | None, DATA_OPTION] = None,
    label: LabelOption = None,
    drop: DropOption = None,
    restore: Annotated[
        list[str] | None, typer.Option(help="A dropped column that jobs may read again.")
    ] = None,
    categorical: CategoricalOption = None,
    missing: MissingOption = None,
    column_names: ColumnNamesOption = None,
    state: StateOption = None,
) -> None:
    """Change the given data options, and show what leaves the board. No token is needed.

    --categorical and --missing replace their lists, and an empty value clears an option.
    """
    data_path = get_single_path(data)
    if invocation.is_for_service(state):
        arguments = format_data_options(
            data_path,
            label=label,
            drop=drop,
            restore=restore,
            categorical=categorical,
            missing=missing,
            column_names=column_names,
        )
        invocation.unit.run_in_sandbox("edge_agent", ["configure", *arguments])
        return

    from edge_agent.data.owner_options import DataOptions
    from edge_agent.enrolment import configure_device

    options = DataOptions(
        data_path,
        label,
        drop or (),
        restore or (),
        categorical or None,
        missing or None,
        split_names(column_names),
    )
    example_count = configure_device(resolve_state_directory(state), options, print)
    print(f"The device has {example_count:,} examples. The settings apply from its next round.")


@app.command("run")
def run_agent(
    servers: ServersOption = None, state: StateOption = None, config: ConfigOption = None
) -> None:
    """Connect to a server and train on request, until stopped."""
    state_path = resolve_state_directory(state).path
    os.chdir("/")  # `python -m` would import from the working directory
    drop_privileges_to_owner(state_path)
    arguments = [str(state_path), *(servers or ())]
    os.execv(sys.executable, [sys.executable, "-m", "edge_agent.daemon", *arguments])


@app.command("doctor")
def run_doctor(
    as_json: JsonOption = False,
    servers: ServersOption = None,
    state: StateOption = None,
    config: ConfigOption = None,
) -> None:
    """Check the network, the clock, the certificate, the data, torch, the disk and throttling."""
    if invocation.is_for_service(state):
        options = format_repeated_options(server=servers, state=[invocation.unit.state_directory])
        invocation.unit.run_in_sandbox("edge_agent", ["doctor", *options, *["--json"] * as_json])
        return

    from edge_agent.doctor import build_checks
    from mec_core.diagnostics import run_checks

    state_directory = resolve_state_directory(state)
    drop_privileges_to_owner(state_directory.path)
    checks = build_checks(state_directory, servers or ()) | invocation.unit.get_checks(
        state_directory.path
    )
    run_checks(checks, as_json)


@app.command("ledger")
def show_ledger(state: StateOption = None) -> None:
    """Show the privacy budget that each job has spent, and the owner's total budget."""
    from edge_agent.policy import read_policy
    from edge_agent.privacy.ledger import compute_account_epsilon, compute_total_epsilon
    from edge_agent.privacy.ledger_file import open_ledger

    state_directory = resolve_state_directory(state)
    name, policy = state_directory.load_settings().name, read_policy(state_directory.policy_path)
    with (
        run_as_directory_owner(state_directory.path),
        open_ledger(state_directory.ledger_path) as ledger,
    ):
        entries = ledger.entries
    for account_id, privacy_unit in {entry.job: entry.unit for entry in entries}.items():
        epsilon = compute_account_epsilon(account_id, entries, policy.delta)
        print(f"{account_id.partition('/')[0]}: ε = {epsilon:.3g} for each {privacy_unit}")
    total_epsilon = compute_total_epsilon(entries, policy)
    budget = f"a budget of {policy.epsilon:g}" if policy.has_budget else "no budget"
    print(
        f"Counting only its own noise, {name} has spent ε = {total_epsilon:.3g} for each "
        f"{policy.unit}, at δ = {policy.delta:g}. It has {budget}."
    )


@app.command("predict")
def predict_file(
    file: Annotated[
        Path, typer.Argument(help="A table, an image, a directory of images or an .npz.")
    ],
    as_json: JsonOption = False,
    follow: Annotated[
        bool, typer.Option("--follow", help="Keep predicting as the log grows, until interrupted.")
    ] = False,
    model: ModelOption = ServedModel.PERSONAL,
    state: StateOption = None,
) -> None:
    """Print this device's model's predictions as CSV. No server is needed."""
    import json
    from dataclasses import replace

    from edge_agent.inference.inputs import read_inputs
    from edge_agent.inference.outputs import build_predictions_json, write_predictions_csv
    from edge_agent.inference.predictor import Predictor, ReloadingPredictor

    state_directory = resolve_state_directory(state)
    models = ReloadingPredictor(
        state_directory.personal_model_path,
        state_directory.graph_cache_path,
        model is ServedModel.GLOBAL,
    )

    def get_predictor() -> Predictor:
        with run_as_directory_owner(state_directory.path):
            return models.get_predictor()

    predictor = get_predictor()
    with run_as_directory_owner(state_directory.path):
        selection = replace(load_selection(state_directory), group_by=predictor.plan.job.group_by)
    if follow:
        from edge_agent.inference.follow import follow_log

        if as_json:
            raise ConfigError("--follow prints CSV; remove --json")
        follow_log(file, get_predictor, selection, sys.stdout, install_stop_handlers())
        return
    inputs = read_inputs(file, predictor.schema, selection)
    if as_json:
        print(json.dumps(build_predictions_json(predictor, inputs)))
    else:
        write_predictions_csv(predictor, inputs, sys.stdout)
        for note in inputs.notes:
            print(note, file=sys.stderr)


@app.command("serve")
def serve_predictions(
    listen: Annotated[
        str, typer.Option(help="HOST[:PORT] to listen on. Clients are not authenticated.")
    ] = "127.0.0.1",
    model: ModelOption = ServedModel.PERSONAL,
    state: StateOption = None,
) -> None:
    """Serve POST /predict on port 7490 with this device's newest model, until stopped."""
    from edge_agent.inference.predictor import ReloadingPredictor
    from edge_agent.inference.server import PredictionServer

    state_directory, stop_event = resolve_state_directory(state), install_stop_handlers()
    drop_privileges_to_owner(state_directory.path)
    predictor = ReloadingPredictor(
        state_directory.personal_model_path, use_global_model=model is ServedModel.GLOBAL
    )
    with PredictionServer(
        predictor.get_predictor, listen, load_selection(state_directory)
    ) as server:
        print(f"Serving predictions at {server.url}/predict", flush=True)
        stop_event.wait()


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # labels and paths must print in any locale
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
    run_entry_point(app)
