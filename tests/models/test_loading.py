"""How samples get from the workers into a batch."""

import itertools
import multiprocessing
import threading

import numpy as np
import pytest
import torch

from uavkernels.errors import InputError
from uavkernels.models.training.augmentation import Sample
from uavkernels.models.training.loading import load, to_batch

from ..gpu.stand_in_device import stand_in_cuda


class Numbered:
    def __getitem__(self, index):
        if index == 9:
            raise InputError("9.jpg is damaged")
        boxes = np.tile(np.float32([0, 1, 2, 3]), (index % 3, 1))
        return Sample(np.full((3, 5, 3), index, np.uint8), boxes, np.full(index % 3, index))


@pytest.mark.parametrize("on_gpu", [False, True])
def test_batches_come_in_order_and_leave_no_thread_or_worker(on_gpu):
    def readers():
        return sum(own.name.startswith("uavkernels-ahead") for own in threading.enumerate())

    before = readers(), multiprocessing.active_children()
    batches = load(Numbered(), itertools.count(0, 3), 2, 2, on_gpu)
    numbers = [[sample.pixels.max() for sample in next(batches)] for _ in range(2)]
    assert numbers == [[0, 1], [3, 4]]
    assert readers() == before[0] + on_gpu
    del batches
    assert (readers(), multiprocessing.active_children()) == before


def test_a_workers_error_follows_the_batches_before_it():
    batches = load(Numbered(), itertools.count(7, 2), 2, 1, on_gpu=True)
    assert len(next(batches)) == 2
    with pytest.raises(InputError, match=r"9\.jpg is damaged"):
        next(batches)


@pytest.mark.parametrize("indices", [(0, 3), (1, 2, 3)])
def test_a_gpu_gets_the_cpus_batch(indices):
    samples = [Numbered()[index] for index in indices]
    expected, wanted = to_batch(samples, torch.device("cpu"))
    with stand_in_cuda():
        images, targets = to_batch(samples, torch.device("cuda"))
        assert images.is_cuda
        assert torch.equal(images.cpu(), expected)
        for ours, theirs in zip(targets, wanted, strict=True):
            assert torch.equal(ours.boxes.cpu(), theirs.boxes)
            assert torch.equal(ours.labels.cpu(), theirs.labels)
