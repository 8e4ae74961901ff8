"""The search, as users call it."""

import os
import time
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from uavkernels.errors import InputError
from uavkernels.files import locked
from uavkernels.models.catalog import preset
from uavkernels.models.networks.backbones.plain import PLAIN_NAME
from uavkernels.models.networks.config import AutoUAVFormerConfig
from uavkernels.models.training.arguments import as_saved, check_length, configure
from uavkernels.models.training.folder import run_folder
from uavkernels.models.training.job import Job
from uavkernels.models.training.loop import TrainingResult
from uavkernels.models.training.ranks import join_ranks
from uavkernels.models.training.recipe import Recipe
from uavkernels.models.training.schedule import TimeLimit
from uavkernels.models.training.tiling_choice import may_choose_tiles
from uavkernels.search.budget import Budget
from uavkernels.search.evolution import Candidate, ranked
from uavkernels.search.extraction import Extractor
from uavkernels.search.fitness import hold_out
from uavkernels.search.plan import Plan, plan_by_epochs, plan_by_time
from uavkernels.search.settings import SearchSettings, search_preset
from uavkernels.search.space import SIZE_FIELDS, SearchSpace
from uavkernels.search.stages import Stages
from uavkernels.search.state import STATE_FILE, FrontModel, open_state, saved_search_settings
from uavkernels.search.supernet import Supernet
from uavkernels.settings import apply_options

STAGES = ("supernet", "evolve", "finetune")
_NOT_FOR_A_SEARCH = {
    "architecture": "the search chooses it",
    "epochs": "set supernet_epochs and finetune_epochs",
    "freeze": "a supernet's slices train every part",
    "mining_rounds": "a supernet has no one architecture to raise false alarms",
}


@dataclass(frozen=True)
class SearchResult:
    """Holds what a search found.

    Attributes:
        folder: Where its files are.
        candidates: Each scored architecture with its size, latency and AP, the best first.
        front: With the option `front`, those that are more accurate than every faster one, the
            fastest first. Each has a file of `weights` in the folder, and a `val_ap`.
        reference_ms: What the model's own architecture takes for a frame, once that is timed.
        winner: The most accurate candidate within the limits, once there are any.
        finetuned: The winner's weights and scores. It is None before that stage, and on all ranks
            but the first.
        teacher: The weights and scores of the model at the preset's speed, if a faster winner
            learned from one.
        rank: This process's number under `torchrun`, else 0.
    """

    folder: Path
    candidates: list[Candidate]
    finetuned: TrainingResult | None
    rank: int
    front: list[FrontModel]
    reference_ms: float | None
    winner: Candidate | None
    teacher: TrainingResult | None


def search(
    data: str | os.PathLike[str],
    model: str = "autouavformer",
    out: str | os.PathLike[str] | None = None,
    *,
    minutes: float | None = None,
    stage: str | None = None,
    resume: bool = False,
    pretrained: bool = False,
    format: str | None = None,
    device: str | None = None,
    workers: int | None = None,
    seed: int = 0,
    progress: bool = True,
    **options: Any,
) -> SearchResult:
    """Train a supernet, evolve an architecture in it, and fine-tune the winner.

    Args:
        data: The data set's folder or index file. With no val split, a fifth is held out.
        model: "autouavformer" or "autouavformer-nano".
        out: The folder for the search's files. By default it is a new one under `runs`.
        minutes: Fits the whole search into about this time.
        stage: Runs only "supernet", "evolve" or "finetune". The last two go on from `out`.
        resume: Whether to go on with the search in `out`.
        pretrained: Whether the backbone starts from timm's weights.
        format: The labels' format, where the data has several.
        device: Where to train. By default it is a CUDA GPU if there is one, else the CPU.
        workers: The number of processes that load data. By default there are none on a CPU,
            and on a GPU their number follows the cores.
        seed: Decides the initial weights, the order of the data and the augmentation.
        progress: Whether to show progress bars.
        **options: Changes to the model's config, its recipe, the space and the search's settings.

    Returns:
        The candidates, their front, and the fine-tuned winner.
    """
    start = time.monotonic()
    _check_arguments(model, minutes, stage, options)
    resume = resume or stage in STAGES[1:]
    ranks = join_ranks(device)
    folder = ranks.from_leader(lambda: _checked_folder(out, model, stage, resume))
    saved = ranks.from_leader(lambda: saved_search_settings(folder))
    config, recipe, space, settings = configure_search(model, options, saved)
    may_tile = may_choose_tiles(options, saved)
    # The leader trains alone, so the job knows of no ranks.
    job = Job.prepare(
        Path(data), config, recipe, ranks.device(device), workers, seed, format, may_tile=may_tile
    )
    held = hold_out(job, settings)
    space = _scaled_only_in_tiles(space, job, options)
    assert isinstance(job.config, AutoUAVFormerConfig)
    torch.manual_seed(seed)
    supernet = Supernet(job.config, space, settings.sampling, pretrained).to(job.device)
    asked = {"model": model, "minutes": minutes, "pretrained": pretrained, **job.settings()}
    asked |= space.model_dump() | settings.model_dump()

    def make_plan() -> Plan:
        Budget(Extractor(supernet, held, 0), settings).refuse_if_impossible()
        if minutes is None:
            return plan_by_epochs(job, held, settings)
        limit = TimeLimit(start, 60 * minutes)
        return plan_by_time(supernet, job, held, settings, limit, ranks.count)

    with locked(folder) if ranks.leads else nullcontext():
        state = ranks.from_leader(lambda: open_state(folder, asked, make_plan))
        stages = Stages(
            supernet, job, held, settings, state, folder, ranks, progress and ranks.leads
        )
        if stage in (None, "supernet"):
            ranks.from_leader(stages.train_supernet)
        stages.load_supernet()
        if stage in (None, "evolve"):
            stages.evolve()
        finetuned = teacher = None
        if ranks.leads and stage in (None, "finetune"):
            finetuned, teacher = stages.finetune()
    state = stages.state
    return SearchResult(
        folder,
        ranked(state.candidates),
        finetuned,
        ranks.rank,
        list(state.front),
        state.reference_ms,
        stages.winner() if state.candidates else None,
        teacher,
    )


