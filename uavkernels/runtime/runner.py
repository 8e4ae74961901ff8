"""What a detector needs of whatever runs its network."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np

from uavkernels.errors import InputError
from uavkernels.runtime.card import ModelCard

Maker = TypeVar("Maker")


class Outputs(NamedTuple):
    """Holds what a network gives for a batch, as float32 arrays.

    Attributes:
        logits: (B, queries, classes). A score is the sigmoid of its logit.
        boxes: (B, queries, 4) as cx, cy, w, h, in shares of the input's sides.
    """

    logits: np.ndarray
    boxes: np.ndarray


@dataclass(frozen=True)
class RunnerOptions:
    """Holds the options of `Detector.load`. A runner refuses those that it cannot follow."""

    device: str | None = None
    precision: str | None = None
    cuda_graph: bool = False
    compile: bool = False


class Runner(ABC):
    """Runs a trained network on batches of pixels.

    Attributes:
        card: The description of the model that it runs.
        gpu_pixels: How many pixels a batch should have on its GPU. On a CPU it is None.
    """

    card: ModelCard
    gpu_pixels: int | None = None

    def __call__(self, pixels: np.ndarray) -> Outputs:
        """Run the network.

        Args:
            pixels: RGB as uint8 (B, H, W, 3), where H and W are `card.inference.size`, unless
                the card has `any_size`.

        Returns:
            The logits (B, queries, classes) and the boxes (B, queries, 4).
        """
        pixels, settings = np.asarray(pixels), self.card.inference
        height, width = ("H", "W") if settings.any_size else settings.size
        size = pixels.shape[1:3] if settings.any_size and pixels.ndim == 4 else settings.size
        if pixels.dtype != np.uint8 or pixels.shape[1:] != (*size, 3) or pixels.size == 0:
            raise InputError(
                f"pixels must be uint8 (B, {height}, {width}, 3), not {pixels.dtype} {pixels.shape}"
            )
        return self.run(pixels)

    @abstractmethod
    def run(self, pixels: np.ndarray) -> Outputs:
        """Run the network. Each kind of runner defines this, and callers call the runner.

        Args:
            pixels: RGB as uint8 (B, H, W, 3), whose type and shape have been checked.

        Returns:
            The logits (B, queries, classes) and the boxes (B, queries, 4).
        """

    def run_all(self, batches: Sequence[np.ndarray]) -> list[Outputs]:
        """Run several batches, which may differ in size. PyTorch waits for its GPU only once.

        Args:
            batches: Pixels as for `run`.

        Returns:
            Each batch's logits and boxes.
        """
        return [self.run(pixels) for pixels in batches]

    def start(self, batches: Sequence[Sequence[np.ndarray]]) -> Callable[[], list[Outputs]]:
        """Begin to run several batches. In PyTorch, the host is free while its GPU works on them.

        Args:
            batches: Each batch's inputs, as uint8 (H, W, 3) of one size.

        Returns:
            A function that waits for each batch's logits and boxes, and returns them.
        """
        outputs = self.run_all([np.stack(inputs) for inputs in batches])
        return lambda: outputs


def choose_runner(runners: Mapping[str, Maker], name: str | None, model: object) -> Maker:
    """Return the named row of a table of runners, or its first. An error names the `model`."""
    if name is None:
        return next(iter(runners.values()))
    if name not in runners:
        raise InputError(f"the runner for {model} must be {' or '.join(runners)}, not {name!r}")
    return runners[name]
