"""A stand-in for a CUDA device, which finds tensors on the wrong side and counts calls and waits.

    with stand_in_cuda() as gpu:
        model, images = model.to("cuda"), images.to("cuda")
        with gpu.counting() as counts:
            model(images).boxes.cpu()
    assert len(counts.syncs) == 1

Every tensor really is a CPU tensor. Some storages are marked as the device's, and Python sees
their tensors as on cuda:0. Our ops run their CPU kernels, as one call each. It holds for this
thread only, and has no graphs. Its one stream only records events, to count the waits for them. A
Python backward sees plain CPU tensors.
"""

import traceback
from collections import Counter
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from types import SimpleNamespace
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from uavkernels.ops import constants, dispatch
from uavkernels.ops.torch_internals import EagerDispatchMode

CUDA, CPU = torch.device("cuda:0"), torch.device("cpu")
_LAUNCH_NOTHING = {"_unsafe_view", "empty", "empty_like", "empty_strided", "new_empty"}
_LAUNCH_NOTHING |= {"new_empty_strided", "_record_function_enter_new", "_record_function_exit"}
# The host needs their result, or its size.
_WAIT = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "allclose", "bincount"}
_WAIT |= {"_unique2", "unique_dim", "unique_consecutive"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_MOVES = {Tensor.to, Tensor.cuda, Tensor.cpu}
_FROM_HOST_DATA = {torch.tensor, torch.as_tensor, Tensor.new_tensor}


class DeviceMismatchError(RuntimeError):
    pass


@dataclass
class Counts:
    calls: Counter = field(default_factory=Counter)  # By op, less views and allocations.
    syncs: list = field(default_factory=list)  # Where the host waited for the device.
    uploads: list = field(default_factory=list)  # Each one's dtype and number of elements.


def _is_marked(tensor, mark="on_stand_in"):
    with torch._C.DisableTorchFunction():
        return getattr(tensor.untyped_storage(), mark, False)


def _mark(result, mark="on_stand_in"):
    with torch._C.DisableTorchFunction():
        for tensor in _tensors(result):
            setattr(tensor.untyped_storage(), mark, True)
    return result


def _tensors(*items):
    found = []
    for item in items:
        if isinstance(item, Tensor):
            found.append(item)
        elif isinstance(item, (list, tuple)):
            found += _tensors(*item)
    return found


def _launches(op):
    return not op.is_view and op.overloadpacket.__name__ not in _LAUNCH_NOTHING


class CallCounter(EagerDispatchMode):
    """Counts the calls of ops on any device, by the same rule as the stand-in."""

    def __init__(self):
        super().__init__()
        self.calls = Counter()

    def __torch_dispatch__(self, op, types, arguments=(), named=None):
        if _launches(op):
            self.calls[op.overloadpacket.__name__] += 1
        return op(*arguments, **named or {})


class _Ops(EagerDispatchMode):
    """Sees every op, also in a backward pass. Results lie where the inputs do."""

    def __init__(self):
        super().__init__()
        self.counts = Counts()
        self.creates_on_device = False  # For ops with no inputs: what the Python call works on.
        self.copy_goes_to = None  # While a tensor changes sides.

    @contextmanager
    def counting(self):
        counts = self.counts = Counts()
        yield counts
        self.counts = Counts()

    def wait(self, cause):
        ours = [f for f in traceback.extract_stack() if "/torch/" not in f.filename]
        caller = next(frame for frame in reversed(ours) if frame.filename != __file__)
        self.counts.syncs.append(f"{cause} at {caller.filename}:{caller.lineno}")

    def transfer(self, source, non_blocking):
        if _is_marked(source):
            if not non_blocking:
                self.wait("a download")
            return
        self.counts.uploads.append((source.dtype, source.numel()))
        if not (non_blocking and _is_marked(source, "pinned")):
            self.wait("an upload that blocks or is not pinned")

    def __torch_dispatch__(self, op, types, arguments=(), named=None):
        named, name = named or {}, op.overloadpacket.__name__
        inputs = _tensors(*arguments, *named.values())
        if self.copy_goes_to is not None:
            result = op(*arguments, **named)
            return _mark(result) if self.copy_goes_to == CUDA else result
        on_device = any(map(_is_marked, inputs)) if inputs else self.creates_on_device
        if not on_device:
            return op(*arguments, **named)
        self._check(op, name, arguments, inputs)
        if _launches(op):
            self.counts.calls[name] += 1
        result = op(*arguments, **named)
        return result if name == "copy_" else _mark(result)

    def _check(self, op, name, arguments, inputs):
        on_host = [tensor for tensor in inputs if not _is_marked(tensor)]
        if name == "copy_":
            if on_host:
                self.transfer(arguments[1], non_blocking=any(arguments[2:]))
        elif name in _INDEXING and _is_marked(arguments[0]):
            if on_host or any(index.dtype == torch.bool for index in _tensors(arguments[1])):
                self.wait("indexing by a mask, or with an index or value from the host")
        elif any(tensor.dim() > 0 for tensor in on_host):
            shapes = [tuple(tensor.shape) for tensor in on_host]
            raise DeviceMismatchError(f"{op} mixes cuda:0 with CPU tensors of shapes {shapes}")
        elif name in _WAIT or op is torch.ops.aten.repeat_interleave.Tensor:
            self.wait(name)


class _Python(TorchFunctionMode):
    """Answers Python's questions about devices, and turns each request for CUDA into a mark."""

    def __init__(self, ops):
        super().__init__()
        self.ops = ops

    def __torch_function__(self, function, types, arguments=(), named=None):
        named = dict(named or {})
        if function.__name__ == "__get__":
            answers = {Tensor.device: CUDA, Tensor.is_cuda: True, Tensor.is_cpu: False}
            if function.__self__ in answers and _is_marked(arguments[0]):
                return answers[function.__self__]
            return function(*arguments)
        if function in _MOVES:
            return self._move(function, *arguments, **named)
        if function is Tensor.pin_memory:
            return _mark(arguments[0].clone(), "pinned")
        if function is Tensor.is_pinned:
            return _is_marked(arguments[0], "pinned")
        if function in (torch.device, torch._C._nn._parse_to):
            return function(*arguments, **named)

        on_device = any(map(_is_marked, _tensors(*arguments, *named.values())))
        if on_device and function in (Tensor.numpy, Tensor.__array__):
            raise DeviceMismatchError("a tensor on cuda:0 cannot become a NumPy array")
        if on_device and function is Tensor.tolist:
            self.ops.wait("tolist")
        if named.get("device") is not None:
            on_device, named["device"] = torch.device(named["device"]).type == "cuda", CPU
            if function.__name__.endswith("_like") or function.__name__.startswith("new_"):
                arguments = (self._unseen_copy(arguments[0], on_device), *arguments[1:])
        if named.pop("pin_memory", False):
            return _mark(function(*arguments, **named), "pinned")
        if on_device and function in _FROM_HOST_DATA:
            return self._move(Tensor.cuda, function(*arguments, **named))
        self.ops.creates_on_device = on_device
        try:
            return function(*arguments, **named)
        finally:
            self.ops.creates_on_device = False

    def _move(self, function, tensor, *arguments, **named):
        copy, layout = named.pop("copy", False), named.get("memory_format", torch.preserve_format)
        if function is not Tensor.to:
            device, dtype = CUDA if function is Tensor.cuda else CPU, None
            non_blocking = named.get("non_blocking", False)
        else:
            device, dtype, non_blocking, _ = torch._C._nn._parse_to(*arguments, **named)
            if any(map(_is_marked, _tensors(arguments))):
                device = CUDA
        if device is not None and (device.type == "cuda") != _is_marked(tensor):
            self.ops.transfer(tensor, non_blocking)
            tensor = self._unseen_copy(tensor, device.type == "cuda")
        return tensor.to(dtype or tensor.dtype, copy=copy, memory_format=layout)

    def _unseen_copy(self, tensor, on_device):
        with mock.patch.object(self.ops, "copy_goes_to", CUDA if on_device else CPU):
            return tensor.clone()


def _with_cpu_for_cuda(function):
    def call(*arguments, **named):
        arguments = ["cpu" if isinstance(a, str) and a == "cuda" else a for a in arguments]
        return function(*arguments, **named)

    return call


def _grouped_by_stand_in(group):
    def regroup(*arguments):
        groups = group(*arguments).items()
        return {(_tensors(own)[0].device, dtype): own for (_, dtype), own in groups}

    return regroup


@contextmanager
def stand_in_cuda():
    """Let this thread use the device "cuda". Yield an object whose `counting()` gives `Counts`."""
    ops, select, group = _Ops(), dispatch.select, torch._C._group_tensors_by_device_and_dtype

    def select_for_cpu(*arguments):
        with torch._C.DisableTorchFunction():
            return select(*arguments)

    event = SimpleNamespace(synchronize=lambda: ops.wait("an event"))
    stream = SimpleNamespace(record_event=lambda: event, wait_event=id, wait_stream=id)
    replacements = [
        (dispatch, "select", select_for_cpu),
        (constants, "run_on_new_thread", lambda function: function()),
        (torch.cuda, "is_current_stream_capturing", lambda: False),
        (torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=2**33)),
        (torch.cuda, "current_stream", lambda device=None: stream),
        (torch.cuda, "synchronize", lambda device=None: ops.wait("synchronize")),
        (torch.cuda.amp.common, "amp_definitely_not_available", lambda: False),
        (torch._C, "_group_tensors_by_device_and_dtype", _grouped_by_stand_in(group)),
        (torch.autocast, "__init__", _with_cpu_for_cuda(torch.autocast.__init__)),
        (torch, "is_autocast_enabled", _with_cpu_for_cuda(torch.is_autocast_enabled)),
        (torch, "get_autocast_dtype", _with_cpu_for_cuda(torch.get_autocast_dtype)),
    ]
    with ExitStack() as stack:
        for replacement in replacements:
            stack.enter_context(mock.patch.object(*replacement))
        stack.callback(constants.cached_table.cache_clear)
        with _Python(ops), ops:
            yield ops
