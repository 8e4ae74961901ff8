"""Checks and times one workload beside its rivals, for `uavkernels bench` and the benchmarks."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from uavkernels.ops.dispatch import backend_report, requested
from uavkernels.ops.flops import FORMULAS
from uavkernels.ops.gpu.availability import why_absent
from uavkernels.timing import Timer
from uavkernels.workloads.checking import Checked, Checker
from uavkernels.workloads.devices import Cpu
from uavkernels.workloads.rounds import fastest, time_rounds
from uavkernels.workloads.workload import Function, Workload

LAYOUTS = ("channels-last", "contiguous")

Entry = tuple[Function, str]  # A function, and the layout of its inputs.


@dataclass(frozen=True)
class Result:
    """Holds what `measure` found. The dicts have an entry for "ours" and for each rival."""

    op: str
    case: str
    batch: int
    dtype: str
    direction: str
    device: str
    backend: str
    hardware: str
    seconds: dict[str, float]
    errors: dict[str, float]
    layouts: dict[str, str]
    flops: int
    bytes: int
    least_seconds: float  # At the roofline.
    peak_bytes: int | None
    our_samples: list[float]

    @property
    def speed_ups(self) -> dict[str, float]:
        """Return each rival's time over ours."""
        ours = self.seconds["ours"]
        return {name: seconds / ours for name, seconds in self.seconds.items() if name != "ours"}

    @property
    def roofline(self) -> float:
        """Return the least possible time over ours."""
        return self.least_seconds / self.seconds["ours"]


def backends_for(workload: Workload, device: torch.device) -> list[str]:
    """Return the back ends that can run the workload, with the default first."""
    if name := requested():
        return [name]
    if device.type == "cpu":
        return [name for name, why in backend_report(device, torch.float32).items() if not why]
    return [name for name in workload.gpu_backends if not why_absent(name, device)] or ["reference"]


def measure(
    workload: Workload,
    bench: Cpu,
    *,
    batch: int,
    dtype: torch.dtype,
    layout: str | None = None,
    backward: bool = False,
    compiled: bool = False,
) -> Result:
    """Check our op and its rivals, then time them. With no layout, each takes its faster one."""
    layouts = ["contiguous"]
    if workload.has_layouts:
        layouts = [layout] if layout else list(LAYOUTS)
    inputs = {
        name: workload.inputs(name == "channels-last", batch, dtype, bench.device)
        for name in layouts
    }
    first_inputs = inputs[layouts[-1]]
    backend, *other_backends = backends_for(workload, bench.device)
    # The dispatcher stays free to choose PyTorch, as it is in a user's program.
    contenders = {"ours": [workload.run], **{name: [workload.on(name)] for name in other_backends}}
    contenders["published"] = [workload.published]
    contenders["best"] = [workload.published, *workload.by_hand]

    with bench.stream():
        field = _Field(
            bench, Checker(workload, first_inputs, backward, bench.float32_tolerance), inputs
        )
        for name, functions in contenders.items():
            field.enter(name, functions, layouts)
        if compiled:
            # A compilation for a CPU is slow, so it gets only the formula's better layout.
            on_cpu = bench.device.type == "cpu"
            field.enter(
                "compiled",
                [_compile(workload)],
                [field.layouts["published"]] if on_cpu else layouts,
            )
        rivals = {name: timer for name, timer in field.timers.items() if name != "ours"}
        seconds, our_samples = time_rounds(field.timers["ours"], rivals)
        peak_bytes = bench.peak_bytes(field.checked["ours"].call)

    flops, moved = _work(workload.on(backend), first_inputs, backward)
    most_flops, most_bytes = bench.ceilings(dtype)
    return Result(
        op=workload.op,
        case=workload.case,
        batch=batch,
        dtype=str(dtype).removeprefix("torch."),
        direction="with_backward" if backward else "forward",
        device=str(bench.device),
        backend=backend,
        hardware=f"{bench.name}: {most_flops / 1e9:,.0f} GFLOP/s, {most_bytes / 1e9:,.0f} GB/s",
        seconds=seconds,
        errors={name: checked.error for name, checked in field.checked.items()},
        layouts=field.layouts,
        flops=flops,
        bytes=moved,
        least_seconds=max(flops / most_flops, moved / most_bytes),
        peak_bytes=peak_bytes,
        our_samples=our_samples,
    )


class _Field:
    """Holds each contender's fastest call, all of them checked."""

    def __init__(self, bench: Cpu, checker: Checker, inputs: dict[str, list[Tensor]]) -> None:
        self._bench, self._checker, self._inputs = bench, checker, inputs
        self._tried: dict[Entry, tuple[Checked, Timer]] = {}
        self.checked: dict[str, Checked] = {}
        self.timers: dict[str, Timer] = {}
        self.layouts: dict[str, str] = {}

    def enter(self, name: str, functions: Sequence[Function], layouts: Sequence[str]) -> None:
        """Try each function on each layout, and keep the fastest under this name."""
        entries = list(itertools.product(functions, layouts))
        for function, layout in entries:
            if (function, layout) not in self._tried:
                checked = self._checker.check(name, function, self._inputs[layout])
                self._tried[function, layout] = checked, self._bench.timer(checked.call)
        winner = fastest({entry: self._tried[entry][1] for entry in entries})
        self.checked[name], self.timers[name] = self._tried[winner]
        self.layouts[name] = winner[1]


def _compile(workload: Workload) -> Function:
    torch.compiler.reset()
    # For attention that is torch's fused kernel, as its compiler's users would write it.
    is_attention = workload.op in ("sliced_attention", "multi_head_attention")
    return torch.compile(workload.by_hand[0] if is_attention else workload.published, dynamic=False)


def _work(function: Function, inputs: list[Tensor], backward: bool) -> tuple[int, int]:
    """Return the FLOPs of a call, and the bytes that it must read and write."""
    with FlopCounterMode(display=False, custom_mapping=FORMULAS) as counter:
        out = function(*inputs)
    flops, read = counter.get_total_flops(), sum(tensor.nbytes for tensor in inputs)
    return (3 * flops, 3 * read + 2 * out.nbytes) if backward else (flops, read + out.nbytes)
