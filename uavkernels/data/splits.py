"""A data set's splits by name, and which of them are trained on and scored."""

import os
import warnings
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import NoReturn

import numpy as np

from uavkernels.data.checks import Checked, check_labels
from uavkernels.data.dataset import Category, Split
from uavkernels.data.division import Division, divide_for_training, warn_if_trained_on
from uavkernels.data.formats import recognise
from uavkernels.data.formats.labels import Kind, Labels
from uavkernels.data.formats.layout import LeftOut, Part
from uavkernels.data.formats.split_names import is_plain_split, split_kind
from uavkernels.data.ground.checks import check_rasters
from uavkernels.data.ground.splits import rasters_for_scoring, rasters_for_training
from uavkernels.data.identical import identical_across
from uavkernels.data.names import folded, natural_order
from uavkernels.data.sharing import Share, alone
from uavkernels.errors import DataWarning, InputError

_DONT_CARE = "dontcare"  # HIT-UAV's and KITTI's name for a region that was not labelled.


class DataSet:
    """A data set's folder or index file. Its splits are found at once, and read when asked for.

    With `share`, the processes of a run divide the images' checks. All must make the same calls.
    Rasters are read in `bands`, and cut into images of `resolution` metres per pixel. By default
    that is their usual one for training, and each one's own for scoring.
    """

    def __init__(
        self,
        data: str | os.PathLike[str],
        format: str | None = None,
        share: Share = alone,
        bands: Sequence[int] | None = None,
        resolution: float | None = None,
    ) -> None:
        self.path, self._share = Path(data), share
        self._bands, self._resolution = bands, resolution
        self.format, self._layout = recognise(self.path, format)
        self.is_on_rasters = self._layout.is_on_rasters
        if bands is not None and not self.is_on_rasters:
            message = "bands apply only to rasters with GeoJSON labels, so not to this set"
            warnings.warn(f"{self.path}: {message}", DataWarning, stacklevel=2)
        parts = self._layout.parts
        self.parts = {part.name.lower(): part for part in parts}
        named = [part for part in parts if part.source.resolve() == self.path.resolve()]
        # The split that an index file stands for.
        self._named = named[0] if len(named) == 1 and self.path.is_file() else None
        self._only = parts[0] if len(parts) == 1 else None
        self._unsplit = next((part for part in parts if not is_plain_split(part.name)), None)
        self._labels: dict[str, Labels] = {}
        self._unreadable: dict[str, str] = {}

    def find(self, name: str) -> Part | None:
        """Return a split by its name or, as `val` also finds `valid` and `val2017`, by its kind."""
        if name.lower() in self.parts or not is_plain_split(name):
            return self.parts.get(name.lower())
        if name[-1].isdecimal():
            return None
        alike = [own for own in self.parts if is_plain_split(own)]
        alike = [own for own in alike if split_kind(own) == split_kind(name)]
        return self.parts[max(alike)] if alike else None

    def check(self, part: Part, decode: bool = True) -> Checked:
        """Read a split, and return it with its faults."""
        return self._check(part, self._read(part), decode)

    def read(self, name: str, decode: bool = True, division: Division | None = None) -> Split:
        """Return a split, or one folder of those that were pooled, such as a flight.

        With a run's `division`, what the run trained on is left out.
        """
        checked = self.check(self.find(name) or self._pooled_folder(name), decode)
        if self.is_on_rasters:
            return rasters_for_scoring(checked, division, self._resolution)
        split = checked.accepted()
        return split if division is None else division.unseen(split, self._share)

    def images_of(self, part: Part | None) -> set[Path]:
        """Return the paths of a split's images. One that can't be read has none."""
        if part is None or part.images:
            return set(part.images if part else ())
        try:
            return {image.path for image in self._read(part).images}
        except InputError as error:
            self._unreadable[part.name] = str(error)
            return set()

    def left_out(self) -> list[LeftOut]:
        """Return the label files and images that are in no split. It may read every split."""
        unlisted = self._layout.unclaimed
        if unlisted:
            listed = set().union(*map(self.images_of, self.parts.values()))
            unlisted = [image for image in unlisted if image not in listed]
        groups = [*self._layout.left_out, LeftOut("images that no label file lists", unlisted)]
        return [group for group in groups if group.files]

    def for_training(
        self, seed: int, trained_on: Collection[str] = ()
    ) -> tuple[Split, Split, Division | None]:
        """Return train, and val with the same classes. With no val split, train is divided.

        `trained_on` are the digests of the images that the starting weights have seen.
        """
        train, val = self._named or self._trained_by_default(), self.find("val")
        if train is None:
            self._refuse("train")
        if train is val and self._only is None:
            raise InputError(f"{self.path} is the val split; give the data set's folder")
        if split_kind(train.name) in ("val", "test"):
            self._refuse_if_train_was_left_out()
        tests = [part for part in self.parts.values() if split_kind(part.name) == "test"]
        if self.is_on_rasters:
            self._warn_of_unused([train, *tests, *([val] if val else [])])
            return rasters_for_training(
                self.check(train),
                self.check(val) if val and val is not train else None,
                [self.check(part) for part in tests if part is not train],
                seed,
                trained_on,
                self._resolution,
            )
        labels = self._read(train)
        if self.images_of(train) <= self.images_of(val):
            val = None  # People write that to satisfy other trainers.
        for held_out in (val, *tests):
            if held_out is not None and held_out is not train:
                labels = self._without_images_of(held_out, labels, train.name)
        self._warn_of_unused([train, *tests, *([val] if val else [])])

        training = self._check(train, labels, decode=True).accepted()
        self._warn_of_copies(
            training, [part for part in (val, *tests) if part and part is not train]
        )
        if val is None:
            return divide_for_training(training, seed, trained_on, self._share)
        validation = self.read(val.name).with_classes(training.classes)
        warn_if_trained_on(validation, trained_on, self._share)
        return training, validation, None

    def for_scoring(
        self, name: str | None, division: Division | None = None, decode: bool = True
    ) -> Split:
        """Return a split: by default the index file's, else val, else test, else the only one.

        Where the model's run divided that split, only the images that it did not train on.
        """
        self._warn(self._layout.left_out)
        if name is not None and (division is None or name.lower() != "val" or self.find(name)):
            return self.read(name, decode)
        divided = self._trained_by_default() if division else None
        usual = self.find("val") or self.find("test") or self._only or divided
        part = self._named or (divided if name else usual) or self._refuse("val")
        return self.read(part.name, decode, division)

    def _trained_by_default(self) -> Part | None:
        return self.find("train") or self.find("trainval") or self._unsplit or self._only

    def _refuse_if_train_was_left_out(self) -> None:
        """A set with one split is divided, but not if that is all that could be read of it."""
        for group in self._layout.left_out:
            for folder in {file.parent for file in group.files}:
                names = Path(os.path.relpath(folder, self.path)).parts
                if any(is_plain_split(name) and split_kind(name) == "train" for name in names):
                    raise InputError(f"{self.path} has no usable train split: {group.note()}")

    def _without_images_of(self, held_out: Part, labels: Labels, name: str) -> Labels:
        held = self.images_of(held_out)
        rest = [image for image in labels.images if image.path not in held]
        shared = len(labels.images) - len(rest)
        if shared:
            outcome = "so they are not trained on" if rest else "so it holds nothing back"
            message = f"{shared} images of {name} are in {held_out.name} too, {outcome}"
            warnings.warn(f"{self.path}: {message}", DataWarning, stacklevel=3)
        return replace(labels, images=rest or labels.images)

    def _warn_of_copies(self, training: Split, held_out: list[Part]) -> None:
        """Equal files may be no mistake, as blank frames are, so the set is left as it is."""
        own = training.paths.tolist()
        held = {str(image) for part in held_out for image in self.images_of(part)} - set(own)
        for part in held_out:
            if part.name in self._unreadable and split_kind(part.name) == "test":
                message = f"the {part.name} split can't be checked for training images"
                warnings.warn(
                    f"{message}: {self._unreadable[part.name]}", DataWarning, stacklevel=3
                )
        if groups := identical_across({"train": own, "held out": sorted(held)}):
            warnings.warn(
                f"{len(groups)} training images have identical copies in val or test, which lifts "
                f"the scores; the first are {groups[0][0]} and {groups[0][-1]}",
                DataWarning,
                stacklevel=3,
            )

    def _warn_of_unused(self, used: list[Part]) -> None:
        groups, seen = self.left_out(), set().union(*map(self.images_of, used))
        for part in self.parts.values():
            if self._named is None and (images := sorted(self.images_of(part) - seen)):
                groups.append(LeftOut(f"images of the split {part.name}", images))
        self._warn(groups)

    def _warn(self, groups: list[LeftOut]) -> None:
        for group in groups:
            warnings.warn(group.note(), DataWarning, stacklevel=4)

    def _pooled_folder(self, name: str) -> Part:
        if self._unsplit is None:
            self._refuse(name)
        labels, wanted = self._read(self._unsplit), folded(name)
        outer = len(self.path.parts) if self.path.is_dir() else 0
        images = [
            image
            for image in labels.images
            if wanted in map(folded, image.path.parts[outer:-1])
            or folded(image.file.stem) == f"instances_{wanted}"
        ]
        if not images:
            self._refuse(name)
        return Part(name, self._unsplit.source, partial(replace, labels, images=images))

    def _refuse(self, name: str) -> NoReturn:
        raise InputError(f"{self.path} has no {name} split, only {', '.join(self.parts)}")

    def _read(self, part: Part) -> Labels:
        if part.name not in self._labels:
            self._labels[part.name] = _with_ignored_regions(part.read())
        return self._labels[part.name]

    def _check(self, part: Part, labels: Labels, decode: bool) -> Checked:
        if isinstance(labels.classes, list):
            labels = _with_shared_classes(labels, self._classes_met)
        if self.is_on_rasters:
            return check_rasters(part, labels, self._bands, self._share)
        return check_labels(part, labels, decode, self._share)

    @cached_property
    def _classes_met(self) -> tuple[Category, ...]:
        """Those of all splits, so that a class has one id whichever split is read."""
        spellings: dict[str, str] = {}
        for part in self.parts.values():
            for name in _class_names(self._read(part)):
                spellings.setdefault(folded(name), name)
        names = [spellings[key] for key in sorted(spellings, key=natural_order)]
        numbers = {int(name) for name in names if name.isdecimal() and len(name) < 10}
        ids = map(int, names) if len(numbers) == len(names) else range(1, len(names) + 1)
        return tuple(map(Category, ids, names))


