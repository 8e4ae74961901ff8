"""The folder that a run leaves: its settings, metrics log and curves."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from uavkernels.errors import InputError
from uavkernels.files import write_atomically

WEIGHTS_FILE, SETTINGS_FILE = "best.safetensors", "run.json"
METRICS_FILE, CURVES_FILE = "metrics.jsonl", "curves.png"


class RunRecord:
    def __init__(self, folder: Path) -> None:
        for name in (WEIGHTS_FILE, SETTINGS_FILE, METRICS_FILE, CURVES_FILE):
            if (folder / name).exists():
                raise InputError(f"{folder / name} is from an earlier run; choose another folder")
        folder.mkdir(parents=True, exist_ok=True)
        self.folder = folder
        self._settings: dict[str, Any] = {}
        self._rows: list[Mapping[str, float]] = []

    def update_settings(self, **settings: Any) -> None:
        self._settings |= settings
        write_atomically(self.folder / SETTINGS_FILE, json.dumps(self._settings, indent=2).encode())

    def log(self, row: Mapping[str, float]) -> None:
        self._rows.append(row)
        with (self.folder / METRICS_FILE).open("a", encoding="utf-8") as file:
            print(json.dumps(row), file=file)

    def plot(self) -> None:
        figure = Figure(figsize=(10, 3.6), layout="constrained")
        panels = {
            "training loss": {f"loss_{name}": name for name in ("class", "l1", "overlap")},
            "validation": {"ap50": "AP50", "ap": "AP"},
        }
        for axes, (title, curves) in zip(
            figure.subplots(1, 2, sharex=True), panels.items(), strict=True
        ):
            for key, label in curves.items():
                rows = [row for row in self._rows if key in row]
                steps, values = [row["step"] for row in rows], [row[key] for row in rows]
                axes.plot(steps, values, label=label, marker="o" if len(rows) < 20 else None)
            axes.set(title=title, xlabel="step", ylim=(0, None))
            axes.grid(alpha=0.3)
            axes.legend()
        figure.savefig(self.folder / CURVES_FILE, dpi=110)
