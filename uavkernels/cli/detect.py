"""`uavkernels evaluate` and `predict`. They import the `detect` extra only when run."""

import json
import sys
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from uavkernels.cli.arguments import Data, Device, Precision
from uavkernels.cli.printing import print_scores, say
from uavkernels.errors import InputError
from uavkernels.progress import progress_bars

Weights = Annotated[Path, Option(help="A weights file that train or search wrote.")]


def evaluate(
    data: Data,
    weights: Weights,
    split: Annotated[str | None, Option(help="By default val, or the label file given.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
    device: Device = None,
    precision: Precision = "float32",
) -> None:
    """Score a detector on labelled images."""
    from uavkernels import models

    scores = models.evaluate(
        data, weights, split=split, device=device, precision=precision, progress=not as_json
    )
    if as_json:
        print(json.dumps(asdict(scores)))
    else:
        print_scores(scores)


def predict(
    source: Annotated[Path, Argument(help="An image, or a folder of images.")],
    weights: Weights,
    out: Annotated[Path, Option(help="The folder for detections.jsonl and the pictures.")],
    threshold: Annotated[
        float | None, Option(help="The lowest score kept. By default the one in the weights.")
    ] = None,
    device: Device = None,
    precision: Precision = "float32",
    cuda_graph: Annotated[
        bool, Option("--cuda-graph", help="On a GPU, replay the network, which saves its launches.")
    ] = False,
) -> None:
    """Detect objects, and draw them."""
    from uavkernels.models import Detector
    from uavkernels.models.prediction import list_inputs, predict_to_folder

    detector = Detector.load(weights, device, precision=precision, cuda_graph=cuda_graph)
    paths = list_inputs(source)
    root = source if source.is_dir() else source.parent
    counts: Counter[str] = Counter()
    unreadable = 0
    with progress_bars(True) as bars:
        task = bars.add_task("predicting", total=len(paths), note="")
        for result in predict_to_folder(detector, paths, root, out, threshold):
            if isinstance(result, InputError):
                print(f"error: {result}", file=sys.stderr)
                unreadable += 1
            else:
                counts.update(detection.label for detection in result.detections)
            bars.advance(task)
    found = ", ".join(f"{count} {label}" for label, count in counts.most_common()) or "nothing"
    say(f"found {found} in {len(paths) - unreadable} of {len(paths)} images; results in {out}")
    if unreadable:
        raise typer.Exit(1)
