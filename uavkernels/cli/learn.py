"""`uavkernels train`. It imports the `detect` extra only when run."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from uavkernels.cli.arguments import (
    Assignments,
    Device,
    Format,
    Minutes,
    Out,
    Pretrained,
    Resume,
    Workers,
    parse_map,
    parse_options,
)
from uavkernels.cli.printing import print_scores, say

_AUTOUAVFORMERS = "autouavformer, autouavformer-detfly, autouavformer-swarm or autouavformer-nano."


def train(
    data: Annotated[
        list[Path],
        Argument(help="A data set's folder or index file, or several, to be joined by class name."),
    ],
    model: Annotated[
        str | None,
        Option(help=f"hsf-detr (the default), hsf-detr-nano, rt-detr-r18, {_AUTOUAVFORMERS}"),
    ] = None,
    out: Out = None,
    epochs: Annotated[int | None, Option(help="By default the model's recipe decides.")] = None,
    minutes: Minutes = None,
    assignments: Assignments = None,
    resume: Resume = False,
    weights: Annotated[
        str | None,
        Option(
            help="Start from a weights file, a run's folder, a bundled name, or transformers' "
            "D-FINE or RT-DETR."
        ),
    ] = None,
    pretrained: Pretrained = False,
    format: Format = None,
    pairs: Annotated[
        list[str] | None,
        Option("--map", metavar="OLD=NEW", help="Rename a class, as in UAV=drone."),
    ] = None,
    loose: Annotated[
        list[Path] | None,
        Option(metavar="DATA", help="Shrink the boxes of this one of the sets onto their objects."),
    ] = None,
    backgrounds: Annotated[
        list[Path] | None,
        Option(metavar="SOURCE", help="Pictures or videos that hold none of the classes."),
    ] = None,
    device: Device = None,
    workers: Workers = None,
    seed: int = 0,
    compile: Annotated[bool, Option("--compile", help="Use torch.compile.")] = False,
    tensorboard: Annotated[bool, Option("--tensorboard", help="Log for TensorBoard.")] = False,
) -> None:
    """Train a detector."""
    from uavkernels.models import train as run

    options = parse_options(assignments, run)
    result = run(
        data,
        model,
        out,
        epochs=epochs,
        minutes=minutes,
        resume=resume,
        weights=weights,
        pretrained=pretrained,
        format=format,
        class_map=parse_map(pairs or []),
        loose=loose or [],
        backgrounds=backgrounds or [],
        device=device,
        workers=workers,
        seed=seed,
        compile=compile,
        tensorboard=tensorboard,
        **options,
    )
    if result.rank == 0:
        print_scores(result.scores)
        say(f"weights: {result.weights}")
