"""The precision-recall plot and the confusion matrix."""

from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from uavkernels.metrics.comparison import Comparison
from uavkernels.metrics.scores import Scores, curve, outcomes_by_class

CURVES_FILE, CONFUSION_FILE = "precision-recall.png", "confusion.png"
MOST_CLASSES = 20  # Those with the most objects are shown.


def save_plots(comparison: Comparison, scores: Scores, folder: Path) -> None:
    title = f"{scores.protocol} protocol, split {scores.split}, IoU 0.5"
    # Names are the user's text, never a formula.
    with matplotlib.rc_context({"text.parse_math": False, "savefig.dpi": 120}):
        _curves(comparison, scores, title).savefig(folder / CURVES_FILE)
        _confusion(comparison, scores, title).savefig(folder / CONFUSION_FILE)


def _commonest(counts: np.ndarray) -> np.ndarray:
    return np.sort(np.argsort(-counts, kind="stable")[: min(MOST_CLASSES, (counts > 0).sum())])


def _curves(comparison: Comparison, scores: Scores, title: str) -> Figure:
    figure = Figure(figsize=(8, 5), layout="constrained")
    axes = figure.subplots()
    outcomes = outcomes_by_class(comparison, comparison.outcomes()[0])
    for place, label in enumerate(_commonest(np.array([row.objects for row in scores.classes]))):
        row = scores.classes[label]
        recall, precision = curve(outcomes[label], row.objects)
        axes.step(
            [0, *recall, recall.max(initial=0)],
            [precision.max(initial=0), *precision, 0],
            linestyle="--" if place >= 10 else "-",  # The colours repeat after ten.
            label=f"{row.ap50:.3f} {row.name[:30]}",
        )
    best = f"best F1 {scores.f1:.3f}, at {scores.threshold:.2f}"
    axes.plot(scores.recall or 0, scores.precision or 0, "k*", markersize=11, label=best)
    axes.set(title=title, xlabel="recall", ylabel="precision", xlim=(0, 1.01), ylim=(0, 1.02))
    axes.grid(alpha=0.3)
    figure.legend(title="AP50", loc="outside right upper", fontsize="small")
    return figure


def _confusion(comparison: Comparison, scores: Scores, title: str) -> Figure:
    matrix = comparison.confusion(scores.threshold)
    shown = _commonest((matrix.sum(0) + matrix.sum(1))[:-1])
    names = [scores.classes[label].name[:30] for label in shown]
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
