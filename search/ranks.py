"""Shares work among the processes that `torchrun` started, or does it all in one."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import distributed

Item = TypeVar("Item")
Result = TypeVar("Result")


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    count: int = 1

    @property
    def leads(self) -> bool:
        """The leader alone trains, times and writes."""
        return self.rank == 0

    def default_device(self) -> str | None:
        on_gpus = self.count > 1 and torch.cuda.is_available()
        return f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if on_gpus else None

    def from_leader(self, work: Callable[[], Result]) -> Result:
        parcel: list[Any] = [work() if self.leads else None]
        if self.count > 1:
            distributed.broadcast_object_list(parcel)
        return parcel[0]

    def share(
        self, work: Callable[[Sequence[Item]], list[Result]], items: Sequence[Item]
    ) -> list[Result]:
        """Every rank works on its share of the items, and gets all the results in their order."""
        parts: list[Any] = [work(items[self.rank :: self.count])] * self.count
        if self.count > 1:
            distributed.all_gather_object(parts, parts[0])
        return [parts[index % self.count][index // self.count] for index in range(len(items))]


@contextmanager
def join_ranks() -> Iterator[Ranks]:
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield Ranks()
        return
    # The others wait while the leader trains the supernet, which can take days.
    distributed.init_process_group("gloo", timeout=timedelta(days=20))
    try:
        yield Ranks(distributed.get_rank(), distributed.get_world_size())
    finally:
        distributed.destroy_process_group()
