"""Draws a comparison: each group's scores, beside its runs' validations."""

import textwrap
from collections.abc import Sequence
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from uavkernels.data.fonts import split_by_font
from uavkernels.experiments.groups import RunGroup
from uavkernels.files import replacing
from uavkernels.metrics.plots import font_families

LINE_LENGTH, MOST_LINES = 40, 5  # Of a group's name.
MOST_INCHES = 100
_COLOURS = 10  # After these, the lines' style changes.
_STYLES = ("-", "--", ":", "-.")


def save_plot(groups: Sequence[RunGroup], path: Path) -> None:
    """Write the plot, whole or not at all."""
    names_data = len({group.data for group in groups}) > 1
    labels = [_label(f"{g.data}: {g.name}" if names_data else g.name) for g in groups]
    # Names are the user's text, never a formula.
    with (
        matplotlib.rc_context({"text.parse_math": False, "font.family": font_families(labels)}),
        replacing(path) as picture,
    ):
        _draw(groups, labels).savefig(picture, format="png", dpi=120)


def _label(name: str) -> str:
    drawable = "".join(run.text for run in split_by_font(name))
    return textwrap.fill(drawable, LINE_LENGTH, max_lines=MOST_LINES, break_on_hyphens=False)


def _draw(groups: Sequence[RunGroup], labels: list[str]) -> Figure:
    lines = 1 + max(label.count("\n") for label in labels)
    height = 1.2 + len(groups) * (0.2 + 0.16 * lines)
    figure = Figure(figsize=(12, min(max(4, height), MOST_INCHES)), layout="constrained")
    scores, curves = figure.subplots(1, 2)
    for row, group in enumerate(groups):
        colour, style = f"C{row % _COLOURS}", _STYLES[row // _COLOURS % len(_STYLES)]
        mean, deviation = group.ap.mean, group.ap.deviation
        scores.errorbar(mean, row, xerr=deviation, fmt="D", color=colour, capsize=4)
        for run in group.runs:
            scores.plot(run.ap, row, "o", color=colour, markersize=4, alpha=0.5)
            marker = "." if len(run.curve) < 20 else None
            steps, values = zip(*run.curve, strict=True)
            curves.plot(steps, values, color=colour, linestyle=style, marker=marker, alpha=0.8)
    scores.set_yticks(range(len(groups)), labels)
    scores.set(title="mean, standard deviation and each seed", xlabel="best val AP")
    scores.locator_params(axis="x", nbins=5)  # Long names leave the axis little room.
    scores.set_ylim(len(groups) - 0.5, -0.5)
    curves.set(title="each run's validations", xlabel="step", ylabel="val AP", xlim=(0, None))
    for axes in (scores, curves):
        axes.grid(alpha=0.3)
    return figure
