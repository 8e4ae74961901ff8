"""`uavkernels train`, `evaluate` and `predict`. They import the `detect` extra only when run."""

import json
import sys
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from uavkernels.cli.printing import print_scores, say
from uavkernels.errors import InputError
from uavkernels.progress import progress_bars

Data = Annotated[Path, Argument(help="A COCO-format data set's folder, or a label file in it.")]
Weights = Annotated[Path, Option(help="A weights file that `train` wrote.")]
Device = Annotated[str | None, Option(help="cpu, cuda, cuda:1, ... By default a GPU if any.")]


def _parse_options(assignments: list[str]) -> dict[str, Any]:
    options: dict[str, Any] = {}
    for assignment in assignments:
        name, equals, value = assignment.partition("=")
        if not equals:
            raise InputError(f"--set takes NAME=VALUE, not {assignment!r}")
        options[name.replace("-", "_")] = value.split(",") if "," in value else value
    return options


def train(
    data: Data,
    model: Annotated[str, Option(help="hsf-detr, hsf-detr-nano or rt-detr-r18.")] = "hsf-detr",
    out: Annotated[Path | None, Option(help="By default a new folder under runs/.")] = None,
    epochs: Annotated[int | None, Option(help="By default the model's recipe decides.")] = None,
    minutes: Annotated[float | None, Option(help="Fit the whole run into about this time.")] = None,
    options: Annotated[
        list[str] | None,
        Option(
            "--set",
            metavar="NAME=VALUE",
            help="Change the model or its recipe, as in num_queries=600 or size=512,640.",
        ),
    ] = None,
    device: Device = None,
    workers: Annotated[int | None, Option(help="Processes that load data.")] = None,
    seed: int = 0,
) -> None:
    """Train a detector from scratch."""
    from uavkernels import models

    changes = _parse_options(options or [])
    for name in changes.keys() & {
        "data",
        "model",
        "out",
        "epochs",
        "minutes",
        "device",
        "workers",
        "seed",
        "progress",
    }:
        raise InputError(f"{name} is an argument of the command, not one for --set")
    result = models.train(
        data,
        model,
        out,
        epochs=epochs,
        minutes=minutes,
        device=device,
        workers=workers,
        seed=seed,
        **changes,
    )
    print_scores(result.scores)
    say(f"weights: {result.weights}")


def evaluate(
    data: Data,
    weights: Weights,
    split: Annotated[str | None, Option(help="By default val, or the label file given.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
    device: Device = None,
) -> None:
    """Score a detector on labelled images."""
    from uavkernels import models

    scores = models.evaluate(data, weights, split=split, device=device, progress=not as_json)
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
) -> None:
    """Detect objects, and draw them."""
    from uavkernels.models import Detector
    from uavkernels.models.prediction import list_inputs, predict_to_folder

    detector, paths = Detector.load(weights, device), list_inputs(source)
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
