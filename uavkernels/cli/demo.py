"""`uavkernels demo`. It imports torch only when it runs."""

from pathlib import Path
from typing import Annotated

from typer import Option

from uavkernels.cli.predict import predict
from uavkernels.cli.printing import console, print_scores, say, table
from uavkernels.files import unused_folder


def _print_ops() -> None:
    from uavkernels.ops import extension
    from uavkernels.workloads import headline_workloads
    from uavkernels.workloads.comparison import compare_with_pytorch

    rows = table("op and case", "error", "torch\nerror", "ms", "torch\nms", "speed-up")
    for workload in headline_workloads():
        ours, plain = compare_with_pytorch(workload)
        rows.add_row(
            f"{workload.op}\n  {workload.case}",
            *(f"{side.error:.0e}" for side in (ours, plain)),
            *(f"{1000 * side.seconds:.1f}" for side in (ours, plain)),
            f"{plain.seconds / ours.seconds:.1f}x",
        )
    console.print(rows)
    say(f"Forward, on the CPU ({extension.kernels.name}), each on its faster memory layout.")
    say("Errors are against float64, as a share of the largest output.")


def demo(
    out: Annotated[Path | None, Option(help="By default a new folder under runs/.")] = None,
    minutes: Annotated[float, Option(help="The time to train for.")] = 2.5,
) -> None:
    """Time the ops, then train, score and run a detector on made-up aerial scenes."""
    from uavkernels import models
    from uavkernels.data.synthetic import write_synthetic_set

    out = out or unused_folder(Path("runs", "demo"))
    say("1/3  The ops against plain PyTorch")
    _print_ops()

    say(f"\n2/3  Training hsf-detr-nano on synthetic scenes for {minutes:g} minutes")
    write_synthetic_set(out / "data")
    result = models.train(out / "data", "hsf-detr-nano", out, minutes=minutes)
    print_scores(result.scores)

    say("\n3/3  Drawing its detections")
    predict(out / "data" / "val", out / "pictures", str(result.weights))
