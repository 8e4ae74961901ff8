"""Holds out a part of a split, and remembers which."""

import math
import os
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Literal, Self

import numpy as np
from pydantic import TypeAdapter

from uavkernels.data.dataset import Split
from uavkernels.data.formats.text import read_json
from uavkernels.data.names import natural_order
from uavkernels.errors import DataWarning, InputError
from uavkernels.files import digest, write_atomically
from uavkernels.settings import Settings

DIVISION_FILE = "division.json"
HELD_OUT = "held-out"  # The name of such a split.
HELD_OUT_RUNS = 8
VAL_SHARE = 0.2


def divide(split: Split, share: float, seed: int, name: str) -> tuple[Split, Split] | None:
    """The rest and the held-out share, or None if they cannot both have objects.

    The share is a few runs of neighbouring images, since neighbouring frames are near twins.
    """
    runs = np.array_split(
        np.argsort(list(map(natural_order, split.paths))),
        min(len(split), round(HELD_OUT_RUNS / share)),
    )
    shuffled = np.concatenate([runs[i] for i in np.random.default_rng(seed).permutation(len(runs))])
    count = math.ceil(share * len(split))
    for start in range(0, len(split), count):
        order = np.roll(shuffled, -start)
        rest = split.subset(np.sort(order[count:]), split.name)
        held = split.subset(np.sort(order[:count]), name)
        if not (rest.crowd.all() or held.crowd.all()):
            return rest, held
    return None


def _digests(split: Split) -> list[str]:
    with ThreadPoolExecutor() as pool:
        return list(pool.map(digest, split.paths))


class Division(Settings):
    format_version: Literal[1] = 1
    seed: int | None = None
    train: tuple[str, ...] = ()
    val: tuple[str, ...] = ()
    trained_on: tuple[str, ...]  # Digests, by which those files are known wherever they lie.

    def save(self, folder: Path) -> None:
        write_atomically(folder / DIVISION_FILE, self.model_dump_json(indent=1).encode())

    @classmethod
    def beside(cls, result: Path) -> Self | None:
        file = result.absolute().with_name(DIVISION_FILE)
        return read_json(file, TypeAdapter(cls), "a run's division") if file.exists() else None

    def unseen(self, split: Split) -> Split:
        """The images of a split that the run did not train on."""
        trained = set(self.trained_on)
        is_new = [content not in trained for content in _digests(split)]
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


def divide_for_training(split: Split, seed: int) -> tuple[Split, Split, Division | None]:
    parts = divide(split, VAL_SHARE, seed, HELD_OUT)
    if parts is None:
        warnings.warn(
            f"{split.source} has no val split, and too few labelled images to hold any out; "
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
    trained_on = tuple(sorted(set(_digests(parts[0])) - set(_digests(parts[1]))))
    return *parts, Division(seed=seed, train=train, val=val, trained_on=trained_on)
