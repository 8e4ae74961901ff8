"""A data set's splits by name, and which of them are trained on and scored."""

import os
import warnings
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import NoReturn

import numpy as np

from uavkernels.data.checks import Checked, check_labels
from uavkernels.data.dataset import Category, Split
from uavkernels.data.division import Division, divide_for_training
from uavkernels.data.formats import recognise
from uavkernels.data.formats.folders import SPLIT_WORD, split_kind
from uavkernels.data.formats.labels import Labels, Part
from uavkernels.data.names import folded, natural_order
from uavkernels.errors import DataWarning, InputError


class DataSet:
    def __init__(self, data: str | os.PathLike[str], format: str | None = None) -> None:
        self.path = Path(data)
        self.format, parts = recognise(self.path, format)
        self.parts: dict[str, Part] = {}
        for part in parts:
            if (other := self.parts.setdefault(part.name.lower(), part)) is not part:
                raise InputError(
                    f"both {other.source} and {part.source} are the {part.name} split of {data}; "
                    "give the one that you mean"
                )
        named = [part for part in parts if part.source.resolve() == self.path.resolve()]
        # The split that an index file stands for.
        self._named = named[0] if len(named) == 1 and self.path.is_file() else None
        self._only = parts[0] if len(parts) == 1 else None
        self._labels: dict[str, Labels] = {}

    def find(self, name: str) -> Part | None:
        """By its name or, as `val` also finds `valid` and `val2017`, by its kind."""
        if (name := name.lower()) in self.parts or not _is_plain(name):
            return self.parts.get(name)
        alike = [own for own in self.parts if split_kind(own) == split_kind(name)]
        chosen = list(filter(_is_plain, alike)) or alike[: len(alike) == 1]
        return self.parts[max(chosen)] if chosen else None

    def check(self, part: Part, decode: bool = True) -> Checked:
        labels = self._read(part)
        if isinstance(labels.classes, list):
            labels = _with_shared_classes(labels, self._classes_met)
        return check_labels(part, labels, decode)

    def read(self, name: str, decode: bool = True) -> Split:
        return self.check(self.find(name) or self._refuse(name), decode).accepted()

    def for_training(self, seed: int) -> tuple[Split, Split, Division | None]:
        """Train, and val with the same classes. With no val split, train is divided."""
        train, val = self._named or self._trained_by_default(), self.find("val")
        if train is None:
            self._refuse("train")
        if train is val and self._only is None:
            raise InputError(f"{self.path} is the val split; give the data set's folder")
        training = self.read(train.name)
        if val is None or val is train:
            return divide_for_training(training, seed)
        validation = self.read(val.name).with_classes(training.classes)
        if shared := np.isin(validation.paths, training.paths).sum():
            message = f"{shared} images of {val.name} are in {train.name} too, which lifts scores"
            warnings.warn(f"{self.path}: {message}", DataWarning, stacklevel=2)
        return training, validation, None

    def for_scoring(
        self, name: str | None, division: Division | None = None, decode: bool = True
    ) -> Split:
        """By default the index file's split, else val, else test, else the only one.

        Where the model's run divided that split, only the images that it did not train on.
        """
        if name is not None and (division is None or name.lower() != "val" or self.find(name)):
            return self.read(name, decode)
        divided = self._trained_by_default() if division else None
        usual = self.find("val") or self.find("test") or self._only or divided
        part = self._named or (divided if name else usual) or self._refuse("val")
        split = self.read(part.name, decode)
        return split if division is None else division.unseen(split)

    def _trained_by_default(self) -> Part | None:
        return self.find("train") or self.find("trainval") or self._only

    def _refuse(self, name: str) -> NoReturn:
        raise InputError(f"{self.path} has no {name} split, only {', '.join(self.parts)}")

    def _read(self, part: Part) -> Labels:
        if part.name not in self._labels:
            self._labels[part.name] = part.read()
        return self._labels[part.name]

    @cached_property
    def _classes_met(self) -> tuple[Category, ...]:
        """Those of all splits, so that a class has one id whichever split is read."""
        spellings: dict[str, str] = {}
        for part in self.parts.values():
            for name in map(str, self._read(part).classes):
                spellings.setdefault(folded(name), name)
        names = [spellings[key] for key in sorted(spellings, key=natural_order)]
        numbers = {int(name) for name in names if name.isdecimal() and len(name) < 10}
        ids = map(int, names) if len(numbers) == len(names) else range(1, len(names) + 1)
        return tuple(map(Category, ids, names))


def _is_plain(name: str) -> bool:
    return SPLIT_WORD.fullmatch(name.rstrip("0123456789")) is not None


def _with_shared_classes(labels: Labels, classes: tuple[Category, ...]) -> Labels:
    index_of = {folded(category.name): index for index, category in enumerate(classes)}
    relabel = np.array([index_of[folded(str(name))] for name in labels.classes] or [0])
    images = [image._replace(labels=relabel[image.labels]) for image in labels.images]
    return replace(labels, images=images, classes=classes)
