"""`python -m benchmarks.publish RESULTS...` rewrites the figures and chart in the docs.

Each argument is a JSON file of pytest-benchmark's, or a folder of them, as `make gpu-check` writes.
"""

import json
import re
import sys
from pathlib import Path

from matplotlib.figure import Figure

from .summary import ROW_TABLES, TIMES, model_tables, op_tables, row_table, short_name, sweep_tables

DOCS = Path(__file__).parents[1] / "docs"


def replace_block(page, name, text):
    """A part that the run did not measure stays as it is."""
    if text:
        start, end = f"<!-- {name} -->\n", "<!-- end -->"
        block = re.compile(f"(?s){start}.*?{end}")
        page.write_text(block.sub(lambda _: f"{start}{text}\n{end}", page.read_text(), 1))


def draw_chart(results, path):
    figure = Figure(figsize=(11, 6), layout="constrained")
    directions = ("forward", "with_backward")
    for axes, direction in zip(figure.subplots(1, 2, sharey=True), directions, strict=True):
        rows = [r for r in results if (r["area"], r["direction"]) == ("papers", direction)]
        for shift, rival in ((-0.2, "published"), (0.2, "best")):
            ratios = [row["seconds"][rival] / row["seconds"]["ours"] for row in rows]
            places, lengths = [i + shift for i in range(len(rows))], [r - 1 for r in ratios]
            bars = axes.barh(places, lengths, 0.4, left=1, label=f"over {rival}")
            axes.bar_label(bars, [f"{ratio:.1f}{TIMES}" for ratio in ratios], padding=2, size=7)
        axes.set_yticks(range(len(rows)), [f"{short_name(row)} {row['case']}" for row in rows])
        axes.set(title=direction.replace("_", " "), xscale="log", xlim=(0.5, 250))
        axes.set(xlabel="speed-up", ylim=(len(rows) - 0.5, -0.5))
        axes.axvline(1, color="black", linewidth=0.8)
    axes.legend(loc="center right")
    figure.savefig(path, dpi=100)


def read_results(paths):
    files = [file for p in paths for file in (sorted(p.glob("*.json")) if p.is_dir() else [p])]
    # A run that was cut off leaves an empty file.
    runs = [json.loads(file.read_text()) for file in files if file.stat().st_size]
    return [case["extra_info"] for run in runs for case in run["benchmarks"]]


def main():
    results = read_results(map(Path, sys.argv[1:]))
    if not results:
        sys.exit("there are no results there")
    if any(result.get("is_dry_run") for result in results):
        sys.exit("these are the results of a dry run, so the docs stay as they are")
    for name, page in ROW_TABLES.items():
        replace_block(DOCS / page, name, row_table(results, name))
    for page, is_cpu in (("benchmarks.md", True), ("gpu.md", False)):
        ours = [result for result in results if result.get("is_cpu") is is_cpu]
        replace_block(DOCS / page, "ops", op_tables(ours, areas=["papers"]))
        pages = {"prediction": page, "training": page, "patched": "patch.md", "plan": "plan.md"}
        pages |= {"array to boxes": "plan.md", "drop-in": "compat.md"}
        for task, place in pages.items():
            of_task = [result for result in ours if result.get("task", "").startswith(task)]
            replace_block(DOCS / place, task, model_tables(of_task))
    replace_block(DOCS / "benchmarks.md", "sweep", sweep_tables(results))
    if on_cpu := [result for result in results if result.get("backend") == "cpu"]:
        draw_chart(on_cpu, DOCS / "speed.png")


if __name__ == "__main__":
    main()
