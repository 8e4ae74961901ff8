"""The tables and plots of all candidates, and of their front."""

import csv
import io
import math
from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from uavkernels.files import replacing, write_atomically
from uavkernels.search.evolution import Candidate, ranked
from uavkernels.search.state import FrontModel

TABLE_FILE, PLOT_FILE = "candidates.csv", "candidates.png"
FRONT_TABLE_FILE, FRONT_PLOT_FILE = "front.csv", "front.png"
LABEL_GAP = 0.04  # Of the front's longest latency. Numbers that lay any closer would overlap.


def write_report(folder: Path, candidates: Sequence[Candidate]) -> None:
    _write_table(folder / TABLE_FILE, candidates)
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    best = ranked(candidates)[0]
    costs = {
        "parameters (millions)": [candidate.parameters / 1e6 for candidate in (best, *candidates)],
        "latency (ms)": [candidate.latency_ms for candidate in (best, *candidates)],
    }
    for axes, (label, (of_best, *of_all)) in zip(panels, costs.items(), strict=True):
        dots = axes.scatter(
            of_all, [c.ap for c in candidates], c=[c.generation for c in candidates], s=18
        )
        axes.scatter(of_best, best.ap, s=140, facecolors="none", edgecolors="red", label="best")
        axes.set_xlabel(label)
        axes.grid(alpha=0.3)
    panels[0].set_ylabel("AP with inherited weights")
    panels[0].legend()
    figure.colorbar(dots, label="generation", ticks=MaxNLocator(integer=True))
    _save(figure, folder / PLOT_FILE)


def write_front(
    folder: Path, front: Sequence[FrontModel], candidates: Sequence[Candidate], reference_ms: float
) -> None:
    _write_table(folder / FRONT_TABLE_FILE, front)
    _save(draw_front(front, candidates, reference_ms), folder / FRONT_PLOT_FILE)


def draw_front(
    front: Sequence[FrontModel], candidates: Sequence[Candidate], reference_ms: float
) -> Figure:
    """Plot AP against latency, on the fitness images and on val. Numbers name the files."""
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    on_fitness, on_val = figure.subplots(1, 2, sharex=True)
    latencies = [model.latency_ms for model in front]
    on_fitness.scatter(
        [c.latency_ms for c in candidates], [c.ap for c in candidates], 12, "silver", label="others"
    )
    panels = [
        (on_fitness, "AP on the images that chose them", [model.ap for model in front]),
        (on_val, "AP on the val split", [model.val_ap for model in front]),
    ]
    for axes, label, aps in panels:
        axes.plot(latencies, aps, "o-", markersize=5, label="the front, with inherited weights")
        axes.axvline(reference_ms, color="grey", linestyle=":", label="the preset's latency")
        labelled_ms, gap = math.inf, LABEL_GAP * max(latencies)
        for model, ap in zip(reversed(front), reversed(aps), strict=True):
            if model.latency_ms < labelled_ms - gap:
                labelled_ms, number = model.latency_ms, Path(model.weights).stem
                axes.annotate(number, (labelled_ms, ap), (-14, 4), textcoords="offset points")
        axes.margins(y=0.08)
        axes.set(xlabel="milliseconds for a whole frame", ylabel=label)
        axes.grid(alpha=0.3)
    on_fitness.legend()
    return figure


def _write_table(path: Path, rows: Sequence[Candidate]) -> None:
    text = io.StringIO()
    writer = csv.DictWriter(text, list(type(rows[0]).model_fields))
    writer.writeheader()
    writer.writerows(row.model_dump() for row in rows)
    write_atomically(path, text.getvalue().encode())


def _save(figure: Figure, path: Path) -> None:
    with replacing(path) as file:
        figure.savefig(file, dpi=110, format="png")
