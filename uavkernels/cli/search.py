"""`uavkernels search`. It imports the `detect` extra only when run."""

from typing import Annotated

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
    if result.candidates:
        rows = table(
            f"best of {len(result.candidates)} candidates", "parameters", "ms", "inherited AP"
        )
        for row in result.candidates[:5]:
            rows.add_row(
                str(row.architecture),
                f"{row.parameters:,}",
                f"{row.latency_ms:.1f}",
                f"{row.ap:.3f}",
            )
        console.print(rows)
    if result.finetuned is None:
        say(f"the {stage} stage is saved in {result.folder}")
    else:
        print_scores(result.finetuned.scores)
        say(f"weights: {result.finetuned.weights}")
