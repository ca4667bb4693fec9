"""`mecfl report`: a job's dashboard page as HTML, and its rounds and updates as CSV."""

import csv
import json
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, Protocol

from mec_core.errors import ConfigError, MecflError
from mec_server.dashboard.page import render_page
from mec_server.rounds.device_results import DeviceRoundResult, RoundResults, parse_results
from mecfl.reporting.csv_escape import escape_csv_formula
from mecfl.reporting.output_files import sanitise_file_name, write_output_file

Row = Mapping[str, Any]

MAX_MAP_CELL_COUNT = 1_000_000  # devices times rounds

# A column for each of the defence's signals follows these.
UPDATE_COLUMNS = (
    *("job", "round", "device", "verdict", "reason", "share", "examples", "effort", "epsilon"),
    *("code", "reduced"),
)


class ReportSource(Protocol):
    """The methods of `mecfl.Client` that a report reads."""

    def view(self, kind: str, name: str, round_number: int = 0, /) -> Any: ...

    def figures(self, model_id: str, /) -> Iterable[dict[str, Any]]: ...

    def history(self, model_id: str, /) -> Iterable[Row]: ...


@dataclass
class _HistorySummary:
    """What a report needs from one model's round reports, which are read only once."""

    reasons_by_device: dict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    scores_by_round: dict[int, dict[str, Any]] = field(default_factory=dict)

    def add_reasons(self, results: RoundResults) -> None:
        for name, result in results.items():
            if result.verdict != "accepted":
                self.reasons_by_device[name][result.reason] += 1

    def list_most_frequent_reasons(self) -> list[tuple[str, str]]:
        """Return the name of each device that was not always accepted, and its usual reason."""
        return [(name, each.most_common(1)[0][0]) for name, each in self.reasons_by_device.items()]

    def add_scores(self, report: Row) -> None:
        quality = report.get("quality", {})  # older reports have none
        if report["meta"]:
            self.scores_by_round[report["round"]] = {
                **report["meta"],
                **{f"personal_{name}": value for name, value in report["personal"].items()},
                **{f"baseline_{name}": v for name, v in quality.get("baseline", {}).items()},
                **{key: quality.get(key) for key in ("examples", "beats_baseline")},
            }

    def get_other_scores(self, row: Row) -> dict[str, Any]:
        """Return the scores of the round of `row` that it has no column for."""
        scores = self.scores_by_round.get(row["round"], {})
        return {name: value for name, value in scores.items() if name not in row}


def write_report(source: ReportSource, name: str, html_path: Path | None) -> list[Path]:
    """Write the report of the job or model `name`, and return the paths of its three files."""
    html_path = html_path or Path(f"{sanitise_file_name(name)}-report.html")
    if html_path.suffix.lower() not in (".html", ".htm"):
        raise ConfigError(f"{html_path} is not an HTML file name; end it in .html")
    if not html_path.parent.is_dir():
        raise ConfigError(f"the directory {html_path.parent} does not exist; create it first")
    views = {model_id: source.view("job", model_id) for model_id in list_model_ids(source, name)}

    summaries = {model_id: _HistorySummary() for model_id in views}
    updates_path = html_path.with_name(f"{html_path.stem}-updates.csv")
    _write_csv(updates_path, UPDATE_COLUMNS, _iter_update_rows(source, views, summaries))

    rounds_path = html_path.with_name(f"{html_path.stem}-rounds.csv")
    round_rows = (
        {"job": model_id} | row | summaries[model_id].get_other_scores(row)
        for model_id, view in views.items()
        for row in list_round_rows(source, view)
    )
    _write_csv(rounds_path, (), round_rows)

    for model_id, summary in summaries.items():
        views[model_id]["earlier"] = list(_iter_earlier_maps(source, views[model_id]))
        views[model_id]["frequent_reasons"] = summary.list_most_frequent_reasons()
    page = render_page({"created_at": time.time(), "views": views})
    with write_output_file(html_path) as temporary_path:
        temporary_path.write_text(page, "utf-8")
    return [html_path, rounds_path, updates_path]


