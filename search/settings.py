"""How a search is run."""

import math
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
        "the smallest and two random ones, which learn the largest's maps too if their sizes "
        "vary.",
    )
    front: bool = Field(
        default=False,
        description="Whether to search for the most accurate model at every latency, and save "
        "each. Otherwise evolution seeks only the most accurate one within the limits.",
    )
    supernet_epochs: int = Field(
        default=200, ge=1, description="The number of epochs for which the supernet is trained."
    )
    finetune_epochs: int = Field(
        default=50,
        ge=1,
        description="The number of epochs for which the winner is fine-tuned. A teacher takes "
        "half of them.",
    )
    finetune_rate: float = Field(
        default=0.5, gt=0, description="The share of `learning_rate` at which fine-tuning runs."
    )
    distil: bool = Field(
        default=False,
        description="Whether a `front`'s winner learns from a teacher, if it must be faster than "
        "the model's own architecture. That is the best candidate at the model's own speed.",
    )
    population: int = Field(
        default=50, ge=2, description="The number of candidates in each generation."
    )
    parents: int = Field(
        default=10,
        ge=1,
        description="How many of the best candidates breed the next generation, if there is no "
        "`front`.",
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
        description="The most milliseconds that the winner may take for a whole frame of the data, "
        "on the searching device.",
    )
    min_speedup: float | None = Field(
        default=None,
        gt=0,
        description="How many times as fast as the model's own architecture the winner must be. "
        "With neither limit, it is 1 for a `front`, and otherwise any speed will do.",
    )
    least_gain: float = Field(
        default=0,
        ge=0,
        description="The AP by which a `front`'s candidate must beat the model's own architecture "
        "to win, where that is within the limits too.",
    )
    fitness_share: float = Field(
        default=0.1,
        gt=0,
        le=0.5,
        description="The share of the training images that is held out to score candidates.",
    )
    fitness_seen: float = Field(
        default=0,
        ge=0,
        lt=1,
        description="The share of the held-out images that give way, in scoring, to images from "
        "all over the rest. The held-out ones are a few scenes, which may be unusual.",
    )
    calibration_inputs: int = Field(
        default=16,
        ge=0,
        description="The number of training inputs from which each candidate's BatchNorm "
        "statistics are estimated anew. 0 keeps those of the supernet, unless the sizes vary.",
    )

    def limit_ms(self, reference_ms: float) -> float:
        """Work out how long the winner may take for a frame.

        Args:
            reference_ms: How long the model's own architecture takes.

        Returns:
            The milliseconds, which are infinite if any speed will do.
        """
        limits = [self.max_latency_ms, self.min_speedup and reference_ms / self.min_speedup]
        return min(filter(None, limits), default=reference_ms if self.front else math.inf)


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
        depths=(1, 2),
        mlp_ratios=(1, 2),
        head_counts=(4,),
        encoder_widths=(32, 64),
        stage_counts=(1,),
        p2_widths=(16, 32),
        p3_widths=(32, 48, 64),
        p4_widths=(48, 64, 96),
        p5_widths=(64, 96),
        p3_depths=(0, 1),
        p4_depths=(1, 2, 3),
        p5_depths=(1, 2),
        neck_widths=(32, 64),
        neck_depths=(0, 1),
        largest_kernels=(3, 5, 7),
        decoder_depths=(1, 2),
        query_counts=(20, 40, 80),  # More spare a crowd its second look.
        input_scales=(0.5, 0.667, 0.75, 0.833, 1, 1.25),
    )
    settings = SearchSettings(
        front=True,
        supernet_epochs=40,
        finetune_epochs=70,
        finetune_rate=1,
        distil=True,
        population=12,
        parents=4,
        generations=5,
        min_parameters=0,
        least_gain=0.01,
        fitness_share=0.15,
        fitness_seen=0.5,
        calibration_inputs=64,
    )
    return space, settings
