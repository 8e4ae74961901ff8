"""The architectures that a search may choose from, and the ways to vary one."""

from collections.abc import Callable, Collection, Sequence
from random import Random
from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field, model_validator

from uavkernels.models.networks.architecture import Architecture, Sizes
from uavkernels.models.networks.backbones import plain
from uavkernels.models.networks.config import AutoUAVFormerConfig
from uavkernels.models.networks.config.autouavformer import Depth, InputScale
from uavkernels.models.networks.config.shared import Count, Width
from uavkernels.settings import OneOrMore, Settings

STRUCTURE_MUTATION, LAYER_MUTATION = 0.4, 0.2

_SORTED = AfterValidator(lambda choices: tuple(sorted(set(choices))))
_SOME = Field(min_length=1)
Counts = Annotated[tuple[Count, ...], _SOME, OneOrMore, _SORTED]
Widths = Annotated[tuple[Width, ...], _SOME, OneOrMore, _SORTED]
Depths = Annotated[tuple[Depth, ...], _SOME, OneOrMore, _SORTED]
Scales = Annotated[tuple[InputScale, ...], _SOME, OneOrMore, _SORTED]
Queries = Annotated[tuple[Annotated[int, Field(ge=1, le=100_000)], ...], _SOME, OneOrMore, _SORTED]

# Each of an architecture's sizes, and the fields of the space that its numbers are chosen from.
SIZE_FIELDS = {
    "backbone_widths": ("p2_widths", "p3_widths", "p4_widths", "p5_widths"),
    "backbone_depths": ("p3_depths", "p4_depths", "p5_depths"),
    "neck_width": ("neck_widths",),
    "neck_depth": ("neck_depths",),
    "mkcd_kernels": ("largest_kernels",),
    "decoder_layers": ("decoder_depths",),
    "num_queries": ("query_counts",),
    "input_scale": ("input_scales",),
}


def _size_field(what: str) -> Any:
    return Field(default=None, description=f"{what} to choose from.")


