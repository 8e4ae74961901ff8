"""`uavkernels predict`. With an ONNX file it runs where torch is not installed."""

import sys
from collections import Counter
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from uavkernels.cli.arguments import (
    WEIGHTS_HELP,
    Bands,
    BatchSize,
    Device,
    Precision,
    Scale,
    Tile,
    split_bands,
    split_class_names,
    split_names,
)
from uavkernels.cli.printing import say
from uavkernels.errors import InputError
from uavkernels.interruption import unwinding_on_signals
from uavkernels.progress import progress_bars

if TYPE_CHECKING:
    from rich.progress import Progress

    from uavkernels.runtime import Result
    from uavkernels.runtime.geo.summary import MapSummary


def predict(
    source: Annotated[
        Path, Argument(help="An image, raster, video, folder, or quoted glob pattern.")
    ],
    out: Annotated[Path, Option(help="The folder that the results are added to.")],
    weights: Annotated[str, Option(help=WEIGHTS_HELP)] = "starter",
    save: Annotated[
        str,
        Option(help="Any of jsonl, pictures, csv, geojson, coco and yolo, with commas between."),
    ] = "jsonl,pictures",
    threshold: Annotated[
        float | None, Option(help="The lowest score kept. By default the one in the weights.")
    ] = None,
    classes: Annotated[
        str | None, Option(help="Keep only the classes of these names, with commas between.")
    ] = None,
    zones: Annotated[
        Path | None, Option(help="A GeoJSON file of polygons, to count by in counts.csv.")
    ] = None,
    heatmap: Annotated[bool, Option("--heatmap", help="Also draw where the model looks.")] = False,
    submission: Annotated[
        str | None, Option(help="Also write visdrone's or dota's result files.")
    ] = None,
    bands: Bands = None,
    scale: Scale = None,
    tile: Tile = None,
    device: Device = None,
    precision: Precision = "float32",
    batch_size: BatchSize = None,
    cuda_graph: Annotated[
        bool | None, Option(help="Replay the network on a GPU, as is the default for weights.")
    ] = None,
    compile: Annotated[
        bool, Option("--compile", help="Use torch.compile, which repays a long run.")
    ] = False,
) -> None:
    """Detect objects, and save them as data or pictures."""
    from uavkernels import runtime
    from uavkernels.data.sources import is_large_raster, is_single_image, is_video, list_sources
    from uavkernels.runtime.geo.summary import MapSummary
    from uavkernels.runtime.onnx_runner import is_onnx
    from uavkernels.runtime.prediction import choose_writers, predict_to_folder
    from uavkernels.runtime.writers import WRITERS, CsvWriter, PictureWriter
    from uavkernels.runtime.writers.submission import SUBMISSION_WRITERS

    saved, polygons = split_names(save), None
    if zones is not None:
        from uavkernels.runtime.geo.zones import Zones

        saved, polygons = [*saved, "csv"], Zones(zones)
    is_survey = "geojson" in saved or zones is not None
    writers = WRITERS | {"csv": partial(CsvWriter, zones=polygons, is_survey=is_survey)}
    formats = choose_writers(writers, saved, "each format of --save")
    on_map = MapSummary(needs_positions=is_survey) if is_survey or "csv" in saved else None
    if submission is not None:
        formats += choose_writers(SUBMISSION_WRITERS, [submission], "submission")
    chosen_bands = split_bands(bands)
    sources = list_sources(source)
    if is_onnx(weights):
        if heatmap or compile:
            purpose = "a heatmap" if heatmap else "compiling"
            raise InputError(f"{purpose} needs the weights that {weights} was exported from")
        detector = runtime.Detector.load(
            weights,
            device,
            precision=precision,
            cuda_graph=bool(cuda_graph),
            batch_size=batch_size,
            scale=scale,
            tile=tile,
        )
    else:
        from uavkernels import models

        # One picture would not repay a plan.
        is_small = is_single_image(source) and not is_large_raster(source)
        with_model = models.Detector.load(
            weights,
            device,
            runner="torch" if is_small else None,
            precision=precision,
            cuda_graph=cuda_graph,
            compile=compile,
            batch_size=batch_size,
            scale=scale,
            tile=tile,
        )
        detector = with_model
        if heatmap:
            formats.append(partial(PictureWriter, kind="heatmap", backdrop=with_model.heatmap_of))
    names = None if classes is None else split_class_names(classes, detector.class_names)

    with unwinding_on_signals(), progress_bars(True) as bars:
        tally = _Tally(bars, len(sources.paths), any(map(is_video, sources.paths)), on_map)
        predict_to_folder(
            detector,
            sources,
            out,
            formats,
            tally.add,
            threshold=threshold,
            classes=names,
            bands=chosen_bands,
            progress=tally.advance,
        )
        tally.end()
    say(f"{tally}; results in {out}")
    if on_map is not None:
        if counted_once := on_map.counted_once():
            say(counted_once)
        on_map.warn()
    if tally.errors:
        raise typer.Exit(1)


class _Tally:
    """Counts what was found, shows the progress, and prints each file's error."""

    def __init__(
        self, bars: "Progress", total: int, has_video: bool, on_map: "MapSummary | None"
    ) -> None:
        self.on_map = on_map
        self.bars, self.total, self.has_video = bars, total, has_video
        self.task = bars.add_task("predicting", total=total, note="")
        self.objects: Counter[str] = Counter()
        self.frames: Counter[str | None] = Counter()  # By source.
        self.errors = 0
        self._latest: tuple[str | None, int] | None = None  # A raster's frame comes many times.

    def add(self, result: "Result | InputError") -> None:
        if isinstance(result, InputError):
            print(f"error: {result}", file=sys.stderr)
            self.errors += 1
            return
        if self.on_map is not None:
            self.on_map.add(result)
        self.objects.update(detection.label for detection in result.detections)
        self.frames[result.source] += self._latest != (result.source, result.frame)
        self._latest = result.source, result.frame

    def advance(self, done: float) -> None:
        assert self._latest is not None
        _, frame = self._latest
        completed, note = len(self.frames) - 1.0, f"frame {frame}" if frame > 0 else ""
        if done < 1:
            completed, note = completed + done, f"{done:.0%} of a raster"
        self.bars.update(self.task, completed=completed, note=note)

    def end(self) -> None:
        self.bars.update(self.task, completed=self.total, note="")

    def __str__(self) -> str:
        found = ", ".join(f"{count} {label}" for label, count in self.objects.most_common())
        read, frames = f"{len(self.frames)} of {self.total}", self.frames.total()
        if frames > len(self.frames) or (frames and self.has_video):
            noun = "frame" if frames == 1 else "frames"
            return f"found {found or 'nothing'} in {frames} {noun} of {read} files"
        return f"found {found or 'nothing'} in {read} {'images' if frames else 'files'}"
