"""How a search is run."""

from typing import Any, Literal

from pydantic import Field

from uavkernels.search.space import SearchSpace
from uavkernels.settings import Settings

Sampling = Literal["uniform", "max", "sandwich"]


class SearchSettings(Settings):
    """Holds the settings of an architecture search. Those of the evolution default to the paper's.

    Each field is a keyword argument, here and in `search`, and carries its own description.
    """

    sampling: Sampling = Field(
        default="uniform",
        description="Which candidates each supernet step trains. `uniform` takes a random one. "
        "`max` takes the largest, as the paper does. `sandwich` takes the largest, "
        "the smallest and two random ones.",
    )
    supernet_epochs: int = Field(
        default=200, ge=1, description="The number of epochs for which the supernet is trained."
    )
    finetune_epochs: int = Field(
        default=50, ge=1, description="The number of epochs for which the winner is fine-tuned."
    )
    population: int = Field(
        default=50, ge=2, description="The number of candidates in each generation."
    )
    parents: int = Field(
        default=10, ge=1, description="How many of the best candidates breed the next generation."
    )
    generations: int = Field(
        default=20,
        ge=0,
        description="The number of generations of offspring, after the random first generation.",
    )
    min_parameters: int = Field(
        default=8_000_000,
        ge=0,
        description="The fewest parameters that a candidate may have, unfused and without its "
        "super-resolution branch.",
    )
    max_parameters: int = Field(
        default=25_000_000,
        ge=1,
        description="The most parameters that a candidate may have, unfused and without its "
        "super-resolution branch.",
    )
    max_latency_ms: float | None = Field(
        default=None,
        gt=0,
        description="The most milliseconds that a fused candidate may take for one input on the "
        "searching device, as the median of 5 runs. By default there is no limit.",
    )
    fitness_share: float = Field(
        default=0.1,
        gt=0,
        le=0.5,
        description="The share of the training images that is held out to score candidates.",
    )
    calibration_inputs: int = Field(
        default=16,
        ge=0,
        description="The number of training inputs from which each candidate's BatchNorm "
        "statistics are estimated anew. 0 keeps those of the supernet.",
    )


def supernet_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Return only the settings that shape the supernet's training.

    The others may still change until a generation has been scored.
    """
    later = SearchSettings.model_fields.keys() - {"sampling", "supernet_epochs", "fitness_share"}
    return {name: value for name, value in settings.items() if name not in later}


def search_preset(model: str) -> tuple[SearchSpace, SearchSettings]:
    if not model.endswith("-nano"):
        return SearchSpace(), SearchSettings()
    space = SearchSpace(
        depths=(1, 2, 3, 4),
        mlp_ratios=(1, 2, 3, 4),
        head_counts=(1, 2, 4, 8),
        encoder_widths=(32, 48, 64, 80, 96),
    )
    settings = SearchSettings(
        supernet_epochs=15,
        finetune_epochs=10,
        population=12,
        parents=4,
        generations=5,
        min_parameters=0,
        max_parameters=800_000,
        calibration_inputs=32,
    )
    return space, settings