class SearchSpace(Settings):
    """Holds the choices from which a search builds its candidates.

    Each field is a keyword argument, here and in `search`, and carries its own description. The
    defaults are the paper's Table 1, but go 8 layers deep, as half of its reported models do. The
    paper varies no other size, so those fields are None, which keeps the model's own.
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
    p2_widths: Widths | None = _size_field("The widths of `plain_nano` at stride 4")
    p3_widths: Widths | None = _size_field("The widths of `plain_nano` at stride 8")
    p4_widths: Widths | None = _size_field("The widths of `plain_nano` at stride 16")
    p5_widths: Widths | None = _size_field("The widths of `plain_nano` at stride 32")
    p3_depths: Depths | None = _size_field("The depths of `plain_nano` at stride 8")
    p4_depths: Depths | None = _size_field("The depths of `plain_nano` at stride 16")
    p5_depths: Depths | None = _size_field("The depths of `plain_nano` at stride 32")
    neck_widths: Widths | None = _size_field("The values of `neck_width`")
    neck_depths: Depths | None = _size_field("The values of `neck_depth`")
    largest_kernels: Counts | None = Field(
        default=None,
        description="The sides of MKCD's largest kernel to choose from. A candidate has every odd "
        "kernel from 3 up to that one.",
    )
    decoder_depths: Counts | None = _size_field("The values of `decoder_layers`")
    query_counts: Queries | None = _size_field("The values of `num_queries`")
    input_scales: Scales | None = _size_field("The values of `input_scale`")

    @model_validator(mode="after")
    def _check_choices(self) -> Self:
        if any(width % heads for width in self.encoder_widths for heads in self.head_counts):
            raise ValueError("each of head_counts must divide each of encoder_widths")
        if any(side < 3 or side % 2 == 0 for side in self.largest_kernels or ()):
            raise ValueError("each of largest_kernels must be odd, and at least 3")
        for fields in SIZE_FIELDS.values():
            if len({getattr(self, field) is None for field in fields}) > 1:
                raise ValueError(f"give all of {', '.join(fields)}, or none of them")
        return self

    @property
    def size_choices(self) -> dict[str, tuple[float, ...]]:
        """Return the choices of each field that varies more than the encoder and the stages."""
        fields = [field for fields in SIZE_FIELDS.values() for field in fields]
        return {field: getattr(self, field) for field in fields if getattr(self, field)}

    def without(self, options: Collection[str]) -> Self:
        """Stop varying some sizes, so that every candidate has the model's own.

        Args:
            options: Names of the config's options. Those that no space varies are passed over.

        Returns:
            The smaller space.
        """
        fields = [field for name in options for field in SIZE_FIELDS.get(name, ())]
        return self.replace(**dict.fromkeys(fields))

    def _with_sizes(self, choose: Callable[[str, tuple[float, ...]], float]) -> Sizes:
        return _sizes_of({field: choose(field, own) for field, own in self.size_choices.items()})

    def _extreme(self, end: int) -> Architecture:
        depth = self.depths[end]
        ratios, heads = (self.mlp_ratios[end],) * depth, (self.head_counts[end],) * depth
        sizes = self._with_sizes(lambda _, choices: choices[end])
        return Architecture(ratios, heads, self.encoder_widths[end], self.stage_counts[end], sizes)

    def smallest(self) -> Architecture:
        """Return the architecture with the lowest value of every gene."""
        return self._extreme(0)

    def largest(self) -> Architecture:
        """Return the architecture with the highest value of every gene, which is the supernet's."""
        return self._extreme(-1)

    def nearest(self, config: AutoUAVFormerConfig) -> Architecture:
        """Find the architecture of this space that is most like a model's own.

        Args:
            config: The model's config.

        Returns:
            The model's own architecture and sizes, if the space has them.
        """

        def near(gene: float, choices: Sequence[Any]) -> Any:
            return min(choices, key=lambda choice: abs(choice - gene))

        def layers(genes: tuple[int, ...], choices: tuple[int, ...]) -> tuple[int, ...]:
            return tuple(near(genes[i % len(genes)], choices) for i in range(depth))

        stated = {
            "backbone_widths": config.backbone_widths or plain.WIDTHS,
            "backbone_depths": config.backbone_depths or plain.DEPTHS,
            "neck_width": (config.neck_width or config.width,),
            "neck_depth": (config.neck_depth,),
            "mkcd_kernels": config.mkcd_kernels,
            "decoder_layers": (config.decoder_layers,),
            "num_queries": (config.num_queries,),
            "input_scale": (config.input_scale,),
        }
        own, genes = config.architecture, size_genes(tuple(stated.items()))
        depth = near(own.depth, self.depths)
        return Architecture(
            layers(own.mlp_ratios, self.mlp_ratios),
            layers(own.heads, self.head_counts),
            near(own.width, self.encoder_widths),
            near(own.stages, self.stage_counts),
            self._with_sizes(lambda field, choices: near(genes[field], choices)),
        )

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
            self._with_sizes(lambda _, choices: random.choice(choices)),
        )

    def mutate(self, parent: Architecture, random: Random) -> Architecture:
        """Draw some of an architecture's genes anew.

        Args:
            parent: An architecture of this space.
            random: The source of random choices.

        Returns:
            The mutant, which may equal its parent.
        """

        def structure(gene: Any, choices: Sequence[Any]) -> Any:
            return random.choice(choices) if random.random() < STRUCTURE_MUTATION else gene

        def layers(genes: tuple[int, ...], choices: tuple[int, ...]) -> tuple[int, ...]:
            return tuple(
                genes[i]
                if i < len(genes) and random.random() >= LAYER_MUTATION
                else random.choice(choices)
                for i in range(depth)
            )

        depth, own = structure(parent.depth, self.depths), size_genes(parent.sizes)
        return Architecture(
            layers(parent.mlp_ratios, self.mlp_ratios),
            layers(parent.heads, self.head_counts),
            structure(parent.width, self.encoder_widths),
            structure(parent.stages, self.stage_counts),
            self._with_sizes(lambda field, choices: structure(own[field], choices)),
        )

    def shrink(self, architecture: Architecture, random: Random) -> Architecture:
        """Take one random step towards the smallest architecture.

        Args:
            architecture: An architecture of this space.
            random: The source of random choices.

        Returns:
            One that is no deeper and no wider.
        """

        def lower(gene: Any, choices: Sequence[Any]) -> Any:
            return choices[max(0, choices.index(gene) - random.randrange(2))]

        depth, own = lower(architecture.depth, self.depths), size_genes(architecture.sizes)
        return Architecture(
            tuple(lower(ratio, self.mlp_ratios) for ratio in architecture.mlp_ratios[:depth]),
            architecture.heads[:depth],
            lower(architecture.width, self.encoder_widths),
            lower(architecture.stages, self.stage_counts),
            self._with_sizes(lambda field, choices: lower(own[field], choices)),
        )


def size_genes(sizes: Sizes) -> dict[str, float]:
    """Return the choice that some sizes make in each field of the space."""
    genes: dict[str, float] = {}
    for name, values in sizes:
        chosen = [max(values)] if name == "mkcd_kernels" else values
        genes.update(zip(SIZE_FIELDS[name], chosen, strict=True))
    return genes


def _sizes_of(genes: dict[str, float]) -> Sizes:
    sizes = {
        name: tuple(genes[field] for field in fields)
        for name, fields in SIZE_FIELDS.items()
        if fields[0] in genes
    }
    if "largest_kernels" in genes:
        sizes["mkcd_kernels"] = tuple(range(3, int(genes["largest_kernels"]) + 1, 2))
    return tuple(sizes.items())


def crossover(first: Architecture, second: Architecture, random: Random) -> Architecture:
    """Take each gene from either parent. The first gives the depth, and any layers left over."""

    def layers(own: tuple[int, ...], other: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(random.choice([gene, *other[i : i + 1]]) for i, gene in enumerate(own))

    own, other = size_genes(first.sizes), size_genes(second.sizes)
    return Architecture(
        layers(first.mlp_ratios, second.mlp_ratios),
        layers(first.heads, second.heads),
        random.choice([first.width, second.width]),
        random.choice([first.stages, second.stages]),
        _sizes_of({field: random.choice([own[field], other[field]]) for field in own}),
    )
