"""What a search has decided and found so far. It is saved after every generation."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator

from uavkernels.errors import InputError
from uavkernels.files import write_atomically
from uavkernels.models.training.checkpoint import SavedSettings, check_same_settings, differences
from uavkernels.runtime.header import VERSION_KEY, Header
from uavkernels.search.evolution import Candidate
from uavkernels.search.plan import Plan
from uavkernels.search.settings import SearchSettings, supernet_settings
from uavkernels.search.space import SearchSpace

STATE_FILE = "search.json"


class FrontModel(Candidate):
    """A candidate of the front, with scores on images that did not choose it."""

    weights: str  # Its file, from the search's folder.
    val_ap: float
    val_ap50: float


def _with_implied(settings: dict[str, Any]) -> dict[str, Any]:
    """Fill in the options that an earlier release did not know. Their defaults do what it did."""
    return SearchSpace().model_dump(mode="json") | SearchSettings().model_dump() | settings


class SearchState(Header):
    settings: Annotated[SavedSettings, AfterValidator(_with_implied)]
    plan: Plan
    generations_scored: int = 0
    candidates: tuple[Candidate, ...] = ()
    reference_ms: float | None = None  # Of the model's own architecture, for a frame.
    front: tuple[FrontModel, ...] = ()  # Once its files are written.

    @property
    def is_evolved(self) -> bool:
        return self.generations_scored > self.plan.generations

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        content = {VERSION_KEY: self.version(), **self.model_dump(mode="json")}
        write_atomically(folder / STATE_FILE, json.dumps(content, indent=1).encode())

    @classmethod
    def load(cls, folder: Path) -> Self:
        path = folder / STATE_FILE
        try:
            content = json.loads(path.read_bytes())
            version = content.pop(VERSION_KEY)
        except (ValueError, KeyError, TypeError, AttributeError):
            raise InputError(f"{path} is cut off, or is not a search's state") from None
        return cls.from_content(path, content, version)


def saved_search_settings(folder: Path) -> dict[str, Any] | None:
    """Return the settings of the search in a folder, or None if it holds none."""
    return SearchState.load(folder).settings if (folder / STATE_FILE).exists() else None


def open_state(
    folder: Path, settings: dict[str, Any], make_plan: Callable[[], Plan]
) -> SearchState:
    """The folder's state, or a new one. An unsearched supernet may be given other budgets."""
    settings = json.loads(json.dumps(settings))
    if (folder / STATE_FILE).exists():
        saved = SearchState.load(folder)
        fixed = settings if saved.generations_scored else supernet_settings(settings)
        check_same_settings(folder / STATE_FILE, saved.settings, fixed)
        if not differences(saved.settings, settings):
            return saved
        plan = make_plan().replace(supernet_steps=saved.plan.supernet_steps)
    else:
        plan = make_plan()
    state = SearchState(settings=settings, plan=plan)
    state.save(folder)
    return state
