"""What a run leaves for people to read: its settings, metrics log and curves."""

import io
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from uavkernels.experiments.run_file import METRICS_FILE, RUN_FILE
from uavkernels.files import write_atomically

CURVES_FILE, TENSORBOARD_FOLDER = "curves.png", "tensorboard"

Row = dict[str, int | float]


class RunRecord:
    def __init__(self, folder: Path, rows: list[Row], tensorboard: bool = False) -> None:
        """`rows` replace the log, which may run past the checkpoint that they come from."""
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.rows, self._board = folder, list(rows), None
        self._rewrite_log()
        if tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            first_new = int(rows[-1]["step"]) + 1 if rows else 0
            self._board = SummaryWriter(str(folder / TENSORBOARD_FOLDER), purge_step=first_new)

    def save_settings(self, settings: Mapping[str, Any]) -> None:
        write_atomically(self.folder / RUN_FILE, json.dumps(settings, indent=2).encode())

    def log(self, row: Row) -> None:
        self.rows.append(row)
        with (self.folder / METRICS_FILE).open("a", encoding="utf-8") as file:
            print(json.dumps(row), file=file)
        self._show({name: value for name, value in row.items() if name != "step"})

    def amend(self, values: Row) -> None:
        """Adds to the last row."""
        self.rows[-1] |= values
        self._rewrite_log()
        self._show(values)

    def close(self) -> None:
        if self._board is not None:
            self._board.close()

    def _rewrite_log(self) -> None:
        lines = "".join(f"{json.dumps(row)}\n" for row in self.rows)
        write_atomically(self.folder / METRICS_FILE, lines.encode())

    def _show(self, values: Row) -> None:
        if self._board is not None:
            for name, value in values.items():
                self._board.add_scalar(name.replace("loss_", "loss/"), value, self.rows[-1]["step"])
            self._board.flush()

    def plot(self) -> None:
        from matplotlib.figure import Figure  # Here, so that prediction does not wait for it.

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
        figure.savefig(picture := io.BytesIO(), dpi=110, format="png")
        write_atomically(self.folder / CURVES_FILE, picture.getvalue())
