"""Compares runs, as users call it."""

import json
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from uavkernels.errors import InputError
from uavkernels.experiments.groups import RunGroup, as_one_line, group_runs, varying_options
from uavkernels.experiments.run_file import RUN_FILE
from uavkernels.experiments.runs import StoredRun, UnfinishedError, read_run
from uavkernels.files import write_atomically

TABLE_FILE, PLOT_FILE = "comparison.json", "comparison.png"
MOST_LISTED_OPTIONS = 8


@dataclass(frozen=True)
class RunComparison:
    """Holds what `compare` found.

    Attributes:
        groups: The table's rows.
        notes: What a reader must know: which runs were left out, and what is not alike.
    """

    groups: list[RunGroup]
    notes: list[str]

    def to_json(self) -> str:
        """Return all of it as the text of `comparison.json`."""
        return json.dumps(asdict(self), indent=1, default=str)


def compare(
    runs: str | os.PathLike[str] | Iterable[str | os.PathLike[str]],
    out: str | os.PathLike[str] | None = None,
) -> RunComparison:
    """Give the mean and spread of the scores of runs that differ only by seed.

    Args:
        runs: The runs' folders. Each group is named by how it differs from the first.
        out: A folder for `comparison.png` and `comparison.json`. By default nothing is written.

    Returns:
        The groups of finished runs, and notes on them and on the runs that were left out.
    """
    stored, notes = [], []
    for folder in _folders([runs] if isinstance(runs, (str, os.PathLike)) else runs):
        try:
            stored.append(read_run(folder))
        except UnfinishedError as reason:
            notes.append(as_one_line(f"{folder} is left out: {reason}"))
    if not stored:
        raise InputError("; ".join(["there is no finished run to compare", *notes]))
    groups = group_runs(stored)
    comparison = RunComparison(groups, [*notes, *_caveats(groups, stored)])
    if out is not None:
        from uavkernels.experiments.plot import save_plot  # Here, as matplotlib is slow to import.

        Path(out).mkdir(parents=True, exist_ok=True)
        write_atomically(Path(out, TABLE_FILE), comparison.to_json().encode())
        save_plot(groups, Path(out, PLOT_FILE))
    return comparison


def _folders(paths: Iterable[str | os.PathLike[str]]) -> list[Path]:
    """A run that is named twice counts once."""
    folders: dict[Path, Path] = {}
    for path in map(Path, paths):
        if not path.exists():
            raise InputError(f"{path}: there is no such run")
        folder = path.parent if path.name == RUN_FILE else path
        folders.setdefault(folder.resolve(), folder)
    return list(folders.values())


def _caveats(groups: Sequence[RunGroup], stored: Sequence[StoredRun]) -> Iterator[str]:
    if len({group.data for group in groups}) > 1:
        yield "the rows are on different data, and their scores may not be comparable"
    if any(own.is_divided for own in stored) and len({own.run.seed for own in stored}) > 1:
        yield "a set has no val split, so each seed is scored on other images"
    records = [own.file.record for own in stored]
    if len({record and record.environment.source for record in records}) > 1:
        versions = {record.environment.version if record else "unstated" for record in records}
        listed = as_one_line(", ".join(sorted(versions)))
        yield f"the runs are not all from the same code of uavkernels (versions: {listed})"
    if unnamed := _unnamed_differences(groups):
        listed = as_one_line(", ".join(unnamed[:MOST_LISTED_OPTIONS]))
        more = len(unnamed) - MOST_LISTED_OPTIONS
        yield f"the models also differ in {listed}" + (f" and {more} more" if more > 0 else "")
    for group in groups:
        row = as_one_line(f"in the row of {group.runs[0].folder}")
        if len({run.seed for run in group.runs}) < len(group.runs):
            yield f"{row}, a seed occurs twice, which makes the spread look smaller"
        if any(run.start_ap is not None and run.ap < run.start_ap for run in group.runs):
            yield f"{row}, a run scored below its starting weights"


def _unnamed_differences(groups: Sequence[RunGroup]) -> list[str]:
    """Return the options in which the first groups of different models differ."""
    firsts: dict[object, RunGroup] = {}
    for group in groups:
        firsts.setdefault(group.options.get("model"), group)
    names = varying_options([group.options for group in firsts.values()])
    return [name for name in names if name != "model"]
