"""`mecfl status` in Prometheus's text format. Every family is declared, even with no samples."""

import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

Row = Mapping[str, Any]
ValueSource = str | Callable[[Row], float | None]  # a key of the row, or a function of the row
MetricSpecs = Mapping[str, tuple[ValueSource, str]]  # source and help text, by name suffix

JOB_STATES = ("queued", "waiting", "running", "done", "stopped", "failed")


def _match_value(key: str, expected: str) -> ValueSource:
    return lambda row: row[key] == expected


def _convert_percent(key: str) -> ValueSource:
    return lambda row: None if row.get(key) is None else row[key] / 100


_SERVER_METRICS: MetricSpecs = {
    "online": ("online", "Whether the scraped server can reach this server."),
    "devices": ("devices", "Devices connected to this server."),
}
_CLUSTER_METRICS: MetricSpecs = {
    "devices": ("devices", "Devices that are enrolled and not revoked."),
    "devices_online": ("online", "Devices connected to any server."),
}
_DEVICE_METRICS: MetricSpecs = {
    "online": ("online", "Whether the device is connected to any server."),
    "resting": (_match_value("state", "resting"), "Whether the owner's policy pauses the device."),
    "quarantined": (_match_value("state", "quarantined"), "Whether the device is quarantined."),
    "rejected": (_match_value("verdict", "rejected"), "Whether the last update was rejected."),
    "temperature_celsius": ("celsius", "Temperature of the hottest sensor."),
    "cpu_ratio": (_convert_percent("cpu_percent"), "CPU utilisation of the whole board."),
    "battery_ratio": (_convert_percent("battery_percent"), "Charge, when not on mains power."),
    "memory_bytes": ("memory_bytes", "Resident memory of the agent's processes."),
    "free_memory_bytes": ("free_memory_bytes", "Available memory on the board."),
    "sent_bytes_total": ("sent_bytes", "Bytes sent by the agent."),
    "received_bytes_total": ("received_bytes", "Bytes received by the agent."),
    "skipped_records": ("skipped_count", "Damaged records in the device's data."),
    "round_seconds": ("round_seconds", "Time from the request to the last update."),
    "busy_seconds": ("busy_seconds", "Age of the pending request."),
    "epsilon": ("epsilon", "Privacy budget spent on the device's current job."),
    "certificate_expiry_timestamp_seconds": ("certificate_expires", "Certificate expiry time."),
}
_CONDITION_METRICS: MetricSpecs = {
    "condition": (lambda row: 1, "1, with the device's current condition as a label.")
}
_SERVING_METRICS: MetricSpecs = {"served_round": ("round", "Round of the model that it serves.")}
_JOB_METRICS: MetricSpecs = {
    "round": ("round", "Number of the last committed round."),
    "planned_rounds": ("rounds", "Number of rounds in the job's configuration."),
    "next_round_timestamp_seconds": ("next_round_at", "End of the pause for min_round_interval."),
    "epsilon_budget": ("epsilon_budget", "Privacy budget of each device."),
}
_JOB_STATE_METRICS: MetricSpecs = {"state": ("is_current", "1 for the job's current state.")}
_MODEL_METRICS: MetricSpecs = {
    "accuracy": ("accuracy", "The meta-model's primary metric, which mecfl_model_score names."),
    "personal_accuracy": ("personal_accuracy", "The primary metric of the personalised models."),
    "loss": ("loss", "Loss of the meta-model on held-out data."),
    "personal_loss": ("personal_loss", "Loss of the personalised models on held-out data."),
    "round_seconds": ("seconds", "Duration of the last round."),
    "round_bytes": ("bytes", "Bytes sent and received in the last round."),
    "updates": ("devices", "Updates received in the last round."),
    "rejected_updates": ("rejected", "Updates rejected in the last round."),
    "absent_devices": ("absent", "Devices selected for the last round that sent no update."),
    "epsilon": ("epsilon", "Maximum privacy budget spent by any device."),
}
_SCORE_METRICS: MetricSpecs = {
    "score": ("value", "A metric of the meta-model on held-out data."),
    "baseline_score": ("baseline", "The same metric for the naive predictor."),
    "personal_score": ("personal", "The same metric for the personalised models."),
}
_QUALITY_METRICS: MetricSpecs = {
    "evaluated_round": ("round", "Number of the round that the scores are from."),
    "evaluated_examples": ("examples", "Held-out examples that the scores are from."),
    "beats_baseline": ("beats_baseline", "Whether the meta-model beats the naive predictor."),
}
_CLASS_METRICS: MetricSpecs = {
    "class_recall": ("recall", "The meta-model's recall of a class."),
    "class_examples": ("examples", "Held-out examples of a class."),
}
_CONFUSION_METRICS: MetricSpecs = {
    "confusion_examples": ("count", "Held-out examples, by their class and the predicted one.")
}
_HORIZON_METRICS: MetricSpecs = {
    "horizon_scaled_mse": ("scaled_mse", "A forecast's error in the range that ends at a step."),
    "horizon_baseline_scaled_mse": ("baseline_scaled_mse", "The naive predictor's error there."),
}
_SITE_METRICS: MetricSpecs = {
    "site_rejected": (_match_value("verdict", "rejected"), "Whether a smaller site was rejected."),
    "site_weight_ratio": ("share", "A smaller site's weight in its latest merge."),
}
_STUDY_METRICS: MetricSpecs = {
    "running": (_match_value("state", "running"), "Whether the study is training trials."),
    "trials": ("trials", "Trials started."),
    "spent_rounds": ("rounds_spent", "Rounds run by all trials."),
    "planned_rounds": ("budget_rounds", "The study's budget of rounds."),
}


