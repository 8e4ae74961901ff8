"""The folder that a run leaves: its settings, metrics log and curves."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from matplotlib.figure import Figure
from pydantic import AfterValidator

from uavkernels.errors import InputError
from uavkernels.files import write_atomically

WEIGHTS_FILE, CHECKPOINT_FILE = "best.safetensors", "checkpoint.safetensors"
SETTINGS_FILE, METRICS_FILE, CURVES_FILE = "run.json", "metrics.jsonl", "curves.png"

Row = dict[str, int | float]
# In format version 1, a run that names no precision is in float32.
SavedSettings = Annotated[
    dict[str, Any], AfterValidator(lambda settings: {"precision": "float32"} | settings)
]


def refuse_to_overwrite(folder: Path, resume: bool, state_file: str = CHECKPOINT_FILE) -> None:
    """A run may start where there are no weights, and resume where there is its saved state."""
    if resume and (folder / state_file).exists():
        return
    for name in (state_file, WEIGHTS_FILE, CHECKPOINT_FILE):
        if (folder / name).exists():
            advice = "resume it, or choose" if name == state_file else "choose"
            raise InputError(f"{folder / name} is from an earlier run; {advice} another folder")


def check_same_settings(path: Path, saved: Mapping[str, Any], settings: Mapping[str, Any]) -> None:
    for name, value in json.loads(json.dumps(settings)).items():
        if saved.get(name) != value:
            raise InputError(
                f"{path} was saved with {name} {saved.get(name)}, not {value}; "
                "resume with the same settings"
            )


class RunRecord:
    def __init__(self, folder: Path, rows: list[Row]) -> None:
        """`rows` replace the log, which may run past the checkpoint that they come from."""
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.rows = folder, list(rows)
        lines = "".join(f"{json.dumps(row)}\n" for row in rows)
        write_atomically(folder / METRICS_FILE, lines.encode())

    def save_settings(self, settings: Mapping[str, Any]) -> None:
        write_atomically(self.folder / SETTINGS_FILE, json.dumps(settings, indent=2).encode())

    def log(self, row: Row) -> None:
        self.rows.append(row)
        with (self.folder / METRICS_FILE).open("a", encoding="utf-8") as file:
            print(json.dumps(row), file=file)

    def plot(self) -> None:
        figure = Figure(figsize=(10, 3.6), layout="constrained")
        losses = {key: key[5:] for row in self.rows for key in row if key.startswith("loss_")}
        panels = {"training loss": losses, "validation": {"ap50": "AP50", "ap": "AP"}}
        for axes, (title, curves) in zip(
            figure.subplots(1, 2, sharex=True), panels.items(), strict=True
        ):
            for key, label in curves.items():
                rows = [row for row in self.rows if key in row]
                steps, values = [row["step"] for row in rows], [row[key] for row in rows]
                axes.plot(steps, values, label=label, marker="o" if len(rows) < 20 else None)
            axes.set(title=title, xlabel="step", ylim=(0, None if curves is losses else 1))
            axes.grid(alpha=0.3)
            axes.legend()
        figure.savefig(self.folder / CURVES_FILE, dpi=110)
