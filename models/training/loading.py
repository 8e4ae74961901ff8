"""Makes samples in worker processes, and moves them to the device as batches."""

import itertools
import math
from collections.abc import Iterable, Iterator

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from uavkernels.data.ahead import own_cores, read_ahead
from uavkernels.models.networks.boxes import to_centres
from uavkernels.models.networks.structures import Target
from uavkernels.models.networks.transfers import upload
from uavkernels.models.training.augmentation import Sample
from uavkernels.models.training.interruption import follow_only_the_parent
from uavkernels.models.training.ordering import LANES
from uavkernels.models.training.sampling import TrainingSamples

MOST_WORKERS_ON_SCENES = 6  # The share of the cache that each gets must hold a group of scenes.
STEPS_AHEAD = 2

Batch = tuple[Tensor, list[Target]]


def count_lanes(inputs_per_step: int, ranks: int) -> int:
    """Return the lanes of the images' order. With several ranks, each stays with one of them."""
    return LANES if ranks == 1 else math.lcm(LANES, inputs_per_step)


def choose_workers(lanes: int, on_scenes: bool) -> int:
    """Return the most workers that share a rank's lanes evenly, and leave it one of its cores."""
    spare = own_cores() - 1
    most = min(max(1, spare), MOST_WORKERS_ON_SCENES if on_scenes else LANES)
    return max(count for count in range(1, most + 1) if lanes % count == 0)


def load(
    samples: TrainingSamples, starts: Iterable[int], count: int, workers: int, on_gpu: bool = False
) -> Iterator[list[Sample]]:
    """Yield the `count` samples from each of the endless `starts` on.

    Taking a batch from the workers' pipe may last as long as a GPU's step, so `on_gpu` another
    thread does that meanwhile.
    """
    loader = DataLoader(
        samples,
        batch_size=None,  # Single samples, which go to the workers by turns as the lanes do.
        sampler=(index for start in starts for index in range(start, start + count)),
        num_workers=workers,
        collate_fn=Sample._make,  # The default would make tensors, and pass them in shared memory.
        worker_init_fn=follow_only_the_parent,
        prefetch_factor=max(2, math.ceil(STEPS_AHEAD * count / workers)) if workers else None,
    )
    stream = iter(loader)
    batches = (list(itertools.islice(stream, count)) for _ in itertools.count())
    yield from read_ahead(batches) if on_gpu and workers else batches


def to_batch(samples: list[Sample], device: torch.device) -> Batch:
    """Return images (B, 3, H, W) in [0, 1] and their targets, which reach a GPU in one copy."""
    height, width, _ = samples[0].pixels.shape
    corners = torch.from_numpy(np.concatenate([sample.boxes for sample in samples]))
    arrays: list[np.ndarray | list[np.ndarray]] = [
        [sample.pixels for sample in samples],
        np.concatenate([sample.labels for sample in samples]),
        to_centres(corners / torch.tensor([width, height] * 2)).numpy(),
    ]
    pixels, labels, boxes = upload(arrays, device)
    counts = [len(sample.labels) for sample in samples]
    targets = list(map(Target, labels.split(counts), boxes.split(counts)))
    return pixels.permute(0, 3, 1, 2) / 255, targets
