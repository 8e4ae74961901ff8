"""Records the ops that a network runs on one image. What the image does not reach is constant."""

import threading
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn

from uavkernels.models.deploy.plan.steps import Graph, Input, Pixels, Step, TorchCall
from uavkernels.models.deploy.plan.views import Buffer, View, view_of
from uavkernels.models.deploy.torch_runner import to_inputs
from uavkernels.ops.torch_internals import EagerDispatchMode, tree_leaves, tree_map_only

aten = torch.ops.aten
# These read only their input's shape and type.
_FACTORIES = {aten.new_ones, aten.new_zeros, aten.new_full, aten.ones_like, aten.zeros_like}

# Entering and leaving a dispatch mode changes flags that all threads share.
_in_a_mode = threading.Lock()


class PlanError(Exception):
    """The network does something that a plan cannot repeat."""


class Outcome(NamedTuple):
    """Holds a network's results for one image, and the values and indices of each top-k."""

    results: list[Tensor]
    selections: list[Tensor]


class _Recorder(EagerDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.graph = Graph([], [])
        self.selections: list[Tensor] = []
        # By storage, so that views need no steps. It keeps no tensor alive.
        self._by_storage: WeakKeyDictionary[Any, Buffer] = WeakKeyDictionary()

    def depends_on_image(self, tensor: Tensor) -> bool:
        return tensor.untyped_storage() in self._by_storage

    def view(self, tensor: Tensor) -> View:
        buffer = self._by_storage.get(tensor.untyped_storage())
        if buffer is not None and buffer.dtype != tensor.dtype:
            raise PlanError("it reads a tensor as another type")
        return view_of(tensor, buffer)

    def new_view(self, tensor: Tensor) -> View:
        storage = tensor.untyped_storage()
        self._by_storage[storage] = Buffer(storage.nbytes() // tensor.element_size(), tensor.dtype)
        return self.view(tensor)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = op(*args, **kwargs)
        if op.is_view or torch.Tag.inplace_view in op.tags or op.overloadpacket in _FACTORIES:
            return result
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        if any(map(self.depends_on_image, tensors)):
            self._record(op, args, kwargs, tensors, tree_leaves(result))
        return result

    def _record(
        self, op: Any, args: Any, kwargs: Any, tensors: list[Tensor], results: list[Any]
    ) -> None:
        is_lookup = op is aten.index.Tensor and all(t.dtype == torch.int64 for t in tensors[1:])
        varies = torch.Tag.dynamic_output_shape in op.tags and not is_lookup
        if varies or not all(isinstance(result, Tensor) for result in results):
            raise PlanError(f"its ops depend on the image, through {op}")
        name, overload = op.__name__.split(".")
        if name.endswith("_"):
            # An op that overwrites a whole tensor is its pure twin, with a new buffer.
            pure = getattr(getattr(aten, name[:-1], None), overload, None)
            if pure is None or not self.depends_on_image(args[0]):
                raise PlanError(f"it changes a tensor in place, with {op}")
            if not self.view(args[0]).is_whole():
                raise PlanError(f"it changes part of a tensor in place, with {op}")
            op = pure
        elif any(a.untyped_storage() is b.untyped_storage() for a in results for b in tensors):
            if "out" in kwargs or len(results) > 1:
                raise PlanError(f"it writes into a given tensor, with {op}")
            return  # It is a view in all but name.

        inputs: list[View | None] = []

        def as_input(tensor: Tensor) -> Input:
            inputs.append(self.view(tensor))
            return Input(len(inputs) - 1)

        arguments = tree_map_only(Tensor, as_input, (args, kwargs))
        step = TorchCall([self.new_view(result) for result in results], inputs, op, arguments)
        self.graph.steps.append(step)
        if op is aten.topk.default:
            self.graph.selections += step.writes()
            self.selections += [tensor.clone() for tensor in results]


class _SelectionWatcher(EagerDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.selections: list[Tensor] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        if op is aten.topk.default:
            self.selections += [tensor.clone() for tensor in result]
        return result


@torch.inference_mode(False)
@torch.no_grad()
def run_eagerly(network: nn.Module, pixels: np.ndarray) -> Outcome:
    """Return what a network gives for uint8 pixels."""
    with _in_a_mode, _SelectionWatcher() as watcher:
        return Outcome(list(network(to_inputs(pixels, torch.device("cpu")))), watcher.selections)


@torch.inference_mode(False)  # In that mode, composite ops arrive undivided.
@torch.no_grad()
def record(network: nn.Module, pixels: np.ndarray) -> tuple[Graph, Outcome]:
    """Run a network on uint8 pixels (1, H, W, 3), and return its graph and what it gave."""
    recorder = _Recorder()
    images = to_inputs(pixels, torch.device("cpu"))
    table = (torch.arange(256, device="cpu").float() / 255).repeat(3, 1)
    graph = recorder.graph
    graph.steps.append(Pixels([recorder.new_view(images)], [], table, pixels.shape[1:3]))
    with _in_a_mode, recorder:
        results = list(network(images))
    if any(result.dtype != torch.float32 or len(result) != 1 for result in results):
        raise PlanError("its results are not float32 with one row for each image")
    graph.results = [recorder.view(result) for result in results]
    graph.steps = _needed_steps(graph)
    return graph, Outcome(results, recorder.selections)


def _needed_steps(graph: Graph) -> list[Step]:
    needed, steps = {view.buffer for view in graph.results}, []
    for step in reversed(graph.steps):
        if needed.intersection(step.writes()):
            needed.update(step.reads())
            steps.append(step)
    return steps[::-1]
