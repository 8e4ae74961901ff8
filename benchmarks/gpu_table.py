"""Prints the tables of docs/gpu.md from the GPU benchmarks' JSON file."""

import json
import sys
from collections import defaultdict
from pathlib import Path

RIVALS = ("eager", "compiled")


def best_times(benchmarks, seconds):
    """By direction, case and rival, on the faster layout."""
    times = defaultdict(lambda: defaultdict(dict))
    for benchmark in benchmarks:
        about = benchmark["extra_info"]
        row, rival = times[about["direction"]][about["case"]], about["rival"]
        row[rival] = min(row.get(rival, float("inf")), seconds(benchmark))
    return times


def print_table(title, rows, unit):
    columns = list(dict.fromkeys(name for row in rows.values() for name in row))
    ours = [name for name in columns if name not in RIVALS]
    columns = [*ours, *(name for name in columns if name in RIVALS)]
    compared = columns != ours
    lines = [[title, *columns, *(["speed-up"] if compared else [])]]
    lines.append(["---"] * len(lines[0]))
    for case, row in rows.items():
        lines.append(
            [case, *(f"{unit * row[name]:,.0f}" if name in row else "" for name in columns)]
        )
        if compared:
            own, rival = (min(row[n] for n in names if n in row) for names in (ours, RIVALS))
            lines[-1].append(f"{rival / own:.1f}\N{MULTIPLICATION SIGN}")
    print(*(f"| {' | '.join(line)} |" for line in lines), sep="\n", end="\n\n")


def main():
    benchmarks = json.loads(Path(sys.argv[1]).read_text())["benchmarks"]
    for direction, rows in best_times(benchmarks, lambda b: b["stats"]["median"]).items():
        print_table(f"{direction.replace('_', ' ')}, µs", rows, 1e6)
    launched = [b for b in benchmarks if "wall_seconds" in b["extra_info"]]
    for direction, rows in best_times(launched, lambda b: b["extra_info"]["wall_seconds"]).items():
        print_table(f"{direction.replace('_', ' ')}, launched from Python, µs", rows, 1e6)


if __name__ == "__main__":
    main()
