"""What a run saves beside its tensors, so that it can go on."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar

from pydantic import AfterValidator

from uavkernels.errors import InputError
from uavkernels.experiments.run_file import Replanning, with_implied
from uavkernels.metrics.scores import Scores
from uavkernels.models.tensor_file import read_tensors
from uavkernels.models.training.finetuning.baseline import StartScores
from uavkernels.models.training.folder import CHECKPOINT_FILE
from uavkernels.models.training.record import Row
from uavkernels.models.training.schedule import Schedule
from uavkernels.runtime.header import Header

SavedSettings = Annotated[dict[str, Any], AfterValidator(with_implied)]


class Checkpoint(Header):
    KEY: ClassVar[str] = "uavkernels_checkpoint"
    KIND: ClassVar[str] = "checkpoint"

    settings: SavedSettings
    schedule: Schedule | None  # None while a time limit's steps are still being timed.
    done: int
    best: Scores | None  # Of trained weights.
    log: list[Row]
    unlogged: tuple[dict[str, float] | None, ...] = ()  # The losses of the steps since then.
    mined: int = 0  # The rounds of mining so far, whose false alarms are among the tensors.
    pacing: tuple[Replanning, ...] = ()  # In a repeated run, those to come too.
    start: StartScores | None = None
    start_checksum: str | None = None  # The file of that name may hold other weights by now.


def saved_settings(folder: Path) -> dict[str, Any] | None:
    """Return the settings in a run folder's checkpoint, or None if it has none."""
    path = folder / CHECKPOINT_FILE
    return read_tensors(path, Checkpoint)[1].settings if path.exists() else None


def differences(saved: Mapping[str, Any], settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that were saved with another value."""
    return {
        n: value for n, value in json.loads(json.dumps(settings)).items() if saved.get(n) != value
    }


def check_same_settings(path: Path, saved: Mapping[str, Any], settings: Mapping[str, Any]) -> None:
    if changed := differences(saved, settings):
        name, value = next(iter(changed.items()))
        raise InputError(
            f"{path} was saved with {name} {saved.get(name)}, not {value}; "
            "resume with the same settings"
        )
