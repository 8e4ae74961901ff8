"""The part of AutoUAVFormer that a search chooses."""

from dataclasses import dataclass, replace
from typing import Annotated, Self

from pydantic import PlainSerializer, PlainValidator

# The options of the config that an architecture may state beside the paper's five groups.
SIZE_NAMES = (
    "backbone_widths",
    "backbone_depths",
    "neck_width",
    "neck_depth",
    "mkcd_kernels",
    "decoder_layers",
    "num_queries",
    "input_scale",
)
Sizes = tuple[tuple[str, tuple[float, ...]], ...]


@dataclass(frozen=True, order=True)
class Architecture:
    """Written as in the paper: {depth; MLP ratios; heads; width; MKCD stages}.

    Further groups are its `sizes`: options of the config, as in {1; 2; 4; 64; 1; neck_width=32}.
    """

    mlp_ratios: tuple[int, ...]
    heads: tuple[int, ...]
    width: int
    stages: int
    sizes: Sizes = ()  # In the order of SIZE_NAMES.

    def __post_init__(self) -> None:
        counts = (self.depth, self.stages, *self.mlp_ratios, *self.heads)
        if not (1 <= self.width <= 8192 and all(1 <= count <= 64 for count in counts)):
            raise ValueError(f"{self} needs a width from 1 to 8192, and other numbers from 1 to 64")
        if len(self.heads) != self.depth or any(self.width % heads for heads in self.heads):
            raise ValueError(f"{self} needs, for each layer, a head count that divides the width")

    @property
    def depth(self) -> int:
        return len(self.mlp_ratios)

    def __str__(self) -> str:
        groups = [self.depth, listed(self.mlp_ratios), listed(self.heads), self.width, self.stages]
        groups += [f"{name}={listed(values)}" for name, values in self.sizes]
        return "{" + "; ".join(map(str, groups)) + "}"

    def as_options(self) -> dict[str, object]:
        """Return the config's options that it stands for, with each size under its own name."""
        sizes = {name: values if len(values) > 1 else values[0] for name, values in self.sizes}
        return {"architecture": replace(self, sizes=()), **sizes}

    @classmethod
    def parse(cls, text: object) -> Self:
        groups = str(text).strip("{} ").split(";")
        try:
            numbers = [tuple(map(int, group.split(","))) for group in groups[:5]]
            (depth,), mlp_ratios, heads, (width,), (stages,) = numbers
        except ValueError:
            raise ValueError(f"{text!r} is not of the form {{2; 5,1; 4,1; 352; 2}}") from None
        if depth != len(mlp_ratios):
            raise ValueError(f"{text!r} needs one MLP ratio for each of its {depth} layers")
        return cls(mlp_ratios, heads, width, stages, _parse_sizes(groups[5:]))


def listed(numbers: tuple[float, ...]) -> str:
    """Return numbers as a user would type them."""
    return ",".join(str(number).removesuffix(".0") for number in numbers)


def _parse_sizes(groups: list[str]) -> Sizes:
    sizes: dict[str, tuple[float, ...]] = {}
    for group in map(str.strip, groups):
        name, _, values = map(str.strip, group.partition("="))
        if name not in SIZE_NAMES or name in sizes:
            raise ValueError(f"{group!r} must set one of {', '.join(SIZE_NAMES)}, each only once")
        try:
            sizes[name] = tuple(map(float, values.split(",")))
        except ValueError:
            raise ValueError(f"{group!r} needs numbers after the name, as in {name}=2") from None
    return tuple((name, sizes[name]) for name in SIZE_NAMES if name in sizes)


ArchitectureText = Annotated[Architecture, PlainValidator(Architecture.parse), PlainSerializer(str)]
