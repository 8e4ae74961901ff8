"""Works out a GPU call once for each kind of input, and then only repeats its steps.

An op's GPU code never reads a tensor's values. So the same shapes, strides, types, alignment and
options always lead to the same allocations, launches and torch calls. Those are noted in a script,
which is all that later calls run.
"""

import operator
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from uavkernels.ops.gpu.matrices import WIDEST_VECTOR
from uavkernels.ops.gpu.operation import tensors_of
from uavkernels.ops.torch_internals import function_modes_enabled, tree_map_only

_ALLOCATIONS = (Tensor.new_empty, torch.empty_like)
_CONVERSIONS = (Tensor.contiguous, Tensor.float, Tensor.to)
_ALIGNMENT = 4 * WIDEST_VECTOR  # The bytes of the widest load that a kernel asks about.


def describe(arguments: Sequence[Any], kind: list[Any], tensors: list[Tensor]) -> None:
    """Add to `kind` all that a script depends on, and to `tensors` those that it runs on."""
    for each in arguments:
        if isinstance(each, Tensor):
            kind += each.shape, each.stride(), each.dtype, each.data_ptr() % _ALIGNMENT
            tensors.append(each)
        elif not isinstance(each, (list, tuple)):
            kind.append(each)
        elif each and isinstance(each[0], Tensor):
            describe(each, kind, tensors)
        else:
            kind.append(tuple(each))


class _Step(NamedTuple):
    """Does `values[result] = function(*values[arguments])`, in a script's list of values."""

    function: Callable[..., Any]
    arguments: list[int]
    result: int
    is_view: bool


class Script:
    """Repeats the steps of `function(*arguments)`, given the tensors among such arguments.

    Making it runs the torch calls once, but none of our kernels, whose outputs stay unwritten.
    """

    def __init__(self, function: Callable[..., Any], arguments: Sequence[Any]) -> None:
        # New objects, so that a tensor that is given twice counts as two.
        arguments = tree_map_only(Tensor, Tensor.detach, arguments)
        inputs = tensors_of(arguments)
        recorder = _Recorder(inputs)
        _recording.recorder = recorder
        try:
            with function_modes_enabled(), recorder:
                result = function(*arguments)
        finally:
            _recording.recorder = None
        # A result that the recorder did not see being made would be the same on every call.
        assert all(recorder.place_of(tensor) in recorder.made for tensor in tensors_of([result]))
        self._result = recorder.place_of(result)
        self._other_values = recorder.values[len(inputs) :]

        self._steps: list[tuple[Any, ...]] = []
        needed = {self._result}
        for step in reversed(recorder.steps):
            if step.is_view and step.result not in needed:
                continue
            # A temporary is dropped after its last use, as it would be in plain code.
            spent = {*step.arguments, step.result} - needed
            spent &= recorder.made
            needed.update(step.arguments)
            # With two spare indices, a getter always gives a tuple.
            take = operator.itemgetter(*step.arguments, 0, 0)
            self._steps.insert(0, (step.function, take, step.result, tuple(spent)))

    def run(self, tensors: list[Tensor]) -> Any:
        values = tensors + self._other_values
        for function, take, result, spent in self._steps:
            values[result] = function(*take(values)[:-2])
            for place in spent:
                values[place] = None
        return values[self._result]


class _Recorder(TorchFunctionMode):
    """Notes the torch calls and the launches. Each input, constant and result has its place."""

    def __init__(self, inputs: list[Tensor]) -> None:
        super().__init__()
        self.values: list[Any] = [None] * len(inputs)
        self.steps: list[_Step] = []
        self.made: set[int] = set()
        self._places = WeakIdKeyDictionary({tensor: i for i, tensor in enumerate(inputs)})
        self._same_start: dict[int, int] = {}  # For a view, a tensor that begins where it does.

    def __torch_function__(
        self, function: Any, types: Any, arguments: Any = (), named: Any = None
    ) -> Any:
        named = named or {}
        result = function(*arguments, **named)
        if function in _ALLOCATIONS:
            allocate = partial(Tensor.new_empty_strided, dtype=result.dtype)
            layout = map(self.place_of, (result.shape, result.stride()))
            self._places[result] = self._add(allocate, [0, *layout])
        elif function in _CONVERSIONS and result is arguments[0]:
            pass  # There was nothing to convert.
        elif result is None or tensors_of([result]):  # Any other call asks for a size or the like.
            self._add_call(function, arguments, named, result)
        return result

    def _add_call(self, function: Any, arguments: Any, named: dict[str, Any], result: Any) -> None:
        if named and not tensors_of([named]):
            function, named = partial(function, **named), {}
        places = [self.place_of(each) for each in (*arguments, *named.values())]
        source = arguments[0]
        is_view = _is_view(result, source)
        if named:
            function = partial(_call_with_names, function, tuple(named))
        place = self._add(function, places, is_view)
        if is_view and (result.data_ptr(), result.dtype) == (source.data_ptr(), source.dtype):
            self._same_start[place] = self._same_start.get(places[0], places[0])
        if isinstance(result, Tensor):
            # A call that gives back its own tensor, as `zero_` does, leaves it in its place.
            self._places.setdefault(result, place)
        elif result is not None:
            for index, part in enumerate(result):
                self._places[part] = self._add(operator.itemgetter(index), [place])

    def add_launch(self, launch: Callable[..., None], arguments: Sequence[Any]) -> None:
        """A kernel takes only a tensor's address and type, so most views need not be made."""
        places = [self.place_of(each) for each in arguments]
        self._add(launch, [self._same_start.get(place, place) for place in places])

    def place_of(self, value: Any) -> int:
        if isinstance(value, Tensor) and value in self._places:
            return self._places[value]
        if isinstance(value, (list, tuple)) and tensors_of(value):
            places = [self.place_of(each) for each in value]
            return self._add(partial(_gather, type(value)), places)
        self.values.append(value)  # A number, an option, or a table that never changes.
        return len(self.values) - 1

    def _add(self, function: Callable[..., Any], places: list[int], is_view: bool = False) -> int:
        result = self.place_of(None)
        self.made.add(result)
        self.steps.append(_Step(function, places, result, is_view))
        return result


def _is_view(result: Any, source: Any) -> bool:
    if not (isinstance(result, Tensor) and isinstance(source, Tensor)) or result is source:
        return False
    return result.untyped_storage() is source.untyped_storage()


def _call_with_names(function: Callable[..., Any], names: tuple[str, ...], *values: Any) -> Any:
    count = len(values) - len(names)
    return function(*values[:count], **dict(zip(names, values[count:], strict=True)))


def _gather(container: type, *items: Any) -> Any:
    return container(items)


class _Recording(threading.local):
    recorder: _Recorder | None = None


_recording = _Recording()


def submit(launch: Callable[..., None], arguments: Sequence[Any]) -> None:
    """Add `launch(*arguments)` to the script that this thread is making, or else run it now."""
    if _recording.recorder is None:
        launch(*arguments)
    else:
        _recording.recorder.add_launch(launch, arguments)
