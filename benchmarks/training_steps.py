"""Takes a preset's training steps on request, so that two installs can be timed in turn.

Run as `python training_steps.py MODEL`. For each line that it reads, it prints a step's seconds.
It uses only names that earlier versions have too.
"""

import sys
import time

import torch

from uavkernels.allocator import keep_freed_memory
from uavkernels.models import Target, create_model
from uavkernels.models.catalog import preset
from uavkernels.models.training.stepper import Stepper


def random_batch(count, size, objects, device="cpu"):
    images = torch.rand(count, *size, 3, device=device).permute(0, 3, 1, 2)
    boxes = 0.02 + torch.rand(count, objects, 4) * torch.tensor([0.9, 0.9, 0.05, 0.05])
    labels = torch.randint(10, (count, objects))
    return images, list(map(Target, labels.to(device), boxes.to(device)))


def main(name):
    keep_freed_memory()  # As the command does.
    torch.manual_seed(0)
    recipe = preset(name).recipe
    stepper = Stepper(create_model(name, num_classes=10), recipe)
    batches = [random_batch(recipe.batch_size, recipe.size, 4)]
    if recipe.stitch:  # The nano models' steps alternate between the two kinds.
        batches.append(random_batch(recipe.batch_size // 4, [2 * n for n in recipe.size], 16))
    for _ in sys.stdin:
        start = time.perf_counter()
        for batch in batches:
            assert stepper.step(*batch, 1e-5) is not None
        print((time.perf_counter() - start) / len(batches), flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
