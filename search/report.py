"""The table and plot of all candidates."""

import csv
import io
from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from uavkernels.files import replacing, write_atomically
from uavkernels.search.evolution import Candidate, ranked

TABLE_FILE, PLOT_FILE = "candidates.csv", "candidates.png"


def write_report(folder: Path, candidates: Sequence[Candidate]) -> None:
    text = io.StringIO()
    writer = csv.DictWriter(text, list(Candidate.model_fields))
    writer.writeheader()
    writer.writerows(candidate.model_dump() for candidate in candidates)
    write_atomically(folder / TABLE_FILE, text.getvalue().encode())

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
    with replacing(folder / PLOT_FILE) as file:
        figure.savefig(file, dpi=110, format="png")
