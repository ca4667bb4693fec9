"""The colours, markers and layout that all plots share."""

import math
from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure

# Okabe and Ito's palette, which is distinguishable with all common forms of colour blindness.
BLUE, VERMILION = "#0072b2", "#d55e00"
COLOURS = (BLUE, VERMILION, "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
MARKERS = "osD^vPX*<>hpd"
LINE_STYLES = ("-", "--", "-.", ":")
MAX_COLUMN_COUNT = 3


def create_subplots(
    titles: Sequence[object], x_label: str, y_label: str
) -> tuple[Figure, list[Axes]]:
    """Create a figure with one subplot for each title."""
    column_count = 2 if len(titles) == 4 else min(len(titles), MAX_COLUMN_COUNT)
    row_count = math.ceil(len(titles) / column_count)
    size_inches = max(4 * column_count, 5.5), 3 * row_count + 0.5
    figure = Figure(size_inches, dpi=130, layout="constrained")
    for number, title in enumerate(map(str, titles), 1):
        axes = figure.add_subplot(row_count, column_count, number)
        # Keep the end of a long title: that is where the paths of two attack files differ.
        axes.set_title(title if len(title) < 40 else f"…{title[-38:]}", parse_math=False, size=11)
        axes.set(xlabel=x_label, ylabel=y_label)
        axes.grid(alpha=0.3)
        axes.spines[["top", "right"]].set_visible(False)
    return figure, figure.axes


def add_legend(figure: Figure) -> Figure:
    """Add one legend below all subplots, with each label once. Returns `figure`."""
    lines = {str(line.get_label()): line for axes in figure.axes for line in axes.get_lines()}
    column_count = 2 * min(len(figure.axes), MAX_COLUMN_COUNT)
    figure.legend(
        lines.values(), lines, loc="outside lower center", ncols=column_count, frameon=False
    )
    return figure
