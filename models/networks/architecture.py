"""The part of AutoUAVFormer that a search chooses."""

from dataclasses import dataclass
from typing import Annotated, Self

from pydantic import PlainSerializer, PlainValidator


@dataclass(frozen=True, order=True)
class Architecture:
    """Written as in the paper: {depth; MLP ratios; heads; width; MKCD stages}."""

    mlp_ratios: tuple[int, ...]
    heads: tuple[int, ...]
    width: int
    stages: int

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
        ratios, heads = (",".join(map(str, genes)) for genes in (self.mlp_ratios, self.heads))
        return f"{{{self.depth}; {ratios}; {heads}; {self.width}; {self.stages}}}"

    @classmethod
    def parse(cls, text: object) -> Self:
        try:
            groups = [
                tuple(map(int, group.split(","))) for group in str(text).strip("{} ").split(";")
            ]
            (depth,), mlp_ratios, heads, (width,), (stages,) = groups
        except ValueError:
            raise ValueError(f"{text!r} is not of the form {{2; 5,1; 4,1; 352; 2}}") from None
        if depth != len(mlp_ratios):
            raise ValueError(f"{text!r} needs one MLP ratio for each of its {depth} layers")
        return cls(mlp_ratios, heads, width, stages)


ArchitectureText = Annotated[Architecture, PlainValidator(Architecture.parse), PlainSerializer(str)]
