"""The steps of a plan. Each element of a buffer is written once, before any step reads it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

from torch import Tensor

from uavkernels.models.deploy.plan.views import Buffer, View
from uavkernels.ops.torch_internals import tree_map_only

# Both are in the order of the C++ enums of the same names.
Activation = IntEnum("Activation", "NONE RELU SILU GELU SIGMOID TANH LOGIT", start=0)
Operation = IntEnum("Operation", "COPY ADD SUBTRACT MULTIPLY DIVIDE MAXIMUM MINIMUM", start=0)

Pair = tuple[int, int]  # Rows and columns.
Windows = list[tuple[int, int]]  # For each output, its first input and the one past its last.


@dataclass(eq=False)
class Step:
    outputs: list[View]
    inputs: list[View | None]

    def reads(self) -> list[Buffer]:
        return [view.buffer for view in self.inputs if view and not view.is_constant]

    def writes(self) -> list[Buffer]:
        return [view.buffer for view in self.outputs]

    def input(self, index: int = 0) -> View:
        """Return an input that is never absent."""
        view = self.inputs[index]
        assert view is not None
        return view


@dataclass(frozen=True)
class Input:
    """Stands for one of a step's inputs among the arguments of a call."""

    index: int


@dataclass(eq=False)
class TorchCall(Step):
    """A PyTorch op. One that no kernel replaces runs in PyTorch."""

    op: Any
    arguments: tuple[tuple[Any, ...], dict[str, Any]]

    def bind(self, inputs: Sequence[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Return the op's arguments, with these in the places of its inputs."""
        return tree_map_only(Input, lambda place: inputs[place.index], self.arguments)


@dataclass(eq=False)
class KernelCall(Step):
    """A call of one of the kernels of csrc/cpu/kernels/steps.cpp, which nothing is folded into."""

    kernel: str
    integers: Sequence[int] = ()
    reals: Sequence[float] = ()


@dataclass(eq=False)
class Pixels(Step):
    """Looks each uint8 value up in a table (3, 256), and pads the image with black."""

    table: Tensor
    size: Pair


@dataclass(eq=False)
class Convolution(Step):
    """Computes `activation(conv(x) + before) * scale + shift + after`.

    Its inputs are x, before and after. The last two and its output are (pixels, channels).
    """

    weight: Tensor
    bias: Tensor
    out_size: Pair
    stride: Pair = (1, 1)
    padding: Pair = (0, 0)  # Above and to the left. The output's size implies the rest.
    depthwise: bool = False
    activation: Activation = Activation.NONE
    scale: float = 1.0
    shift: float = 0.0


@dataclass(eq=False)
class Elementwise(Step):
    """Computes `activation(operation(a, b))`. Its views have one shape, in the output's order."""

    operation: Operation = Operation.COPY
    activation: Activation = Activation.NONE

    @property
    def is_copy(self) -> bool:
        return self.operation == Operation.COPY and self.activation == Activation.NONE


@dataclass(eq=False)
class Pool(Step):
    """Takes the maximum or the mean of each window. Windows of one pixel enlarge a map."""

    maximum: bool
    rows: Windows
    columns: Windows


@dataclass(eq=False)
class Pad(Step):
    """Copies a map to `corner` of a larger one, which is otherwise filled with a value."""

    corner: Pair
    value: float


@dataclass
class Graph:
    """The steps for one image, and the views that hold their results."""

    steps: list[Step]
    results: list[View]
    selections: list[Buffer] = field(default_factory=list)  # Each top-k's values and indices.

    def count_readers(self) -> Counter[Buffer]:
        """Count how often each buffer is read, by a step or as a result."""
        reads = [buffer for step in self.steps for buffer in step.reads()]
        return Counter(reads + [view.buffer for view in self.results])