def configure_search(
    model: str, options: dict[str, Any], saved: dict[str, Any] | None = None
) -> tuple[AutoUAVFormerConfig, Recipe, SearchSpace, SearchSettings]:
    """Return what a model's search runs with. A stopped one keeps its own options."""
    base, (space, settings) = as_saved(preset(model), saved), search_preset(model)
    if saved is not None:
        names = {*SearchSpace.model_fields, *SearchSettings.model_fields}
        space, settings = apply_options({name: saved[name] for name in names}, space, settings)
    else:
        of_the_model = {
            n: value for n, value in options.items() if n not in SearchSpace.model_fields
        }
        config = configure(base, of_the_model, space, settings)[0]
        _check_sizes(config, options)
        space = space.without([*options, *_not_in(config)])
        if space.size_choices:  # The branch would take a quarter of each of a supernet's steps.
            base = base._replace(config=base.config.replace(sr_weight=0))
    config, recipe, space, settings = configure(base, options, space, settings)
    return config, recipe, space, settings


def _not_in(config: AutoUAVFormerConfig) -> dict[str, str]:
    """Return the sizes of parts that this model does not have, and the option that each needs."""
    needs: dict[str, str] = {}
    if config.backbone != PLAIN_NAME:
        needs |= dict.fromkeys(["backbone_widths", "backbone_depths"], f"backbone={PLAIN_NAME}")
    if not config.mkcd:
        needs |= dict.fromkeys(["neck_width", "mkcd_kernels"], "mkcd=true")
    return needs


def _check_sizes(config: AutoUAVFormerConfig, options: dict[str, Any]) -> None:
    needs = _not_in(config)
    for size, fields in SIZE_FIELDS.items():
        for field in (field for field in fields if options.get(field) is not None):
            if size in options:
                raise InputError(f"give {size} to fix that size or {field} to search it, not both")
            if size in needs:
                raise InputError(f"{field} needs {needs[size]}")


def _scaled_only_in_tiles(space: SearchSpace, job: Job, options: dict[str, Any]) -> SearchSpace:
    if job.recipe.tiled:
        return space
    if "input_scales" in options:
        raise InputError("input_scales scales the pictures for tiles, so it needs tiled=true")
    return space.without(["input_scale"])


def _check_arguments(
    model: str, minutes: float | None, stage: str | None, options: dict[str, Any]
) -> None:
    check_length(options.get("supernet_epochs", options.get("finetune_epochs")), minutes)
    if not isinstance(preset(model).config, AutoUAVFormerConfig):
        raise InputError(f"{model} has no search space; search with an autouavformer model")
    if stage is not None and stage not in STAGES:
        raise InputError(f"stage must be one of {', '.join(STAGES)}, not {stage!r}")
    if unwanted := sorted(options.keys() & _NOT_FOR_A_SEARCH.keys()):
        name = unwanted[0]
        raise InputError(f"{name} is not an option of a search: {_NOT_FOR_A_SEARCH[name]}")


def _checked_folder(
    out: str | os.PathLike[str] | None, model: str, stage: str | None, resume: bool
) -> Path:
    folder = run_folder(out, f"{model}-search", resume, STATE_FILE)
    if stage in STAGES[1:] and not (folder / STATE_FILE).exists():
        raise InputError(f"{folder} holds no search; run the supernet stage first")
    return folder