def list_model_ids(source: ReportSource, name: str) -> list[str]:
    """Return the models that the job or model `name` stands for. It must have run a round."""
    job_view = source.view("job", name)
    _, last_round = job_view["span"]
    if not last_round:
        raise MecflError(f"{name} has no rounds yet; `mecfl status` shows what it is waiting for")
    return [name] if "/" in name else [model["name"] for model in job_view["job"]["tracks"]]


def list_round_rows(source: ReportSource, view: Row) -> list[dict[str, Any]]:
    """Return a model's per-round metrics, with its primary metric under its own name.

    They end at the last round of the job view `view`, although a running job may have gone on.
    """
    metric = view["job"]["metric"]
    name_by_column = {"accuracy": metric, "personal_accuracy": f"personal_{metric}"}
    return [
        {name_by_column.get(column, column): value for column, value in row.items()}
        for row in source.figures(view["track"])
        if row["round"] <= view["span"][1]
    ]


def _iter_earlier_maps(source: ReportSource, view: Row) -> Iterator[Row]:
    """Yield the verdict maps before that of `view`, newest first, up to `MAX_MAP_CELL_COUNT`."""
    cell_count, rounds = 0, view["map"]["rounds"]
    while rounds and rounds[0] > view["span"][0] and cell_count < MAX_MAP_CELL_COUNT:
        earlier = source.view("job", view["track"], rounds[0] - 1)
        if earlier["map"]["rounds"][:1] >= rounds[:1]:  # pruned or rolled back meanwhile
            return
        rounds = earlier["map"]["rounds"]
        cell_count += len(rounds) * len(earlier["map"]["devices"])
        yield {"map": _copy_totals(view["map"], earlier["map"]), "evidence": earlier["evidence"]}


def _copy_totals(latest_map: Row, earlier_map: Row) -> Row:
    """Return `earlier_map` with the totals of `latest_map`, since its own include later rounds."""
    row_by_name = {row["name"]: row for row in earlier_map["devices"]}
    devices = [
        row_by_name[row["name"]] | {key: row[key] for key in ("totals", "last_rejected")}
        for row in latest_map["devices"]
        if row["name"] in row_by_name
    ]
    return {**earlier_map, "devices": devices, "totals_scope": latest_map["totals_scope"]}


def _iter_update_rows(
    source: ReportSource, views: Mapping[str, Row], summaries: Mapping[str, _HistorySummary]
) -> Iterator[Row]:
    """Yield a row for each device in each round, and fill in `summaries`."""
    for model_id, summary in summaries.items():
        for report in source.history(model_id):
            if report["round"] > views[model_id]["span"][1]:
                break
            summary.add_scores(report)
            summary.add_reasons(results := parse_results(report))
            for name, result in sorted(results.items()):
                cells = _build_update_cells(result, report["verdicts"].get(name))
                yield cells | {"job": model_id, "round": report["round"], "device": name}


def _build_update_cells(result: DeviceRoundResult, outcome: Row | None) -> dict[str, Any]:
    """`outcome` is None for an absent device. In the file, a reduced update is an accepted one."""
    if outcome is None:
        return {"verdict": result.verdict, "reason": result.reason, "code": result.code}
    is_reduced = result.verdict == "reduced"
    return {
        **outcome["signals"],
        **{key: outcome[key] for key in UPDATE_COLUMNS if key in outcome},
        "verdict": "accepted" if is_reduced else result.verdict,
        "reduced": is_reduced,
    }


def _write_csv(path: Path, first_columns: Sequence[str], rows: Iterable[Row]) -> None:
    """Write a column for every key of any row. The rows are spooled to find all of the keys."""
    columns = dict.fromkeys(first_columns)
    with write_output_file(path) as temporary_path, TemporaryFile("w+", dir=path.parent) as spool:
        for row in rows:
            columns |= dict.fromkeys(row)
            spool.write(json.dumps(row) + "\n")
        spool.seek(0)
        with temporary_path.open("w", encoding="utf-8", newline="") as file:
            writer = csv.writer(file)
            writer.writerow(map(escape_csv_formula, columns))
            writer.writerows(
                [escape_csv_formula(row.get(column)) for column in columns]
                for row in map(json.loads, spool)
            )
