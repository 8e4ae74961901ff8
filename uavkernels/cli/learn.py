"""`uavkernels train`. It imports the `detect` extra only when run."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from uavkernels.cli.arguments import (
    Assignments,
    Bands,
    Device,
    Format,
    Minutes,
    Out,
    Pretrained,
    Resume,
    Workers,
    parse_map,
    parse_options,
    split_bands,
)
from uavkernels.cli.printing import print_scores, say


def train(
    data: Annotated[
        list[Path] | None,
        Argument(help="A data set's folder or index file, or several, to be joined by class name."),
    ] = None,
    model: Annotated[
        str | None,
        Option(help="A name from `uavkernels models`. By default it is hsf-detr."),
    ] = None,
    out: Out = None,
    config: Annotated[
        Path | None,
        Option(help="Repeat the run of this run.json or folder. Options given beside it win."),
    ] = None,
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
    freeze: Annotated[
        list[str] | None,
        Option(metavar="PART", help="Keep backbone, neck, decoder or a name's prefix as it is."),
    ] = None,
    patience: Annotated[
        int | None, Option(help="Stop after this many validations without a better AP.")
    ] = None,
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
    bands: Bands = None,
    device: Device = None,
    workers: Workers = None,
    seed: Annotated[int | None, Option(help="By default 0.")] = None,
    compile: Annotated[bool | None, Option(help="Use torch.compile.")] = None,
    tensorboard: Annotated[bool, Option("--tensorboard", help="Log for TensorBoard.")] = False,
) -> None:
    """Train a detector."""
    from uavkernels.models import train as run

    options = parse_options(assignments, run)
    if freeze is not None:
        options["freeze"] = freeze
    if patience is not None:
        options["patience"] = patience
    if bands is not None:
        options["bands"] = split_bands(bands)
    result = run(
        data or [],
        model,
        out,
        config=config,
        epochs=epochs,
        minutes=minutes,
        resume=resume,
        weights=weights,
        pretrained=pretrained,
        format=format,
        class_map=parse_map(pairs) if pairs else None,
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
        if result.start_scores:
            say(f"the starting weights scored AP {result.start_scores.ap:.3f}")
        if result.stopped_by == "patience":
            say(f"stopped early at step {result.steps}, as the AP had stopped rising")
        say(f"weights: {result.weights}")
