"""Does each module of the papers help at nano size? Trains the runs that tell, one after another.

    python benchmarks/ablations.py DATA --out DIR [--model NAME] [--epochs N] [--seed 0 --seed 1]
    uavkernels compare DIR/hsf-detr-nano-*

All runs on a data set take equally many steps. Each is scored once, at its end, so that none gains
by a choice among validations. Given again, the command skips finished runs and resumes a stopped
one.
"""

from itertools import product
from pathlib import Path
from typing import Annotated, Any

import typer

from uavkernels.allocator import keep_freed_memory
from uavkernels.models import train

# For each model, the options that take each of its modules out.
WITHOUT: dict[str, dict[str, dict[str, Any]]] = {
    "hsf-detr-nano": {
        "hpfnet": {"hpfnet": False},
        "multiscalenet": {"multiscalenet": False},
        "pacst": {"pacst": False},
        "adaptdist": {"box_loss": "giou"},
    },
    "autouavformer-nano": {
        "deep-encoder": {"architecture": "{1; 2; 4; 64; 1}"},  # D-FINE's has one layer.
        "mkcd": {"mkcd": False},
        "sr": {"sr_weight": 0},
    },
}


def variants(model: str) -> dict[str, dict[str, Any]]:
    """Return the options of the full model, the baseline, and the full model less each module."""
    baseline = {name: value for part in WITHOUT[model].values() for name, value in part.items()}
    less_one = {f"no-{module}": options for module, options in WITHOUT[model].items()}
    return {"full": {}, "baseline": baseline, **less_one}


def main(
    data: Path,
    out: Path = Path("runs/ablations"),
    model: Annotated[list[str] | None, typer.Option(help="By default both nano models.")] = None,
    epochs: int = 10,
    seed: Annotated[list[int] | None, typer.Option(help="By default 0 and 1.")] = None,
) -> None:
    if not set(model or ()) <= WITHOUT.keys():
        raise typer.BadParameter(f"the models are {', '.join(WITHOUT)}")
    keep_freed_memory()
    for own_seed, name in product(seed or (0, 1), model or WITHOUT):
        for variant, options in variants(name).items():
            folder = out / f"{name}-{variant}-seed{own_seed}"
            run = {"epochs": epochs, "seed": own_seed, "validations": 1, "progress": False}
            result = train(data, name, folder, resume=True, **run, **options)
            print(f"{folder.name}: AP {result.scores.ap:.3f} in {result.steps} steps", flush=True)


if __name__ == "__main__":
    typer.run(main)
