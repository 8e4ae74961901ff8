"""What each rank does for test_ranks.py. It saves what it ends with."""

import signal
import sys
from contextlib import suppress
from pathlib import Path
from unittest import mock

import torch

from uavkernels.data import checks
from uavkernels.models import Callback, Recipe, create_model, evaluate, train
from uavkernels.models.training.ranks import join_ranks
from uavkernels.models.training.stepper import Stepper

sys.path.insert(0, str(Path(__file__).parents[1]))
from helpers import LEAN_RUN, TINY_MODEL, some_targets

data, out, ranks = *map(Path, sys.argv[1:]), join_ranks("cpu")
seen = {}

torch.manual_seed(0)
model = create_model("hsf-detr-nano", num_classes=3, denoising_queries=8, **TINY_MODEL)
stepper = Stepper(model, Recipe(optimizer="muon", accumulate=2), ranks)
torch.manual_seed(ranks.rank)
images = torch.rand(4, 3, 64, 64)
targets = some_targets(2, 0, 0, 3) if ranks.leads else some_targets(0, 0, 0, 0)
for name, batch in {
    "one rank has no objects": (images, targets),
    "no rank has objects": (images, some_targets(0, 0, 0, 0)),
    "one rank has a NaN": (images if ranks.leads else images * torch.nan, targets),
    "the step after": (images, targets),
}.items():
    losses = stepper.step(*batch, 1e-3)
    floats = {key: value.clone() for key, value in stepper.state().items() if "num_b" not in key}
    seen[name] = losses, floats

options = {"epochs": 3, "validations": 2, "device": "cpu", **LEAN_RUN, "batch_size": 1}
result = train(data, "hsf-detr-nano", out / "unbroken", **options)
with mock.patch.object(checks, "checked_size", wraps=checks.checked_size) as check:
    scores = evaluate(
        data, result.weights, split="train", device="cpu", ranks=ranks, progress=False
    )
seen["checked images"] = check.call_count
seen["run"] = result.steps, repr(scores)

step = Stepper.step
if not ranks.leads:
    Stepper.step = lambda *call: signal.raise_signal(signal.SIGINT) or step(*call)
with suppress(KeyboardInterrupt):
    train(data, "hsf-detr-nano", out / "resumed", **options)
    sys.exit("the run did not stop")
Stepper.step = step
train(data, "hsf-detr-nano", out / "resumed", resume=True, **options)


class FailThenStop(Callback):
    def on_step(self, state):
        assert ranks.leads
        if state.step == 1:
            raise ZeroDivisionError
        state.stop()


tuning = {"config": out / "unbroken", "weights": result.weights, "freeze": "backbone"}
tuning |= {"out": out / "tuned", "device": "cpu", "progress": False, "callbacks": [FailThenStop()]}
with suppress(ZeroDivisionError if ranks.leads else RuntimeError):
    train(**tuning)
    sys.exit("the callback's exception was lost")
tuned = train(**tuning, resume=True)
seen["tuning"] = tuned.steps, tuned.stopped_by, tuned.start_scores == result.scores
torch.save(seen, out / f"rank{ranks.rank}.pt")
