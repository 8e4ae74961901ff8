"""One op on one shape, with its inputs and its rivals in plain PyTorch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from uavkernels.ops.dispatch import backend

Function = Callable[..., Tensor]


@dataclass(frozen=True)
class Workload:
    op: str
    case: str
    draw: Callable[[int], list[Tensor]]  # Takes the batch size.
    run: Function
    published: Function
    by_hand: tuple[Function, ...] = ()  # Other plain PyTorch for the same result.
    has_layouts: bool = True
    positions: tuple[int, ...] = ()  # The inputs that stay in float32.
    gpu_backends: tuple[str, ...] = ()
    # What the rivals need, roughly: numbers in memory whatever the batch, and then numbers and
    # multiply-adds for each of its items. They let a huge request be refused before it is drawn.
    # An intermediate result that is held only a few times counts as a fraction of its numbers.
    shared_numbers: int = 0
    numbers: int = 0
    products: int = 0

    def inputs(
        self,
        channels_last: bool = True,
        batch: int = 1,
        dtype: torch.dtype = torch.float32,
        device: torch.device | str = "cpu",
    ) -> list[Tensor]:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            drawn = self.draw(batch)
        tensors = [
            tensor.to(device, torch.float32 if index in self.positions else dtype)
            for index, tensor in enumerate(drawn)
        ]
        if not (channels_last and self.has_layouts):
            return tensors
        return [t.to(memory_format=torch.channels_last) if t.dim() == 4 else t for t in tensors]

    def on(self, name: str) -> Function:
        return backend(name)(self.run)

    def exact(self, inputs: Sequence[Tensor]) -> Tensor:
        return self.on("reference")(*(tensor.double() for tensor in inputs))


def crossed(sizes: Sequence[int]) -> str:
    """Return sizes as text, such as 3x5."""
    return "x".join(map(str, sizes))
