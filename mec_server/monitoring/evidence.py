"""The defence's signals, with their descriptions: for one round, and for one update."""

from collections.abc import Iterable, Mapping

from mec_server.defence.signals import SIGNALS, SignalSpec
from mec_server.monitoring.sources import Row
from mec_server.rounds.report import RoundReport

MAX_CHART_COUNT = 8


def build_round_evidence(report: RoundReport) -> Row:
    """Return each update's verdict, weight and signals, and in `charts` which signals to plot."""
    signals_by_device = {name: outcome.signals for name, outcome in report.verdicts.items()}
    charts = _list_charts(_merge_signals(signals_by_device.values()))
    keys = {key for chart in charts for key in (chart["key"], chart["x_key"])}
    updates = [
        {"name": name, "accepted": outcome.accepted, "reason": outcome.reason}
        | {"share": round(outcome.share, 6), "is_reduced": outcome.is_reduced}
        | {"signals": {key: round(outcome.signals[key], 4) for key in keys & {*outcome.signals}}}
        for name, outcome in sorted(report.verdicts.items())
    ]
    return {"round": report.round, "note": report.note, "updates": updates, "charts": charts}


def list_measurements(signals: Mapping[str, float]) -> list[Row]:
    """Return the name, value and limit of each signal: first those that have a limit."""
    rows = [
        {"name": spec.label, "value": signals[key], "limit": _get_limit(spec, signals)}
        for key, spec in _describe_signals(signals).items()
    ]
    return sorted(rows, key=lambda row: row["limit"] is None)


def _merge_signals(signal_maps: Iterable[Mapping[str, float]]) -> dict[str, float]:
    return {key: value for signals in signal_maps for key, value in signals.items()}


def _describe_signals(signals: Mapping[str, float]) -> dict[str, SignalSpec]:
    """Omit the signals that only hold another one's limit."""
    specs = {key: SIGNALS.get(key) or SignalSpec(key.replace("_", " ")) for key in signals}
    limit_keys = {spec.limit for spec in specs.values()}
    return {key: spec for key, spec in specs.items() if key not in limit_keys}


def _get_limit(spec: SignalSpec, signals: Mapping[str, float]) -> float | None:
    return signals.get(spec.limit) if isinstance(spec.limit, str) else spec.limit


def _list_charts(signals: Mapping[str, float]) -> list[Row]:
    """If no signal has a limit, as with a plug-in defence, all are plotted."""
    specs = _describe_signals(signals)
    plotted = {
        key: spec for key, spec in specs.items() if spec.limit is not None or spec.plotted_against
    }
    return [
        {"key": key, "label": spec.label, "description": spec.description}
        | {"limit": _get_limit(spec, signals)}
        | {"x_key": spec.plotted_against if x_spec else "", "x_label": x_spec and x_spec.label}
        for key, spec in (plotted or specs).items()
        for x_spec in [specs.get(spec.plotted_against)]
    ][:MAX_CHART_COUNT]
