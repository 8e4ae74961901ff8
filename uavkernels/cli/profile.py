"""`uavkernels profile`. It imports torch only when it runs."""

from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from uavkernels.cli.arguments import Assignments, Device, Precision, parse_options
from uavkernels.cli.printing import console, say, table
from uavkernels.errors import InputError
from uavkernels.timing import median_seconds

if TYPE_CHECKING:
    from uavkernels.models.deploy.plan.compiled import Plan

SHOWN_OPS = 15


def profile(
    name: Annotated[
        str, Argument(help="A model's name, a weights file, a run's folder, or a bundled name.")
    ],
    size: Annotated[
        int | None, Option(min=32, max=8192, help="The input's side. By default the model's own.")
    ] = None,
    batch: Annotated[int, Option(min=1)] = 1,
    depth: Annotated[int, Option(min=1, help="How many levels of modules to list.")] = 2,
    fuse: Annotated[bool, Option(help="Fold the model first, as prediction does.")] = True,
    trace: Annotated[Path | None, Option(help="A JSON file to save a trace to.")] = None,
    assignments: Assignments = None,
    device: Device = None,
    precision: Precision = "float32",
) -> None:
    """Show a model's parameters, GFLOPs and time, by module and by op."""
    import torch

    from uavkernels.models import catalog
    from uavkernels.models.deploy import profiling
    from uavkernels.models.deploy.devices import choose_device, choose_dtype
    from uavkernels.models.deploy.plan.runner import try_to_plan
    from uavkernels.models.weights import bundled_names, load_weights, locate

    options = parse_options(assignments, catalog.create_model)
    if trace is not None and trace.suffix != ".json":
        raise InputError(f"{trace}: a trace's name must end in .json")
    file = locate(name)
    if name not in catalog.PRESETS and not (file.suffix or file.exists()):
        models = ", ".join(catalog.PRESETS)
        raise InputError(f"there is no model {name!r}; the models are {models}; {bundled_names()}")
    if name in catalog.PRESETS:
        model, sides = catalog.create_model(name, **options), catalog.preset(name).recipe.size
    elif options:
        raise InputError(f"--set cannot change the model in {name}")
    else:
        model, card = load_weights(file)
        sides = card.inference.size
    place = choose_device(device), choose_dtype(precision)
    model = (model.fuse() if fuse else model.deployable().eval()).to(*place)
    images = torch.rand(batch, 3, *((size, size) if size else sides)).to(*place)

    result = profiling.profile(model, images)
    whole = result.modules[""]

    def cells(cost: profiling.Cost) -> list[str]:
        rate, share = cost.flops / 1e9 / max(cost.seconds, 1e-9), cost.seconds / whole.seconds
        return [
            f"{cost.flops / 1e9:.2f}",
            f"{1000 * cost.seconds:.1f}",
            f"{share:.0%}",
            f"{rate:.0f}",
        ]

    columns = "GFLOPs", "ms", "share", "GFLOP/s"
    by_module, by_op = table("module", "parameters", *columns), table("op", "calls", *columns)
    for path, cost in result.modules.items():
        if path and path.count(".") < depth and (cost.calls or cost.parameters):
            label = "  " * path.count(".") + path.rpartition(".")[2]
            by_module.add_row(label, f"{cost.parameters:,}", *cells(cost))
    for op, cost in list(result.ops.items())[:SHOWN_OPS]:
        by_op.add_row(op.removeprefix("uavkernels."), str(cost.calls), *cells(cost))
    console.print(by_module, by_op)
    say(
        f"{name}: {whole.parameters:,} parameters, {whole.flops / 1e9:.1f} GFLOPs and "
        f"{1000 * result.seconds:.1f} ms for {'x'.join(map(str, images.shape))} "
        f"in {precision} on {images.device}"
    )
    if fuse and (plan := try_to_plan(model, (images.shape[2], images.shape[3]))) is not None:
        _show_plan(plan, batch, profiling.RUNS)
    if trace is not None:
        profiling.save_trace(model, images, trace)
        say(f"trace: {trace}")


def _show_plan(plan: "Plan", batch: int, runs: int) -> None:
    import numpy as np

    pixels = np.random.default_rng(0).integers(256, size=(batch, *plan.size, 3), dtype=np.uint8)
    seconds = median_seconds(lambda: plan(pixels), runs)
    in_torch = ", ".join(f"{count} of {op}" for op, count in Counter(plan.torch_ops).most_common())
    say(f"its plan, which prediction runs: {1000 * seconds:.1f} ms in {plan.kernel_calls} kernels")
    say(f"steps of the plan that run in PyTorch: {in_torch or 'none'}")
