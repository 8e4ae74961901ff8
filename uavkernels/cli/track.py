"""`uavkernels track`. With an ONNX file it runs where torch is not installed."""

import sys
import time
from collections import Counter, deque
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.live import Live
from rich.text import Text
from typer import Argument, Option

from uavkernels.cli.arguments import (
    WEIGHTS_HELP,
    BatchSize,
    Device,
    Precision,
    Scale,
    Tile,
    split_class_names,
    split_names,
)
from uavkernels.cli.printing import say
from uavkernels.errors import InputError
from uavkernels.interruption import unwinding_on_signals
from uavkernels.progress import notices

if TYPE_CHECKING:
    from uavkernels.runtime import Result, TrackedResult

_RATE_FRAMES = 60  # The frame rate that is shown is that of the last so many frames.


def track(
    context: typer.Context,
    source: Annotated[
        str,
        Argument(help="A video, folder or quoted pattern, an RTSP or HTTP URL, or /dev/video0."),
    ],
    out: Annotated[Path, Option(help="The folder that the results are added to.")],
    weights: Annotated[str, Option(help=WEIGHTS_HELP)] = "starter",
    save: Annotated[
        str, Option(help="Any of jsonl, pictures, mot and events, with commas between.")
    ] = "jsonl,pictures,events",
    threshold: Annotated[
        float | None,
        Option(
            help="The score that alerts are measured against. By default the one in the weights."
        ),
    ] = None,
    classes: Annotated[
        str | None, Option(help="Report only the classes of these names, with commas between.")
    ] = None,
    sweep: Annotated[
        float,
        Option(help="Seconds within which a new object is seen. 0 scans every frame whole."),
    ] = 0.5,
    fps: Annotated[float, Option(help="The frames a second of a folder of images.")] = 30.0,
    duration: Annotated[
        float | None, Option(help="Stop after this many seconds of each source.")
    ] = None,
    reconnect: Annotated[
        float | None,
        Option(help="Give up after a break of this many seconds. By default never."),
    ] = None,
    scale: Scale = None,
    tile: Tile = None,
    device: Device = None,
    precision: Precision = "float32",
    batch_size: BatchSize = None,
) -> None:
    """Follow objects through a video or stream, with one identity and one alert for each."""
    from uavkernels.data.clips import list_clips
    from uavkernels.runtime import Detector
    from uavkernels.runtime.onnx_runner import is_onnx
    from uavkernels.runtime.prediction import choose_writers
    from uavkernels.runtime.tracking.to_folder import track_to_folder
    from uavkernels.runtime.writers import TRACK_WRITERS

    if context.args:  # Typer's own message would show them, with their passwords.
        raise InputError("track takes one source; put a pattern in quotes")
    formats = choose_writers(TRACK_WRITERS, split_names(save), "each format of --save")
    clips = list_clips(source, fps, duration, reconnect)
    kind: type[Detector] = Detector
    if not is_onnx(weights):
        from uavkernels import models

        kind = models.Detector
    detector = kind.load(
        weights, device, precision=precision, batch_size=batch_size, scale=scale, tile=tile
    )
    names = None if classes is None else split_class_names(classes, detector.class_names)

    status = _Status(names_sources=len(clips) > 1, is_live=clips[0].address is not None)
    line = Live(status, console=notices(True), transient=True, redirect_stdout=sys.stdout.isatty())
    try:
        with unwinding_on_signals(), line:
            track_to_folder(
                detector,
                clips,
                out,
                formats,
                status.add,
                threshold=threshold,
                sweep=sweep,
                classes=names,
            )
    finally:  # Ctrl-C is the usual end of a live source.
        if status.frames > 0:
            say(f"{status.summary()}; results in {out}")
    if status.errors:
        raise typer.Exit(1)


class _Status:
    """Prints each event and error, and is the line that shows how the run is going."""

    def __init__(self, names_sources: bool, is_live: bool) -> None:
        self.frames = self.errors = 0
        self._names_sources, self._is_live = names_sources, is_live
        self._alerts: Counter[str] = Counter()
        self._last: TrackedResult | None = None
        self._start, self._times = 0.0, deque[float](maxlen=_RATE_FRAMES)

    def add(self, result: "Result | InputError") -> None:
        from uavkernels.runtime import TrackedResult

        if not isinstance(result, TrackedResult):
            print(f"error: {result}", file=sys.stderr)
            self.errors += 1
            return
        self._times.append(time.perf_counter())
        self._start = self._start or self._times[0]
        self.frames, self._last = self.frames + 1, result
        place = f"{result.source}, " if self._names_sources else ""
        for event in result.events:
            found = event.detection
            line = f"{place}{result.seconds:.2f} s: {found.label} #{found.track_id} {event.event}"
            print(line, flush=True)  # Unlike `say`, this is put above the status line.
            if event.event == "confirmed":
                self._alerts[found.label] += 1

    def summary(self) -> str:
        alerts = ", ".join(f"{count} {label}" for label, count in self._alerts.most_common())
        text = f"confirmed {alerts or 'nothing'} in {self.frames} frame{'s' * (self.frames > 1)}"
        if self.frames > 1:
            text += f", at {(self.frames - 1) / (self._times[-1] - self._start):.1f} a second"
        return text + self._dropped()

    def __rich__(self) -> Text:
        if self._last is None:
            return Text("starting")
        rate = (len(self._times) - 1) / (time.perf_counter() - self._times[0])
        return Text(
            f"{self._last.seconds:.1f} s, {rate:.1f} frames a second, "
            f"{len(self._last.detections)} in view, {self._alerts.total()} confirmed"
            + self._dropped()
        )

    def _dropped(self) -> str:
        if not self._is_live or self._last is None:
            return ""
        return f", {self._last.frame + 1 - self.frames} frames dropped"
