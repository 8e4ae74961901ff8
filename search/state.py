"""What a search has decided and found so far. It is saved after every generation."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

from pydantic import ValidationError

from uavkernels.errors import InputError
from uavkernels.files import write_atomically
from uavkernels.models.tensor_file import VERSION_KEY, check_version
from uavkernels.models.training.checkpoint import SavedSettings, check_same_settings, differences
from uavkernels.search.evolution import Candidate
from uavkernels.search.plan import Plan
from uavkernels.search.settings import supernet_settings
from uavkernels.settings import Settings, first_problem

STATE_FILE = "search.json"
FORMAT_VERSION = 1


class SearchState(Settings):
    format_version: int = FORMAT_VERSION
    settings: SavedSettings
    plan: Plan
    generations_scored: int = 0
    candidates: tuple[Candidate, ...] = ()

    @property
    def is_evolved(self) -> bool:
        return self.generations_scored > self.plan.generations

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        write_atomically(folder / STATE_FILE, self.model_dump_json(indent=1).encode())

    @classmethod
    def load(cls, folder: Path) -> Self:
        path = folder / STATE_FILE
        try:
            content = json.loads(path.read_bytes())
            check_version(path, content[VERSION_KEY], FORMAT_VERSION)
            return cls.model_validate(content)
        except ValidationError as error:
            raise InputError(f"{path} is damaged: {first_problem(error)}") from None
        except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError):
            raise InputError(f"{path} is cut off, or is not a search's state") from None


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
