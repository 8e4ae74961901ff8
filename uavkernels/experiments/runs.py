"""Reads one run's folder."""

import json
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from uavkernels.data.division import Division
from uavkernels.data.formats.text import read_lines
from uavkernels.errors import InputError
from uavkernels.experiments.run_file import METRICS_FILE, RUN_FILE, RunFile, with_implied
from uavkernels.settings import first_problem


@dataclass(frozen=True)
class Run:
    """Holds the outcome of one run.

    Attributes:
        folder: Where it lies.
        seed: Its seed.
        steps: The number of steps that it took.
        minutes: The time that it took.
        ap: The best val AP that training reached.
        ap50: The AP50 of those weights.
        start_ap: The val AP of its starting weights, if it scored them.
        curve: The step and the AP of each validation.
    """

    folder: Path
    seed: int
    steps: int
    minutes: float
    ap: float
    ap50: float
    start_ap: float | None
    curve: tuple[tuple[int, float], ...]


@dataclass(frozen=True)
class StoredRun:
    """A run's outcome, with all that decides which others it may be averaged with."""

    run: Run
    file: RunFile
    data_key: int | None  # Equal on the same data, whatever the seed and the release.
    is_divided: bool  # Whether its seed chose the val images.

    def options(self) -> dict[str, Any]:
        """Return all that the user chose, but for the seed and the data."""
        file, record = self.file, self.file.record
        arguments = file.model_dump(include={"model", "ranks", "pretrained", "minutes"})
        options = with_implied(file.options) | arguments
        if file.minutes is not None:
            options["epochs"] = None
        options["search"] = True if file.is_from_a_search else None
        options["stopped_by_callback"] = record is not None and record.stopped_by == "callback"
        return options


class UnfinishedError(Exception):
    """The folder holds no finished run. The message says what it holds."""


class _LogRow(BaseModel, allow_inf_nan=False):
    step: int
    seconds: float
    ap: float | None = None
    ap50: float = 0.0


def read_run(folder: Path) -> StoredRun:
    """Return a finished run. Raise UnfinishedError for any other folder."""
    if not (folder / METRICS_FILE).is_file():
        raise UnfinishedError(f"it is no run, as it has no {METRICS_FILE}")
    if not (folder / RUN_FILE).is_file():
        raise UnfinishedError(f"it has no {RUN_FILE}")
    file, log = RunFile.read(folder / RUN_FILE), _read_log(folder / METRICS_FILE)
    done = log[-1].step if log else 0
    end = (file.record and file.record.stopped_at) or file.steps
    if done != end:
        raise UnfinishedError(f"it is unfinished, at step {done}" + (f" of {end}" if end else ""))
    if log[-1].ap is None:
        raise UnfinishedError("its last step has no score")

    scored = {row.step: (row.ap, row.ap50) for row in log if row.ap is not None}
    curve = tuple((step, ap) for step, (ap, _) in scored.items())
    start_ap = scored.pop(0)[0] if 0 in scored else None
    # Of equal scores, a run keeps the later weights.
    ap, ap50 = scored[max(scored, key=lambda step: (scored[step][0], step))]
    run = Run(folder, file.seed, done, log[-1].seconds / 60, ap, ap50, start_ap, curve)

    division = Division.beside(folder / RUN_FILE)
    # `evaluate` may have left a division here too, which names no images.
    if division is None or not division.val:
        return StoredRun(run, file, file.labels_checksum, is_divided=False)
    names = json.dumps(sorted(division.train + division.val))
    return StoredRun(run, file, zlib.crc32(names.encode()), is_divided=True)


def _read_log(path: Path) -> list[_LogRow]:
    lines, rows = list(read_lines(path)), []
    for number, line in lines:
        try:
            rows.append(_LogRow.model_validate_json(line))
        except ValidationError as error:
            if number != lines[-1][0]:  # A kill may have cut the last line.
                raise InputError(f"{path}, line {number}: {first_problem(error)}") from None
    return rows
