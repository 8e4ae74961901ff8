"""Where a network's parameters, arithmetic and time go."""

import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from uavkernels.ops.flops import FORMULAS
from uavkernels.ops.torch_internals import TorchDispatchMode
from uavkernels.timing import median_seconds

RUNS = 5


@dataclass
class Cost:
    calls: int = 0
    flops: int = 0
    seconds: float = 0.0
    parameters: int = 0


@dataclass(frozen=True)
class Profile:
    seconds: float  # Of a plain call.
    modules: dict[str, Cost]  # Each includes its children. The network itself is "".
    ops: dict[str, Cost]  # By falling time.


def _run_and_wait(function: Callable[[], Any], device: torch.device) -> Any:
    result = function()
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return result


class _Meter(TorchDispatchMode):
    """Charges each op's time and FLOPs to it and to the modules that it runs in."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device
        self.formulas = FlopCounterMode(custom_mapping=FORMULAS).flop_registry
        self.running: list[str] = []
        self.modules: dict[str, Cost] = defaultdict(Cost)
        self.ops: dict[str, Cost] = defaultdict(Cost)

    def enter(self, name: str, *_: Any) -> None:
        self.running.append(name)

    def leave(self, *_: Any) -> None:
        self.running.pop()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        start = time.perf_counter()
        result = _run_and_wait(partial(op, *args, **kwargs or {}), self.device)
        seconds = time.perf_counter() - start
        formula = self.formulas.get(op.overloadpacket)
        flops = formula(*args, **kwargs or {}, out_val=result) if formula else 0
        # By name, so that containers, which are never called, get their children's costs.
        path = self.running[-1].split(".")
        owners = {".".join(path[:length]) for length in range(len(path) + 1)}
        for cost in (self.ops[str(op.overloadpacket)], *(self.modules[name] for name in owners)):
            cost.calls += 1
            cost.flops += flops
            cost.seconds += seconds
        return result


def _metered(network: nn.Module, inputs: Tensor) -> _Meter:
    meter = _Meter(inputs.device)
    with ExitStack() as hooks, meter:
        for name, module in network.named_modules():
            hooks.enter_context(module.register_forward_pre_hook(partial(meter.enter, name)))
            hooks.enter_context(module.register_forward_hook(meter.leave))
        network(inputs)
    return meter


@torch.inference_mode(False)  # In that mode, ops that have no FLOP count arrive undivided.
@torch.no_grad()
def profile(network: nn.Module, inputs: Tensor) -> Profile:
    """Measure a network's parameters, FLOPs and time, by module and by op, in the median run.

    On a GPU it waits after each op, so the parts add up to more than the whole.
    """
    seconds = median_seconds(lambda: _run_and_wait(partial(network, inputs), inputs.device), RUNS)
    meters = [_metered(network, inputs) for _ in range(RUNS)]
    meter = sorted(meters, key=lambda each: each.modules[""].seconds)[RUNS // 2]
    modules = {name: meter.modules[name] for name, _ in network.named_modules()}
    for name, module in network.named_modules():
        modules[name].parameters = sum(parameter.numel() for parameter in module.parameters())
    ops = dict(sorted(meter.ops.items(), key=lambda item: -item[1].seconds))
    return Profile(seconds, modules, ops)


@torch.no_grad()
def save_trace(network: nn.Module, inputs: Tensor, path: Path) -> None:
    """Save a trace of one call in Chrome's format, which Perfetto opens."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("")  # The profiler only logs a path that it cannot write.
    with torch.profiler.profile(record_shapes=True, with_stack=True) as profiler:
        _run_and_wait(partial(network, inputs), inputs.device)
    profiler.export_chrome_trace(str(path))
