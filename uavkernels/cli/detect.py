"""`uavkernels evaluate`, `predict` and `export`. They import the `detect` extra only when run."""

import json
import sys
import warnings
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from uavkernels.cli.arguments import AsJson, Data, Device, Format, Precision
from uavkernels.cli.printing import print_scores, say
from uavkernels.errors import InputError
from uavkernels.progress import progress_bars

_WEIGHTS = "A weights or ONNX file, or starter for the bundled drone spotter."
BatchSize = Annotated[int | None, Option(help="Images or tiles at a time. Raise it on a GPU.")]


def evaluate(
    data: Data,
    weights: Annotated[str | None, Option(help=_WEIGHTS)] = None,
    detections: Annotated[
        Path | None, Option(help="A COCO result list, or a VisDrone or DOTA submission's folder.")
    ] = None,
    split: Annotated[str | None, Option(help="By default val, or the index file given.")] = None,
    protocol: Annotated[
        str | None, Option(help="coco, visdrone, aitod or dota. By default the data set's.")
    ] = None,
    as_json: AsJson = False,
    out: Annotated[Path | None, Option(help="A folder for plots and result files.")] = None,
    format: Format = None,
    device: Device = None,
    precision: Precision = "float32",
    batch_size: BatchSize = None,
) -> None:
    """Score a detector, or its saved detections, on labelled images."""
    from uavkernels import models
    from uavkernels.models.training.ranks import join_ranks

    ranks = join_ranks(device)
    with warnings.catch_warnings(action=None if ranks.leads else "ignore"):
        scores = models.evaluate(
            data,
            weights,
            detections=detections,
            split=split,
            protocol=protocol,
            format=format,
            out=out,
            device=device,
            precision=precision,
            batch_size=batch_size,
            ranks=ranks,
            progress=not as_json,
        )
    if ranks.leads and as_json:
        print(json.dumps(asdict(scores)))
    elif ranks.leads:
        print_scores(scores)
        say(f"plots and results: {out}" if out else "--out FOLDER saves plots and result files")


def predict(
    source: Annotated[Path, Argument(help="An image, video, folder, or quoted glob pattern.")],
    out: Annotated[Path, Option(help="The folder for detections.jsonl and the pictures.")],
    weights: Annotated[str, Option(help=_WEIGHTS)] = "starter",
    threshold: Annotated[
        float | None, Option(help="The lowest score kept. By default the one in the weights.")
    ] = None,
    heatmap: Annotated[bool, Option("--heatmap", help="Also draw where the model looks.")] = False,
    submission: Annotated[
        str | None, Option(help="Also write visdrone's or dota's result files.")
    ] = None,
    device: Device = None,
    precision: Precision = "float32",
    batch_size: BatchSize = None,
    cuda_graph: Annotated[
        bool, Option("--cuda-graph", help="On a GPU, replay the network, which saves its launches.")
    ] = False,
) -> None:
    """Detect objects, and draw them."""
    from uavkernels.data.sources import is_video
    from uavkernels.models import Detector
    from uavkernels.models.deploy.prediction import list_inputs, predict_to_folder

    detector = Detector.load(
        weights, device, precision=precision, cuda_graph=cuda_graph, batch_size=batch_size
    )
    sources = list_inputs(source)
    counts: Counter[str] = Counter()
    files = frames = errors = 0
    with progress_bars(True) as bars:
        task = bars.add_task("predicting", total=len(sources.paths), note="")
        for result in predict_to_folder(
            detector, sources, out, threshold, heatmap=heatmap, submission=submission
        ):
            if isinstance(result, InputError):
                print(f"error: {result}", file=sys.stderr)
                errors += 1
                continue
            counts.update(detection.label for detection in result.detections)
            files, frames = files + (result.frame == 0), frames + 1
            bars.update(
                task, completed=files - 1, note=f"frame {result.frame}" * (result.frame > 0)
            )
        bars.update(task, completed=len(sources.paths), note="")
    found = ", ".join(f"{count} {label}" for label, count in counts.most_common()) or "nothing"
    read = f"{files} of {len(sources.paths)}"
    where = (
        f"{frames} frames of {read} files"
        if any(map(is_video, sources.paths))
        else f"{read} images"
    )
    say(f"found {found} in {where}; results in {out}")
    if errors:
        raise typer.Exit(1)


def export(
    weights: Annotated[str, Argument(help="A weights file, or starter.")],
    out: Annotated[Path, Option(help="The ONNX file to write.")],
) -> None:
    """Write a detector as ONNX, and check it against PyTorch."""
    from uavkernels import models

    result = models.export(weights, out)
    say(f"wrote {result.path}; ONNX Runtime differs from PyTorch by at most {result.drift:.1e}")
