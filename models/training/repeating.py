"""Takes a run's arguments from a `run.json`, and says what has changed since it was written."""

import glob
import os
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from uavkernels.errors import DataWarning, InputError
from uavkernels.experiments.run_file import RUN_FILE, Environment, Record, RunFile, with_implied
from uavkernels.models.catalog import Preset, preset
from uavkernels.models.training.arguments import Request, check_length
from uavkernels.models.training.checkpoint import differences
from uavkernels.models.training.finetuning.initial_weights import InitialWeights
from uavkernels.models.training.job import Job
from uavkernels.models.training.provenance import checksum_of_tensors, source_checksum
from uavkernels.models.training.schedule import Replay, Schedule
from uavkernels.models.weights import BUNDLED

_INPUT_OPTIONS = {"size", "tiled", "scene_tile", "scene_overlap"}


@dataclass(frozen=True)
class Original:
    """A run's file, with the arguments that were `given` beside it, which win."""

    path: Path
    file: RunFile
    given: Request

    @classmethod
    def open(cls, config: str | os.PathLike[str], given: Request) -> Self:
        """Read the file, or the one in a run's folder."""
        path = Path(config, RUN_FILE) if Path(config).is_dir() else Path(config)
        if not path.exists():
            raise InputError(f"{path}: there is no such file")
        file = RunFile.read(path)
        if file.is_from_a_search:
            raise InputError(
                f"{path} is from a search, which train can't repeat; to train its winner further, "
                "give its folder as weights"
            )
        if file.record and file.steps not in (None, file.record.steps):
            raise InputError(f"{path}: steps follows from epochs or minutes, so change those")
        return cls(path, file, given)

    def request(self) -> Request:
        """Return all the arguments but the options, which depend on the model."""
        given, file = self.given, self.file
        data = given.data or self._data()
        states_start = given.weights is not None or given.pretrained
        return Request(
            data=data,
            format=given.format or file.format,
            class_map=file.class_map if given.class_map is None else given.class_map,
            loose=given.loose or self._loose(data),
            backgrounds=given.backgrounds or list(map(self._find, file.backgrounds)),
            weights=given.weights if states_start else self._weights(),
            pretrained=given.pretrained if states_start else file.pretrained,
            model=given.model or file.model,
            minutes=given.minutes if self._states_length() else self._minutes(),
            seed=file.seed if given.seed is None else given.seed,
            compile=file.compile if given.compile is None else given.compile,
            options=given.options,
        )

    def options(self, model: str, base: Preset, start: InitialWeights | None) -> dict[str, Any]:
        """Return the file's options and the given ones, for a model with this preset and start."""
        file, record = self.file, self.file.record
        options = file.options
        if options.get("epochs") is None or self.request().minutes is not None:
            options.pop("epochs", None)
        first_model = record.model if record else file.model
        if first_model is not None and first_model != model:
            # The rest only spell out the first model, and would leave of this one just the name.
            changed = differences(_as_options(preset(first_model)), options)
            options = {name: options[name] for name in changed}
            if options.get("scene_tile") == 0:  # Every run settles it, where a preset has None.
                del options["scene_tile"]
        elif file.is_from_a_run and not (record and record.environment.source == source_checksum()):
            known = _as_options(base)
            options = {n: own for n, own in with_implied(options).items() if n in known} | options
        if start is not None and self._is_given_another_start(start):
            options = self._without_network(options, start)
        return options | dict(self.given.options)

    def length(self, job: Job) -> Replay | Schedule | None:
        """Return the steps that a run by minutes took, unless another length is asked for."""
        file, record = self.file, self.file.record
        if self._states_length() or file.minutes is None or file.steps is None:
            return None
        if record and record.minutes != file.minutes:
            return None
        if record and record.pacing:
            pacing = record.pacing
            if "validations" in self.given.options:
                pacing = tuple(own._replace(validations=job.recipe.validations) for own in pacing)
            return Replay(pacing)
        self._warn("does not say when its steps were counted, so the learning rates will differ")
        epochs = max(1, file.steps // job.steps_per_epoch)
        return Schedule(file.steps, min(job.recipe.validations, epochs))

    def stopped_by_callback_at(self, folder: Path) -> int | None:
        """Return the step at which a callback ended the run, if the one in `folder` repeats it."""
        record, goes_on = self.file.record, folder.resolve() == self.path.parent.resolve()
        if record is None or record.stopped_by != "callback" or goes_on or self._states_length():
            return None
        return record.stopped_at

    def warn_of_changes(self, now: Record, settings: Mapping[str, Any], job: Job) -> None:
        """Name all that will make the weights differ, but that nobody asked for."""
        file, then = self.file, self.file.record
        if not file.is_from_a_run:
            return
        if then is None:
            self._warn(
                "is from an earlier version of uavkernels, which did not record itself, so the "
                "weights may differ"
            )
        else:
            for change in _changes(then.environment, now.environment):
                self._warn(f"{change}, so the weights may differ")
            if then.weights and now.weights and then.weights != now.weights:
                self._warn("started from other weights than this run does")
        if file.ranks != job.ranks.count:
            self._warn(f"ran on {file.ranks} ranks, not {job.ranks.count}, so its steps differ")

        is_divided_alike = job.division is None or job.seed == (then or file).seed
        if then and then.images != now.images:
            self._warn("was made on other data: the images have changed")
        elif then and then.labels != now.labels:
            self._warn("was made on other data: the labels or classes have changed")
        elif is_divided_alike and file.labels_checksum != settings["labels_checksum"]:
            what = "the splits or the images' order" if then else "the labels or the splits"
            self._warn(f"was made on other data: {what} have changed")

    def _warn(self, fact: str) -> None:
        warnings.warn(f"{self.path} {fact}", DataWarning, stacklevel=4)

    def _is_given_another_start(self, start: InitialWeights) -> bool:
        file = self.file
        if self.given.weights is None or not file.is_from_a_run:
            return False
        if file.record is None:
            return file.weights is None
        return file.record.weights != checksum_of_tensors(start.tensors)

    def _without_network(self, options: dict[str, Any], start: InitialWeights) -> dict[str, Any]:
        """Leave out what starting weights decide. A run spells out a network that may not fit."""
        decided = start.preset.config.model_dump(mode="json", exclude={"num_classes"})
        if start.inference is not None:
            decided |= start.preset.recipe.model_dump(mode="json", include=_INPUT_OPTIONS)
        passed_over = {*self.given.options, "scene_tile"}  # Every run settles the latter anew.
        changed = (name for name, own in options.items() if decided.get(name, own) != own)
        if replaced := [name for name in changed if name not in passed_over]:
            self._warn(f"gives way to the starting weights in {', '.join(replaced)}")
        return {name: own for name, own in options.items() if name not in decided}

    def _states_length(self) -> bool:
        return self.given.minutes is not None or "epochs" in self.given.options

    def _minutes(self) -> float | None:
        file = self.file
        is_released = file.is_from_a_run and file.record is None  # It states both, and means one.
        try:
            check_length(None if is_released else file.options.get("epochs"), file.minutes)
        except InputError as error:
            raise InputError(f"{self.path}: {error}") from None
        return file.minutes

    def _data(self) -> list[Path]:
        if not self.file.data:
            raise InputError(f"{self.path} does not name its data; give the data set beside it")
        paths = list(map(self._find, self.file.data))
        for path in paths:
            if not path.exists():
                raise InputError(
                    f"{self.path} names the data set {path}, which is not there; if it has moved, "
                    "give it beside the file"
                )
        return paths

    def _loose(self, data: list[Path]) -> list[Path]:
        """Sets that are given in place of the file's take over which of those were loose."""
        now_at = dict(zip(self.file.data, data, strict=False))
        return [now_at.get(path) or self._find(path) for path in self.file.loose]

    def _weights(self) -> str | Path | None:
        file, stated = self.file, self.file.weights
        if stated is None or stated in BUNDLED:
            return stated
        if file.is_from_a_run and file.record is None:
            # That bare name is often best.safetensors, which beside the file is the run's result.
            raise InputError(
                f"{self.path} does not say where its starting weights {stated} are; give weights "
                "beside it"
            )
        if (path := self._find(stated)).exists():
            return path
        if os.path.isabs(stated):
            raise InputError(
                f"{self.path} names the starting weights {stated}, which are not there; if they "
                "have moved, give weights beside the file"
            )
        return stated  # It may be a name on the hub.

    def _find(self, stated: str) -> Path:
        """Look where the file says, and then where the path would be had it moved with the run."""
        here = os.path.abspath(self.path.parent)
        places = [os.path.join(here, stated)]
        if self.file.record:
            places.append(os.path.join(here, os.path.relpath(places[0], self.file.record.folder)))
        places = list(map(os.path.normpath, places))
        return Path(next(filter(_exists, places), places[0]))


def _exists(path_or_pattern: str) -> bool:
    return os.path.exists(path_or_pattern) or any(glob.iglob(path_or_pattern, recursive=True))


def _as_options(base: Preset) -> dict[str, Any]:
    return base.config.model_dump(mode="json") | base.recipe.model_dump(mode="json")


def _changes(then: Environment, now: Environment) -> Iterator[str]:
    if then.version != now.version:
        yield f"is from uavkernels {then.version}, and this is version {now.version}"
    elif then.source != now.source:
        yield f"is from other source code of uavkernels {then.version}"
    if then.torch != now.torch:
        yield f"ran on torch {then.torch}, and this is {now.torch}"
    if then.device != now.device:
        yield f"ran on {then.device}, and this run is on {now.device}"
    elif now.device == "cpu" and then.threads != now.threads:
        yield f"ran with OMP_NUM_THREADS={then.threads}, and this run has {now.threads}"
