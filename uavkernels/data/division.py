"""Holds out a part of a split, and remembers which."""

import json
import math
import os
import warnings
from collections.abc import Collection
from pathlib import Path
from typing import Literal, Self

import numpy as np
from pydantic import TypeAdapter

from uavkernels.data.dataset import Split
from uavkernels.data.formats.text import read_json
from uavkernels.data.names import natural_order
from uavkernels.data.sharing import Share, alone, map_files
from uavkernels.errors import DataWarning, InputError
from uavkernels.files import digest, write_atomically
from uavkernels.settings import Settings

DIVISION_FILE = "division.json"
HELD_OUT = "held-out"  # The name of such a split.
HELD_OUT_RUNS = 8
VAL_SHARE = 0.2


def divide(
    split: Split, fraction: float, seed: int, name: str, may_hold_out: np.ndarray | None = None
) -> tuple[Split, Split] | None:
    """Return the rest and the held-out fraction, or None if they cannot both have objects.

    That is a few runs of neighbouring images, since neighbouring frames are near twins.
    With `may_hold_out`, a flag for each image, the others are passed over.
    """
    runs = np.array_split(
        np.argsort(list(map(natural_order, split.paths))),
        min(len(split), round(HELD_OUT_RUNS / fraction)),
    )
    shuffled = np.concatenate([runs[i] for i in np.random.default_rng(seed).permutation(len(runs))])
    if may_hold_out is not None:
        shuffled = shuffled[may_hold_out[shuffled]]
    count = math.ceil(fraction * len(split))
    for start in range(0, len(shuffled), count):
        held_out = np.sort(np.roll(shuffled, -start)[:count])
        rest = split.subset(np.setdiff1d(np.arange(len(split)), held_out), split.name)
        held = split.subset(held_out, name)
        if not (rest.crowd.all() or held.crowd.all()):
            return rest, held
    return None


def digests(split: Split, share: Share = alone) -> list[str]:
    """Return a digest of each image's file, by which it is known wherever it lies.

    An image that is cut from a raster is known by the record of its ground instead.
    """

    def digest_of(index: int) -> str:
        patch = split.patches.get(index)
        return patch.record if patch else digest(split.paths[index])

    return map_files(digest_of, range(len(split)), share)


class Division(Settings):
    """Which images of a split a run trained on, and which it held out."""

    format_version: Literal[1] = 1
    seed: int | None = None
    train: tuple[str, ...] = ()
    val: tuple[str, ...] = ()
    trained_on: tuple[str, ...]  # Digests, by which those files are known wherever they lie.

    def save(self, folder: Path) -> None:
        """Write it into a folder. Python's JSON can escape file names that are not UTF-8."""
        write_atomically(folder / DIVISION_FILE, json.dumps(self.model_dump(), indent=1).encode())

    @classmethod
    def beside(cls, result: Path) -> Self | None:
        """Return the division that is saved beside a file of results, if there is one."""
        file = result.absolute().with_name(DIVISION_FILE)
        return read_json(file, TypeAdapter(cls), "a run's division") if file.exists() else None

    def unseen(self, split: Split, share: Share = alone) -> Split:
        """Return the images of a split that the run did not train on."""
        trained = set(self.trained_on)
        is_new = [content not in trained for content in digests(split, share)]
        if all(is_new):
            return split
        part = split.subset(np.flatnonzero(is_new), HELD_OUT)
        if part.crowd.all():
            raise InputError(
                f"the model was trained on every labelled image of {split.source}; "
                f"to score them even so, give --split {split.name}"
            )
        warnings.warn(
            f"scoring the {len(part)} of {len(split)} images that the run held out; "
            f"--split {split.name} scores them all",
            DataWarning,
            stacklevel=2,
        )
        return part


def divide_for_training(
    split: Split, seed: int, trained_on: Collection[str], share: Share
) -> tuple[Split, Split, Division | None]:
    """Hold out a fifth of a split, but none of the images whose digests are in `trained_on`."""
    contents, earlier = digests(split, share), set(trained_on)
    is_new = np.array([content not in earlier for content in contents])
    parts = divide(split, VAL_SHARE, seed, HELD_OUT, is_new)
    if parts is None:
        which = "labelled images" + ("" if is_new.all() else " that are new to the weights")
        warnings.warn(
            f"{split.source} has no val split, and too few {which} to hold any out; "
            "the scores will be those of the training images",
            DataWarning,
            stacklevel=2,
        )
        return split, split, None
    warnings.warn(
        f"{split.source} has no separate train and val splits, so {len(parts[1])} of its "
        f"{len(split)} images are held out by seed {seed}; the run's {DIVISION_FILE} lists them",
        DataWarning,
        stacklevel=2,
    )
    root = os.path.commonpath([os.path.abspath(path) for path in split.paths])
    train, val = (tuple(os.path.relpath(path, root) for path in part.paths) for part in parts)
    content_of = dict(zip(split.paths, contents, strict=True))
    learned, held = ({content_of[path] for path in part.paths} for part in parts)
    seen = tuple(sorted((earlier | learned) - held))
    return *parts, Division(seed=seed, train=train, val=val, trained_on=seen)


def warn_if_trained_on(validation: Split, trained_on: Collection[str], share: Share) -> None:
    """Say so if a set's own val split has images that the starting weights were trained on."""
    if not trained_on:
        return
    earlier = set(trained_on)
    if count := sum(content in earlier for content in digests(validation, share)):
        warnings.warn(
            f"the starting weights were trained on {count} of the {len(validation)} images of "
            f"{validation.name}, which lifts the scores",
            DataWarning,
            stacklevel=2,
        )
