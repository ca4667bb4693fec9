"""RAFL's Fig. 5 and Fig. 7 for any grid. Series differ in marker as well as in colour."""

from collections import Counter
from collections.abc import Sequence
from itertools import cycle

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from mecfl.experiments.cell_result import CellResult, UpdateRank
from mecfl.experiments.comparison import AttackSetting, Comparison
from mecfl.reporting.plot_style import (
    BLUE,
    COLOURS,
    LINE_STYLES,
    MARKERS,
    VERMILION,
    add_legend,
    create_subplots,
)


def plot_accuracy(comparison: Comparison) -> Figure | None:
    """Plot accuracy by round: a subplot per attack, a curve per defence, a band over the seeds.

    Returns None if every cell failed.
    """
    if len(comparison.failures) == len(comparison.outcomes):
        return None
    figure, subplots = create_subplots(comparison.attack_settings, "Round", "Test accuracy, %")
    for setting, axes in zip(comparison.attack_settings, subplots, strict=True):
        styles = zip(comparison.defences, cycle(COLOURS), cycle(MARKERS), cycle(LINE_STYLES))
        for defence, colour, marker, line_style in styles:
            if results := comparison.get_results(defence, setting):
                _draw_curve(axes, results, defence, colour, marker + line_style)
        axes.set_ylim(0, 100)
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
    return add_legend(figure)


def plot_ranks(comparison: Comparison) -> Figure | None:
    """Plot rank statistics: a subplot per attack, from its first cell that has them, if any."""
    ranks_by_setting: dict[AttackSetting, tuple[str, list[UpdateRank]]] = {}
    for cell, outcome in comparison.outcomes.items():
        if isinstance(outcome, CellResult) and outcome.ranks:
            setting = AttackSetting.from_cell(cell)
            ranks_by_setting.setdefault(setting, (cell.defence, outcome.ranks))
    if not ranks_by_setting:
        return None
    titles = [f"{setting} ({defence})" for setting, (defence, _) in ranks_by_setting.items()]
    figure, subplots = create_subplots(titles, "Rank mean", "Rank spread")
    for (_, ranks), axes in zip(ranks_by_setting.values(), subplots, strict=True):
        _draw_ranks(axes, [rank for rank in ranks if not rank.malicious], "honest", BLUE, "o")
        _draw_ranks(axes, [rank for rank in ranks if rank.malicious], "malicious", VERMILION, "^")
        axes.xaxis.set_major_locator(MaxNLocator(5))
    return add_legend(figure)


def _draw_curve(
    axes: Axes, results: Sequence[CellResult], label: str, colour: str, style: str
) -> None:
    rounds = sorted(set.intersection(*(set(result.curve) for result in results)))
    curves = 100 * np.array([[result.curve[number] for number in rounds] for result in results])
    marker_interval = max(1, len(rounds) // 8)
    mean_curve = curves.mean(axis=0)
    axes.plot(
        rounds, mean_curve, style, c=colour, label=label, markevery=marker_interval, mfc="none"
    )
    axes.fill_between(rounds, curves.min(axis=0), curves.max(axis=0), fc=colour, alpha=0.15)


def _draw_ranks(
    axes: Axes, ranks: Sequence[UpdateRank], label: str, colour: str, marker: str
) -> None:
    for accepted, verdict, fill in ((True, "accepted", "none"), (False, "rejected", colour)):
        matching = [rank for rank in ranks if rank.accepted == accepted]
        means, spreads = [rank.mean for rank in matching], [rank.spread for rank in matching]
        axes.plot(means, spreads, marker, c=colour, mfc=fill, label=f"{label}, {verdict}")
    # Colluding devices send identical updates, whose points coincide.
    for point, count in Counter((rank.mean, rank.spread) for rank in ranks).items():
        if count > 1:
            axes.annotate(f"×{count}", point, (5, 2), textcoords="offset points")
