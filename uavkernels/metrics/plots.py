"""The precision-recall plot and the confusion matrix."""

from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.font_manager import FontEntry, fontManager

from uavkernels.data.fonts import DEFAULT_FONT, drawable_name, split_by_font
from uavkernels.files import replacing
from uavkernels.metrics.comparison import Comparison
from uavkernels.metrics.scores import Scores, curve, outcomes_by_class

CURVES_FILE, CONFUSION_FILE = "precision-recall.png", "confusion.png"
MOST_CLASSES = 20  # Those with the most objects are shown.
_LONGEST_NAME = 30


def save_plots(comparison: Comparison, scores: Scores, folder: Path) -> None:
    """Write the precision-recall plot and the confusion matrix, each whole or not at all.

    Args:
        comparison: The detections, matched with the labels.
        scores: What they scored.
        folder: Where `precision-recall.png` and `confusion.png` go.
    """
    rule = "" if comparison.protocol.hits_by_centre else ", IoU 0.5"
    title_runs = split_by_font(f"{scores.protocol} protocol, split {scores.split}{rule}")
    title = "".join(run.text for run in title_runs)
    names = [drawable_name(row.name[:_LONGEST_NAME], row.id) for row in scores.classes]
    families = font_families([title, *names])
    # Names are the user's text, never a formula.
    with matplotlib.rc_context({"text.parse_math": False, "font.family": families}):
        for file, plot in ((CURVES_FILE, _curves), (CONFUSION_FILE, _confusion)):
            with replacing(folder / file) as picture:
                plot(comparison, scores, title, names).savefig(picture, format="png", dpi=120)


def font_families(texts: list[str]) -> list[str]:
    """Name the fonts that these texts need. Matplotlib tries them in turn for each character."""
    files = dict.fromkeys([DEFAULT_FONT, *(run.font for run in split_by_font("".join(texts)))])
    families = []
    for file in files:
        # Its own list of fonts lacks those installed since it was made. Under a name of our own,
        # the font is neither mistaken for another of its family nor refused for its weight.
        entry = FontEntry(fname=file, name=f"uavkernels {file}", weight=400, size="scalable")
        if entry not in fontManager.ttflist:
            fontManager.ttflist.append(entry)
        families.append(entry.name)
    return families


def _commonest(counts: np.ndarray) -> np.ndarray:
    return np.sort(np.argsort(-counts, kind="stable")[: min(MOST_CLASSES, (counts > 0).sum())])


def _curves(comparison: Comparison, scores: Scores, title: str, names: list[str]) -> Figure:
    figure = Figure(figsize=(8, 5), layout="constrained")
    axes = figure.subplots()
    by_centre = comparison.protocol.hits_by_centre
    outcomes = outcomes_by_class(comparison, comparison.outcomes()[0])
    for place, label in enumerate(_commonest(np.array([row.objects for row in scores.classes]))):
        row = scores.classes[label]
        recall, precision = curve(outcomes[label], row.objects)
        axes.step(
            [0, *recall, recall.max(initial=0)],
            [precision.max(initial=0), *precision, 0],
            linestyle="--" if place >= 10 else "-",  # The colours repeat after ten.
            label=f"{row.ap if by_centre else row.ap50:.3f} {names[label]}",
        )
    best = f"best F1 {scores.f1:.3f}, at {scores.threshold:.2f}"
    axes.plot(scores.recall or 0, scores.precision or 0, "k*", markersize=11, label=best)
    axes.set(title=title, xlabel="recall", ylabel="precision", xlim=(0, 1.01), ylim=(0, 1.02))
    axes.grid(alpha=0.3)
    figure.legend(title="AP" if by_centre else "AP50", loc="outside right upper", fontsize="small")
    return figure


def _confusion(comparison: Comparison, scores: Scores, title: str, names: list[str]) -> Figure:
    matrix = comparison.confusion(scores.threshold)
    shown = _commonest((matrix.sum(0) + matrix.sum(1))[:-1])
    names = [names[label] for label in shown]
    cells = np.ix_([*shown, -1], [*shown, -1])
    counts, shares = matrix[cells], (matrix / matrix.sum(1, keepdims=True).clip(1))[cells]

    side = 4.5 + 0.4 * len(shown)
    figure = Figure(figsize=(side + 0.5, side), layout="constrained")
    axes = figure.subplots()
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    for row, column in np.argwhere(counts):
        colour = "white" if shares[row, column] > 0.6 else "black"
        axes.text(column, row, counts[row, column], ha="center", va="center", color=colour)
    axes.set_xticks(range(len(counts)), [*names, "missed"], rotation=45, ha="right")
    axes.set_yticks(range(len(counts)), [*names, "background"])
    axes.set(title=f"{title}\nscores from {scores.threshold:.2f}", xlabel="detected", ylabel="true")
    return figure
