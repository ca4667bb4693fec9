"""A comparison as text: Markdown averaged over seeds, and CSV with a row for each cell."""

import csv
import io
import re
from collections.abc import Sequence
from statistics import fmean, stdev

from mec_core.validation import sanitise_text
from mecfl.experiments.comparison import AttackSetting, Comparison
from mecfl.reporting.csv_escape import escape_csv_formula

SCORE_TITLES = {
    "accuracy": "Test accuracy",
    "false_positive_rate": "Honest updates rejected",
    "true_positive_rate": "Malicious updates rejected",
    "backdoor_success": "Backdoor success",
}


def format_markdown(comparison: Comparison) -> str:
    """Return a table for each score that has a value, and a list of the failed cells."""
    seeds = ", ".join(map(str, comparison.seeds))
    caption = "Mean ± standard deviation over seeds" if len(comparison.seeds) > 1 else "Seed"
    sections = [f"{caption} {seeds}."]
    for score_name, title in SCORE_TITLES.items():
        if any(row[score_name] is not None for row in comparison.rows()):
            sections += [f"## {title}, %", _format_table(comparison, score_name)]
    if failures := comparison.failures:
        lines = (
            f"{cell.defence} under {AttackSetting.from_cell(cell)}, seed {cell.seed}: {reason}"
            for cell, reason in failures.items()
        )
        sections += ["## Failed cells", "\n".join(f"- {_escape_markdown(line)}" for line in lines)]
    return "\n\n".join(sections) + "\n"


def format_csv(comparison: Comparison) -> str:
    rows, buffer = comparison.rows(), io.StringIO()
    writer = csv.writer(buffer, lineterminator="\n")
    writer.writerow(rows[0])
    writer.writerows(map(escape_csv_formula, row.values()) for row in rows)
    return buffer.getvalue()


def _format_table(comparison: Comparison, score_name: str) -> str:
    header = ["Attack", *map(_escape_markdown, comparison.defences)]
    rows = [
        [_escape_markdown(str(setting))]
        + [_format_score(comparison, name, setting, score_name) for name in comparison.defences]
        for setting in comparison.attack_settings
    ]
    widths = [max(4, *map(len, column)) for column in zip(header, *rows, strict=True)]
    separator = ["-" * widths[0], *(":".rjust(width, "-") for width in widths[1:])]
    return "\n".join(_format_row(row, widths) for row in [header, separator, *rows])


def _format_row(row: Sequence[str], widths: Sequence[int]) -> str:
    padded = [row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]
    return f"| {' | '.join(padded)} |"


def _format_score(
    comparison: Comparison, defence: str, setting: AttackSetting, score_name: str
) -> str:
    results = comparison.get_results(defence, setting)
    scores = [result.scores[score_name] for result in results]
    percentages = [100 * score for score in scores if score is not None]
    if not percentages:
        return "–" if results else "failed"
    failed_count = len(comparison.seeds) - len(results)
    deviation = f" ± {stdev(percentages):.1f}" if len(percentages) > 1 else ""
    failures = f" ({failed_count} failed)" if failed_count else ""
    return f"{fmean(percentages):.1f}{deviation}{failures}"


def _escape_markdown(text: str) -> str:
    """Prevent a file name or an error message from being read as a table, a link or HTML."""
    return re.sub(r"[\\`*_\[\]<>|&~$]", r"\\\g<0>", sanitise_text(text, 1000))
