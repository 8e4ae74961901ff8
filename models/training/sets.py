"""Reads the data sets of a run, and joins them into one training and one validation split."""

import os
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple, TypeAlias

from uavkernels.data.cutouts import tighten
from uavkernels.data.dataset import Category, Split, pair_classes
from uavkernels.data.division import Division, digests
from uavkernels.data.footage import read_as_backgrounds
from uavkernels.data.joining import all_classes, join_splits
from uavkernels.data.sharing import Share
from uavkernels.data.splits import DataSet
from uavkernels.errors import DataWarning, InputError

Paths: TypeAlias = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]
Digests: TypeAlias = Callable[[Split], list[str]]  # One for each image.


def as_paths(paths: Paths) -> list[Path]:
    """Return a list of paths, given one or several."""
    return [Path(paths)] if isinstance(paths, (str, os.PathLike)) else list(map(Path, paths))


@dataclass(frozen=True)
class Sets:
    """Names what a run trains on. The fields are `train`'s arguments."""

    data: Sequence[Path]
    class_map: Mapping[str, str] = field(default_factory=dict)
    loose: Sequence[Path] = ()
    backgrounds: Sequence[Path] = ()


class Joined(NamedTuple):
    training: Split
    validation: Split
    division: Division | None  # Of the sets that had no val split.
    also_trained_on: tuple[str, ...]  # Digests of the training images that it does not list.
    frames: TemporaryDirectory[str] | None  # Holds the frames of background videos while it lives.


def read_sets(
    sets: Sets,
    format: str | None,
    seed: int,
    trained_on: Collection[str],
    share: Share,
    bands: Sequence[int] | None = None,
) -> Joined:
    """Read and check every set. `trained_on` are the images that the starting weights saw."""
    _check_paths(sets)
    loose = {path.resolve() for path in sets.loose}
    known: dict[bytes, list[str]] = {}

    def digests_of(split: Split) -> list[str]:
        """Read a split's files only once, though several checks need their digests."""
        key = split.paths.tobytes() + "".join(own.record for own in split.patches.values()).encode()
        if key not in known:
            known[key] = digests(split, share)
        return known[key]

    trainings, validations, divisions = [], [], []
    undivided: set[str] = set()
    resolution = None  # The first set of rasters decides it.
    for path in sets.data:
        dataset = DataSet(path, format, share, bands, resolution)
        training, validation, division = dataset.for_training(seed, trained_on)
        resolution = resolution or training.resolution
        if path.resolve() in loose:
            training, validation = _tightened(training, share), _tightened(validation, share)
        trainings.append(training)
        validations.append(validation)
        if division is None:
            undivided.update(digests_of(training))
        else:
            divisions.append(division)
    _check_class_map(sets.class_map, trainings)
    trainings = [_renamed(split, sets.class_map) for split in trainings]
    validations = [_renamed(split, sets.class_map) for split in validations]

    frames = None
    if sets.backgrounds:
        frames = TemporaryDirectory(prefix="uavkernels-")
        trainings.append(read_as_backgrounds(sets.backgrounds, trainings[0], Path(frames.name)))
        _refuse_labelled_backgrounds(trainings[-1], [*trainings[:-1], *validations], digests_of)
    if len(trainings) > 1:
        _warn_of_leaks(trainings, validations, digests_of)
    classes = all_classes(trainings)
    return Joined(
        join_splits(trainings, classes),
        join_splits(validations, classes),
        _join_divisions(divisions),
        tuple(sorted(undivided if divisions else undivided.union(trained_on))),
        frames,
    )


def _check_paths(sets: Sets) -> None:
    if not sets.data:
        raise InputError("give at least one data set to train on")
    places = [path.resolve() for path in sets.data]
    for index, path in enumerate(sets.data):
        if places[index] in places[:index]:
            raise InputError(f"the data set {path} is given twice")
    for path in sets.loose:
        if path.resolve() not in places:
            raise InputError(f"{path} is called loose, but is not among the data sets to train on")


def _tightened(split: Split, share: Share) -> Split:
    tight = tighten(split, share)
    objects, lost = (~split.crowd).sum(), tight.crowd.sum() - split.crowd.sum()
    if lost > objects / 2:
        raise InputError(
            f"{split.source} is called loose, but {lost} of its {objects} objects don't stand out "
            "from a plain background, so their boxes can't be tightened"
        )
    if lost:
        warnings.warn(
            f"{split.source}: the edges of {lost} of {objects} objects could not be found, so "
            "they are left out",
            DataWarning,
            stacklevel=2,
        )
    return tight


def _has_class(split: Split, name: str) -> bool:
    return bool(pair_classes([Category(0, name)], split.classes)[0] >= 0)


def _check_class_map(class_map: Mapping[str, str], splits: Sequence[Split]) -> None:
    for name in class_map:
        if not any(_has_class(split, name) for split in splits):
            known = ", ".join(repr(category.name) for category in all_classes(splits))
            raise InputError(f"no data set has a class {name!r} to map, only {known}")


def _renamed(split: Split, class_map: Mapping[str, str]) -> Split:
    own = {old: new for old, new in class_map.items() if _has_class(split, old)}
    return split.renamed(own)[0] if own else split


def _refuse_labelled_backgrounds(
    backgrounds: Split, splits: Sequence[Split], digests_of: Digests
) -> None:
    """A pattern that takes in a set's own images would teach their objects as background."""
    path_of = dict(zip(digests_of(backgrounds), backgrounds.paths, strict=True))
    path_of |= {os.path.realpath(path): path for path in backgrounds.paths}
    for split in splits:
        for index, content in enumerate(digests_of(split)):
            if index in split.patches:  # Its digest is not that of a whole file.
                content = os.path.realpath(split.paths[index])
            if content in path_of and len(split.objects(index)[0]):
                raise InputError(
                    f"{path_of[content]} is given as a background, but {split.source} labels "
                    "objects in it"
                )


def _warn_of_leaks(
    trainings: Sequence[Split], validations: Sequence[Split], digests_of: Digests
) -> None:
    """Each set has been checked by itself, but one's val images may be another's training ones."""
    trained = [set(digests_of(split)) for split in trainings]
    for index, validation in enumerate(validations):
        others = set().union(*trained[:index], *trained[index + 1 :])
        if count := sum(content in others for content in digests_of(validation)):
            warnings.warn(
                f"{count} images of {validation.source} that are scored are training images of "
                "another set, or backgrounds, which lifts the scores",
                DataWarning,
                stacklevel=2,
            )


def _join_divisions(divisions: Sequence[Division]) -> Division | None:
    if not divisions:
        return None
    return Division(
        seed=divisions[0].seed,
        train=tuple(name for own in divisions for name in own.train),
        val=tuple(name for own in divisions for name in own.val),
        trained_on=tuple(sorted({content for own in divisions for content in own.trained_on})),
    )