def render_metrics(status: Row, state_directory: Path) -> bytes:
    """Return the metrics of `status`, of this process, and of the disk of `state_directory`."""
    registry = CollectorRegistry()
    registry.register(_StatusCollector(status, state_directory))
    ProcessCollector(namespace="mecfl", registry=registry)
    return generate_latest(registry)


@dataclass(frozen=True, eq=False)
class _StatusCollector(Collector):
    status: Row
    state_directory: Path

    def collect(self) -> Iterator[Metric]:
        servers, devices = (
            [row for row in self.status[kind] if row["state"] != "revoked"]
            for kind in ("servers", "devices")
        )
        clusters, jobs, studies = (self.status[kind] for kind in ("clusters", "jobs", "studies"))
        models = [model | {"job": job["name"]} for job in jobs for model in job["tracks"]]
        job_states = [
            {"name": job["name"], "state": state, "is_current": job["state"] == state}
            for job in jobs
            for state in JOB_STATES
        ]
        # The label is `job_name`, because Prometheus reserves `job` for the scrape job.
        yield from _iter_families("server", _SERVER_METRICS, servers, server="name")
        yield from _iter_families("cluster", _CLUSTER_METRICS, clusters, cluster="name")
        yield from _iter_families(
            "device", _DEVICE_METRICS, devices, device="name", cluster="cluster"
        )
        yield from _iter_device_state_families(devices)
        yield from _iter_families("job", _JOB_METRICS, jobs, job_name="name", cluster="cluster")
        yield from _iter_families("model", _MODEL_METRICS, models, job_name="job", model="name")
        yield from _iter_quality_families(models)
        current_jobs = {cluster["job"] for cluster in clusters}
        yield from _iter_detail_families(model for model in models if model["job"] in current_jobs)
        yield from _iter_families("study", _STUDY_METRICS, studies, study="name")
        yield from _iter_families(
            "job", _JOB_STATE_METRICS, job_states, job_name="name", state="state"
        )
        free_bytes = shutil.disk_usage(self.state_directory).free
        help_text = "Free space on the file system of the state directory."
        yield GaugeMetricFamily("mecfl_disk_free_bytes", help_text, free_bytes)


def _iter_device_state_families(devices: Sequence[Row]) -> Iterator[Metric]:
    versions = [
        {"name": row["name"], "cluster": row["cluster"]} | version
        for row in devices
        if (version := (row.get("serving") or {}).get("version"))
    ]
    labels = {"device": "name", "cluster": "cluster"}
    yield from _iter_families(
        "device", _CONDITION_METRICS, devices, **labels, condition="condition"
    )
    yield from _iter_families("device", _SERVING_METRICS, versions, **labels, model="model_id")


def _iter_detail_families(models: Iterable[Row]) -> Iterator[Metric]:
    """A model can have hundreds of these samples, so old jobs have none."""
    cells, horizons = [], []
    for model in models:
        quality, names = model["quality"], {"job": model["job"], "model": model["name"]}
        if matrix := quality.get("confusion"):
            cells += [
                names | {"actual": actual, "predicted": predicted, "count": count}
                for actual, counts in zip(matrix["classes"], matrix["counts"], strict=True)
                for predicted, count in zip(matrix["classes"], counts, strict=True)
            ]
        horizons += [
            row | names | {"step": str(row["last_step"])} for row in quality.get("horizons", ())
        ]
    labels = {"job_name": "job", "model": "model"}
    yield from _iter_families(
        "model", _CONFUSION_METRICS, cells, **labels, class_name="actual", predicted="predicted"
    )
    yield from _iter_families("model", _HORIZON_METRICS, horizons, **labels, step="step")


def _iter_quality_families(models: Iterable[Row]) -> Iterator[Metric]:
    summaries, scores, classes, sites = [], [], [], []
    for model in models:
        quality, names = model["quality"], {"job": model["job"], "model": model["name"]}
        baseline = quality.get("baseline", {})
        if model["metrics"]:
            summaries.append(quality | names | {"round": model["evaluated_round"]})
        classes += [row | names for row in quality.get("classes", ())]
        sites += [row | names for row in model["sites"]]
        scores += [
            names
            | {"metric": metric, "value": value, "baseline": baseline.get(metric)}
            | {"personal": model["personal_metrics"].get(metric)}
            for metric, value in model["metrics"].items()
        ]
    labels = {"job_name": "job", "model": "model"}
    yield from _iter_families("model", _QUALITY_METRICS, summaries, **labels)
    yield from _iter_families("model", _SCORE_METRICS, scores, **labels, metric="metric")
    yield from _iter_families("model", _CLASS_METRICS, classes, **labels, class_name="name")
    yield from _iter_families("model", _SITE_METRICS, sites, **labels, server="name")


def _iter_families(
    subsystem: str, specs: MetricSpecs, rows: Iterable[Row], **key_by_label: str
) -> Iterator[Metric]:
    """Yield a metric family for each of `specs`, with a sample for each row that has a value."""
    labelled_rows = [(row, [row[key] for key in key_by_label.values()]) for row in rows]
    for suffix, (source, help_text) in specs.items():
        family_class = CounterMetricFamily if suffix.endswith("_total") else GaugeMetricFamily
        family = family_class(f"mecfl_{subsystem}_{suffix}", help_text, labels=list(key_by_label))
        for row, label_values in labelled_rows:
            value = row.get(source) if isinstance(source, str) else source(row)
            if value is not None:
                family.add_metric(label_values, value)
        yield family
