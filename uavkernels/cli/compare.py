"""`uavkernels compare`. It needs no torch."""

import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument

from uavkernels.cli.arguments import AsJson, Out
from uavkernels.cli.printing import console, say, table
from uavkernels.files import unused_folder

if TYPE_CHECKING:
    from uavkernels.experiments import RunGroup, Spread

_NO_VALUE = "-"
_LONGEST_NAME = 36  # A longer one takes several lines.


def compare(
    runs: Annotated[list[Path], Argument(help="The runs' folders. Put the baseline first.")],
    out: Out = None,
    as_json: AsJson = False,
) -> None:
    """Give one table and plot of several runs, with the mean and spread over seeds."""
    from uavkernels.experiments import comparing

    out = out or unused_folder(Path("runs", "comparison"))
    comparison = comparing.compare(runs, out)
    if as_json:
        print(comparison.to_json())
        return
    _print_table(comparison.groups)
    say("scores are each run's best on its val split: the mean ± the standard deviation")
    if len(comparison.groups) > 2:
        say("a row has the options of its model's first row, unless its name says otherwise")
    for note in comparison.notes:
        say(f"note: {note}")
    say(f"plot: {out / comparing.PLOT_FILE}")


def _print_table(groups: Sequence["RunGroup"]) -> None:
    cells = [_cells(group) for group in groups]
    columns = [name for name in cells[0] if any(row[name] != _NO_VALUE for row in cells)]
    if len({group.data for group in groups}) == 1:
        columns.remove("data")
    rows = table(*columns, text_columns=columns.index("seeds"))
    for row in cells:
        rows.add_row(*(row[name] for name in columns))
    rows.columns[columns.index("runs")].max_width = _LONGEST_NAME
    # A narrow terminal would squeeze the names to a letter a line, so the table may overrun it.
    rows.width = console.measure(rows, options=console.options.update_width(1000)).maximum
    console.print(rows, crop=False)


def _cells(group: "RunGroup") -> dict[str, str]:
    return {
        "data": group.data,
        "runs": group.name,
        "seeds": str(len(group.runs)),
        "AP": _score(group.ap),
        "AP50": _score(group.ap50),
        "start AP": _score(group.start_ap),
        "parameters": _NO_VALUE if group.parameters is None else f"{group.parameters:,}",
        "steps": f"{statistics.fmean(run.steps for run in group.runs):,.0f}",
        "minutes": f"{statistics.fmean(run.minutes for run in group.runs):.1f}",
    }


def _score(spread: "Spread | None") -> str:
    if spread is None:
        return _NO_VALUE
    if spread.deviation is None:
        return f"{spread.mean:.3f}"
    return f"{spread.mean:.3f} ± {spread.deviation:.3f}"
