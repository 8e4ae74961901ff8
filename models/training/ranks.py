"""Shares work among the processes that `torchrun` started, or does it all in one."""

import atexit
import os
import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed, nn

from uavkernels.errors import InputError

Item = TypeVar("Item")
Result = TypeVar("Result")


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    count: int = 1
    accelerator: Any = None
    messages: Any = None  # The process group for all but the model's tensors.

    @property
    def leads(self) -> bool:
        """The leader alone keeps time and writes."""
        return self.rank == 0

    def one_voice(self) -> AbstractContextManager[object]:
        """Return a context in which only the leader warns, for work that all ranks do alike."""
        return nullcontext() if self.leads else warnings.catch_warnings(action="ignore")

    def device(self, asked: str | None) -> str | None:
        """Each rank takes a GPU of its own, unless a device is named."""
        is_open = asked is None or (asked == "cuda" and torch.cuda.is_available())
        return str(self.accelerator.device) if self.count > 1 and is_open else asked

    def gather(self, item: Item) -> list[Item]:
        """Every rank's item."""
        items = [item] * self.count
        if self.count > 1:
            distributed.all_gather_object(items, item, self.messages)
        return items

    def from_leader(self, work: Callable[[], Result]) -> Result:
        parcel: list[Any] = [work() if self.leads else None]
        if self.count > 1:
            distributed.broadcast_object_list(parcel, 0, self.messages)
        return parcel[0]

    def share(
        self, work: Callable[[Sequence[Item]], list[Result]], items: Sequence[Item]
    ) -> list[Result]:
        """Every rank works on its share of the items, and gets all the results in their order."""
        parts = self.gather(work(items[self.rank :: self.count]))
        return [parts[index % self.count][index // self.count] for index in range(len(items))]

    def mean(self, tensor: Tensor) -> Tensor:
        if self.count == 1:
            return tensor
        # In float64, a value on which all ranks agree comes back unchanged.
        return (self.accelerator.reduce(tensor.double(), "sum") / self.count).to(tensor.dtype)

    def parallel(self, model: nn.Module) -> nn.Module:
        """The model, wrapped so that its backward pass averages the gradients over the ranks."""
        if self.count == 1:
            return model
        if (device := next(model.parameters()).device).type != "cpu" and (
            device != self.accelerator.device
        ):
            raise InputError(f"under torchrun each rank takes its own GPU, so not all {device}")
        with warnings.catch_warnings():  # Accelerate has no other way to leave the buffers alone.
            warnings.filterwarnings("ignore", ".*broadcast_buffers")
            return self.accelerator.prepare_model(model, device_placement=False)


ALONE = Ranks()


def join_ranks(device: str | None) -> Ranks:
    """All ranks must call it. They stay joined until the process ends."""
    return ALONE if int(os.environ.get("WORLD_SIZE", 1)) == 1 else _joined(device == "cpu")


@cache
def _joined(on_cpu: bool) -> Ranks:
    from accelerate import Accelerator, DistributedDataParallelKwargs
    from accelerate.utils import check_cuda_p2p_ib_support

    on_cpu = on_cpu or not torch.cuda.is_available()
    if not on_cpu and not check_cuda_p2p_ib_support():  # Accelerate refuses an RTX 4090 without.
        for variable in ("NCCL_P2P_DISABLE", "NCCL_IB_DISABLE"):
            os.environ.setdefault(variable, "1")
    # A batch with no objects leaves the denoising labels unused. The stepper averages buffers.
    parallel = DistributedDataParallelKwargs(find_unused_parameters=True, broadcast_buffers=False)
    accelerator = Accelerator(cpu=on_cpu, mixed_precision="no", kwargs_handlers=[parallel])
    atexit.register(accelerator.state.destroy_process_group)
    # In a search the others wait while the leader trains the supernet, which can take days.
    messages = distributed.new_group(backend="gloo", timeout=timedelta(days=20))
    return Ranks(accelerator.process_index, accelerator.num_processes, accelerator, messages)