def _class_names(labels: Labels) -> list[str]:
    return [own if isinstance(own, str) else own.name for own in labels.classes]


def _with_shared_classes(labels: Labels, classes: tuple[Category, ...]) -> Labels:
    index_of = {folded(category.name): index for index, category in enumerate(classes)}
    relabel = np.array([index_of[folded(name)] for name in _class_names(labels)] or [0])
    images = [image._replace(labels=relabel[image.labels]) for image in labels.images]
    return replace(labels, images=images, classes=classes)


def _with_ignored_regions(labels: Labels) -> Labels:
    """Turn the objects of a class that is called DontCare into regions of no class."""
    is_region = np.array([folded(name) == _DONT_CARE for name in _class_names(labels)])
    if not is_region.any():
        return labels
    relabel = np.where(is_region, 0, (~is_region).cumsum() - 1)
    images = [
        image._replace(
            labels=relabel[image.labels],
            kinds=np.where(is_region[image.labels], Kind.DONT_CARE, image.kinds),
        )
        for image in labels.images
    ]
    if isinstance(labels.classes, list):
        names = [name for name in labels.classes if folded(name) != _DONT_CARE]
        return replace(labels, images=images, classes=names)
    classes = tuple(own for own in labels.classes if folded(own.name) != _DONT_CARE)
    return replace(labels, images=images, classes=classes)
