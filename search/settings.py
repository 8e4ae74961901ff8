"""How a search is run."""

from typing import Any, Literal

from pydantic import Field

from uavkernels.search.space import SearchSpace
from uavkernels.settings import Settings

Sampling = Literal["uniform", "max", "sandwich"]


class SearchSettings(Settings):
    """The defaults for evolution are the paper's constants."""

    sampling: Sampling = "uniform"
    supernet_epochs: int = Field(default=200, ge=1)
    finetune_epochs: int = Field(default=50, ge=1)
    population: int = Field(default=50, ge=2)
    parents: int = Field(default=10, ge=1)
    generations: int = Field(default=20, ge=0)  # Of offspring, after the random first one.
    min_parameters: int = Field(default=8_000_000, ge=0)
    max_parameters: int = Field(default=25_000_000, ge=1)
    max_latency_ms: float | None = Field(default=None, gt=0)
    fitness_share: float = Field(default=0.1, gt=0, le=0.5)
    calibration_inputs: int = Field(default=16, ge=0)


def supernet_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Less those that only the later stages read, which may change until a generation is scored."""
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
