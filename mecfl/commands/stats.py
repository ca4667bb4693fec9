"""`mecfl stats`: federated statistics, measured now or at the start of a job."""

import json
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from mec_core.errors import MecflError
from mec_core.validation import DEFAULT_CLUSTER, STATISTICS_JOB_PREFIX, sanitise_text
from mecfl.commands.options import JsonOption, StateOption, create_client

if TYPE_CHECKING:
    from mec_server.rounds.checkpoint import Checkpoint
    from mecfl.client import Client

DEVICE_WAIT_TIMEOUT_SECONDS = 60  # for devices that are offline or refuse

Row = dict[str, Any]


def stats(
    job: Annotated[str, typer.Argument(help="Show this job's statistics; query no device.")] = "",
    cluster: Annotated[str, typer.Option(help="The cluster to query.")] = DEFAULT_CLUSTER,
    task: Annotated[str, typer.Option(help="classification or regression.")] = "classification",
    epsilon: Annotated[float | None, typer.Option(help="Add noise that hides each record.")] = None,
    as_json: JsonOption = False,
    state: StateOption = None,
) -> None:
    """Show the fleet's ranges, means, classes and categories, from masked sums."""
    import tempfile

    from mec_server.storage.checkpoint_store import read_checkpoint

    with tempfile.TemporaryDirectory() as directory, create_client(state) as client:
        job = job or _run_statistics_job(client, cluster, task=task, epsilon=epsilon)
        client.download(job, path := Path(directory, "checkpoint"))
        view = build_statistics_view(read_checkpoint(path))
    if as_json:
        print(json.dumps(view, indent=2))
    else:
        _print_view(view)


def _run_statistics_job(client: "Client", cluster: str, **keys: object) -> str:
    """Run a job of zero rounds, so that the owners' policies and ledgers apply to it."""
    for row in client.status()["jobs"]:
        if row["cluster"] == cluster and row["state"] in ("running", "waiting"):
            raise MecflError(
                f"cluster {cluster!r} is busy; `mecfl stats {row['name']}` shows what its job found"
            )
    name, start_time = f"{STATISTICS_JOB_PREFIX}{time.time_ns() // 1000:x}", time.monotonic()
    job = {"name": name, "cluster": cluster, "model": "mlp:1", "protection": "sealed", "rounds": 0}
    client.submit(job | keys)
    last_detail = ""
    try:
        for row in client.follow(name):
            if row["state"] not in ("waiting", "queued"):
                continue
            if time.monotonic() > start_time + DEVICE_WAIT_TIMEOUT_SECONDS:
                raise MecflError(row["detail"])
            if row["detail"] != last_detail:
                print(f"Waiting: {(last_detail := row['detail'])}", file=sys.stderr)
    finally:
        if client.status(name)["jobs"][0]["state"] not in ("done", "failed"):
            client.steer_job(name, "stop")  # otherwise it blocks the cluster's queue
    return name


def build_statistics_view(checkpoint: "Checkpoint") -> Row:
    """Return the job's federated statistics or, if it measured none, those of its schema."""
    from mec_server.privacy.dataset_statistics import (
        DatasetStatistics,
        NumericStatistics,
        compute_imbalance_ratio,
        list_quantity_names,
    )

    statistics, data = DatasetStatistics.from_state(checkpoint.state), checkpoint.plan.data
    job = checkpoint.plan.job
    scaling = [*zip(data.mean, data.scale, strict=True), *data.target_scalings]
    quantities = statistics.quantities or [
        NumericStatistics(name=name, mean=mean, variance=scale**2)
        for name, (mean, scale) in zip(list_quantity_names(data), scaling, strict=True)
    ]
    by_device = statistics.classes_by_device.items()
    return {
        "measured": bool(statistics.quantities) or not (job.declared or job.start_from),
        "noisy": statistics.noisy,
        "devices": statistics.devices,
        "examples": statistics.examples,
        "quantities": [quantity.model_dump() for quantity in quantities],
        "classes": statistics.classes or dict.fromkeys(data.classes),
        "imbalance": compute_imbalance_ratio(statistics.classes),
        "categories": statistics.categories
        or {column.name: dict.fromkeys(column.categories) for column in data.categorical_columns},
        "by_device": {
            name: {"classes": counts, "imbalance": compute_imbalance_ratio(counts)}
            for name, counts in by_device
        },
    }


def _print_view(view: Row) -> None:
    from mecfl.commands.display import print_table

    if not view["measured"]:
        print("This job was given these figures. `mecfl stats` without a job measures them.\n")
    elif view["examples"] is None:
        print("This job measured no ranges or counts. `mecfl stats` without a job does.\n")
    else:
        noise = ", with noise on every figure" if view["noisy"] else ""
        print(f"{view['examples']:,} examples on {view['devices']} devices{noise}.\n")
    keys = "min", "max", "mean", "variance"
    print_table(
        ["QUANTITY", *map(str.upper, keys)],
        (
            [sanitise_text(row["name"]), *(_format_number(row[key]) for key in keys)]
            for row in view["quantities"]
        ),
    )
    if view["categories"]:
        print()
        rows = (
            [sanitise_text(name), _format_counts(counts)]
            for name, counts in view["categories"].items()
        )
        print_table(["COLUMN", "CATEGORIES"], rows)
    if view["classes"]:
        print()
        row_by_name = {"(the fleet)": view, **view["by_device"]}.items()
        rows = (
            [name, _format_number(row["imbalance"]), _format_counts(row["classes"])]
            for name, row in row_by_name
        )
        print_table(["DEVICE", "IMBALANCE", "CLASSES"], rows)


def _format_counts(counts: Mapping[str, int | None]) -> str:
    return ", ".join(
        sanitise_text(text) + ("" if count is None else f": {count:,}")
        for text, count in counts.items()
    )


def _format_number(value: float | None) -> str:
    return "-" if value is None else f"{value:.6g}"
