"""The output of `mecfl explain`."""

from collections.abc import Mapping
from typing import Any

from rich.console import Group, RenderableType
from rich.text import Text

from mecfl.commands.display import build_table


def render_explanation(view: Mapping[str, Any]) -> Group:
    device, (recent,) = view["device"], view["map"]["devices"]
    parts: list[RenderableType] = [f"{device['name']}, in cluster {device['cluster']}"]
    for finding in view["findings"]:
        parts += ["", Text(finding["text"], "bold"), *filter(None, [finding["detail"]])]
    if signals := view["measurements"]:
        rows = (
            [s["name"], *(_format_number(s[key]) for key in ("value", "limit"))] for s in signals
        )
        parts += ["", build_table(["SIGNAL", "VALUE", "LIMIT"], rows)]
    if rounds := view["map"]["rounds"]:
        marks = recent["marks"].translate(str.maketrans("awrm.", "+~x? "))
        parts += [
            "",
            f"Rounds {rounds[0]} to {rounds[-1]} (+ accepted, ~ reduced, x rejected, ? absent):",
            marks,
        ]
        parts += [
            f"{r['count']:>4} × {r['verdict']}: {r['reason']}" for r in view["map"]["reasons"]
        ]
        parts += [f"The job was rolled back to round {n}." for n in view["map"]["rollbacks"]]
    if totals := recent["totals"]:
        counts = ", ".join(f"{count:,} {verdict}" for verdict, count in totals.items())
        last_round = recent["last_rejected"]
        suffix = f" The last rejection was in round {last_round}." if last_round else ""
        parts += ["", f"Totals ({view['map']['totals_scope']}): {counts}.{suffix}"]
    return Group(*parts)


def _format_number(value: float | None) -> str:
    return "-" if value is None else f"{value:.3g}"
