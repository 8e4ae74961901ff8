"""`uavkernels search`. It imports the `detect` extra only when run."""

from typing import TYPE_CHECKING, Annotated

from typer import Option

from uavkernels.cli.arguments import (
    Assignments,
    Data,
    Device,
    Format,
    Minutes,
    Out,
    Pretrained,
    Resume,
    Workers,
    parse_options,
)
from uavkernels.cli.printing import console, print_scores, say, table

if TYPE_CHECKING:
    from uavkernels.search import SearchResult


def search(
    data: Data,
    model: Annotated[str, Option(help="autouavformer or autouavformer-nano.")] = "autouavformer",
    out: Out = None,
    minutes: Minutes = None,
    stage: Annotated[str | None, Option(help="Only supernet, evolve or finetune.")] = None,
    assignments: Assignments = None,
    resume: Resume = False,
    pretrained: Pretrained = False,
    format: Format = None,
    device: Device = None,
    workers: Workers = None,
    seed: int = 0,
) -> None:
    """Find an AutoUAVFormer architecture for a data set, and train it."""
    from uavkernels.search import search as run

    options = parse_options(assignments, run)
    result = run(
        data,
        model,
        out,
        minutes=minutes,
        stage=stage,
        resume=resume,
        pretrained=pretrained,
        format=format,
        device=device,
        workers=workers,
        seed=seed,
        **options,
    )
    if result.rank > 0:
        return
    if result.front:
        _print_front(result)
    elif result.candidates:
        _print_best(result)
    if result.finetuned is None:
        say(f"the {stage} stage is saved in {result.folder}")
    else:
        print_scores(result.finetuned.scores)
        say(f"weights: {result.finetuned.weights}")
    if result.teacher is not None:
        teacher = result.teacher
        say(
            f"its teacher, at the preset's speed, has AP {teacher.scores.ap:.3f}: {teacher.weights}"
        )


def _print_front(result: "SearchResult") -> None:
    assert result.winner is not None
    assert result.reference_ms is not None
    title = f"front of {len(result.candidates)} candidates"
    rows = table(title, "ms a frame", "speed-up", "parameters", "fitness AP", "val AP")
    for row in result.front:
        rows.add_row(
            row.weights + " (winner)" * (row.architecture == result.winner.architecture),
            f"{row.latency_ms:.1f}",
            f"{result.reference_ms / row.latency_ms:.2f}",
            f"{row.parameters:,}",
            f"{row.ap:.3f}",
            f"{row.val_ap:.3f}",
        )
    console.print(rows)
    say(f"these weights are in {result.folder}, as they came out of the supernet")
    if all(row.architecture != result.winner.architecture for row in result.front):
        say("the preset's own architecture wins, as no candidate is clearly more accurate")


def _print_best(result: "SearchResult") -> None:
    title = f"best of {len(result.candidates)} candidates"
    rows = table(title, "parameters", "ms a frame", "inherited AP")
    for row in result.candidates[:5]:
        rows.add_row(
            str(row.architecture), f"{row.parameters:,}", f"{row.latency_ms:.1f}", f"{row.ap:.3f}"
        )
    console.print(rows)
