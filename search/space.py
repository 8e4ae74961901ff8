"""The architectures that a search may choose from, and the ways to vary one."""

from random import Random
from typing import Annotated, Self

from pydantic import AfterValidator, Field, model_validator

from uavkernels.models.networks.architecture import Architecture
from uavkernels.models.networks.config.shared import Count, Width
from uavkernels.settings import OneOrMore, Settings

STRUCTURE_MUTATION, LAYER_MUTATION = 0.4, 0.2

_SORTED = AfterValidator(lambda choices: tuple(sorted(set(choices))))
Counts = Annotated[tuple[Count, ...], Field(min_length=1), OneOrMore, _SORTED]
Widths = Annotated[tuple[Width, ...], Field(min_length=1), OneOrMore, _SORTED]


class SearchSpace(Settings):
    """Holds the choices from which a search builds its candidates.

    Each field is a keyword argument, here and in `search`, and carries its own description. The
    defaults are the paper's Table 1, but go 8 layers deep, as half of its reported models do.
    """

    depths: Counts = Field(
        default=(1, 2, 3, 4, 5, 6, 7, 8),
        description="The numbers of encoder layers to choose from. `1,2,3,4,5,6` gives the "
        "paper's Table 1.",
    )
    mlp_ratios: Counts = Field(
        default=(1, 2, 3, 4, 5), description="The MLP ratios to choose from for each encoder layer."
    )
    head_counts: Counts = Field(
        default=(1, 2, 4, 8, 16, 32),
        description="The numbers of attention heads to choose from for each encoder layer. Each "
        "must divide every one of `encoder_widths`.",
    )
    encoder_widths: Widths = Field(
        default=(256, 288, 320, 352, 384, 416), description="The encoder widths to choose from."
    )
    stage_counts: Counts = Field(
        default=(1, 2), description="The numbers of MKCD stages in the neck to choose from."
    )

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if any(width % heads for width in self.encoder_widths for heads in self.head_counts):
            raise ValueError("each of head_counts must divide each of encoder_widths")
        return self

    def _extreme(self, end: int) -> Architecture:
        depth = self.depths[end]
        ratios, heads = (self.mlp_ratios[end],) * depth, (self.head_counts[end],) * depth
        return Architecture(ratios, heads, self.encoder_widths[end], self.stage_counts[end])

    def smallest(self) -> Architecture:
        """Return the architecture with the lowest value of every gene."""
        return self._extreme(0)

    def largest(self) -> Architecture:
        """Return the architecture with the highest value of every gene, which is the supernet's."""
        return self._extreme(-1)

    def sample(self, random: Random) -> Architecture:
        """Draw each gene at random.

        Args:
            random: The source of random choices.

        Returns:
            An architecture of this space.
        """
        depth = random.choice(self.depths)
        return Architecture(
            tuple(random.choices(self.mlp_ratios, k=depth)),
            tuple(random.choices(self.head_counts, k=depth)),
            random.choice(self.encoder_widths),
            random.choice(self.stage_counts),
        )

    def mutate(self, parent: Architecture, random: Random) -> Architecture:
        """Draw some of an architecture's genes anew.

        Args:
            parent: An architecture of this space.
            random: The source of random choices.

        Returns:
            The mutant, which may equal its parent.
        """

        def structure(gene: int, choices: tuple[int, ...]) -> int:
            return random.choice(choices) if random.random() < STRUCTURE_MUTATION else gene

        def layers(genes: tuple[int, ...], choices: tuple[int, ...]) -> tuple[int, ...]:
            return tuple(
                genes[i]
                if i < len(genes) and random.random() >= LAYER_MUTATION
                else random.choice(choices)
                for i in range(depth)
            )

        depth = structure(parent.depth, self.depths)
        return Architecture(
            layers(parent.mlp_ratios, self.mlp_ratios),
            layers(parent.heads, self.head_counts),
            structure(parent.width, self.encoder_widths),
            structure(parent.stages, self.stage_counts),
        )

    def shrink(self, architecture: Architecture, random: Random) -> Architecture:
        """Take one random step towards the smallest architecture.

        Args:
            architecture: An architecture of this space.
            random: The source of random choices.

        Returns:
            One that is no deeper and no wider.
        """

        def lower(gene: int, choices: tuple[int, ...]) -> int:
            return choices[max(0, choices.index(gene) - random.randrange(2))]

        depth = lower(architecture.depth, self.depths)
        return Architecture(
            tuple(lower(ratio, self.mlp_ratios) for ratio in architecture.mlp_ratios[:depth]),
            architecture.heads[:depth],
            lower(architecture.width, self.encoder_widths),
            lower(architecture.stages, self.stage_counts),
        )


def crossover(first: Architecture, second: Architecture, random: Random) -> Architecture:
    """Take each gene from either parent. The first gives the depth, and any layers left over."""

    def layers(own: tuple[int, ...], other: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(random.choice([gene, *other[i : i + 1]]) for i, gene in enumerate(own))

    return Architecture(
        layers(first.mlp_ratios, second.mlp_ratios),
        layers(first.heads, second.heads),
        random.choice([first.width, second.width]),
        random.choice([first.stages, second.stages]),
    )
