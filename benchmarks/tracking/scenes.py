"""Labelled clips of the Halmstad Drone Detection Dataset, and the scenes that are made of them.

The clips' folder has `train/` and `val/`, with a MOT `.txt` beside each 640x512 `.mp4`.
"""

import itertools
import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from uavkernels.data.boxes import centre, from_corner_and_sides
from uavkernels.data.frames import ImageFrame
from uavkernels.data.video import decode_frames

_BESIDE_THE_PROJECT = Path(__file__).parents[3] / "shared" / "data" / "halmstad-clips"
FOLDER = Path(os.environ.get("HALMSTAD_CLIPS", _BESIDE_THE_PROJECT))
FPS, FRAMES = 30, 300  # Every clip has at least so many frames.
WIDTH, HEIGHT = 640, 512
CROP = 1280, 720


class Boxes(NamedTuple):
    """Holds one frame's labels or tracks."""

    ids: np.ndarray
    corners: np.ndarray


class Scene(NamedTuple):
    frames: Iterable  # They can be iterated once.
    truth: list[Boxes]


def clips(split, *kinds):
    """Return the clips of kinds such as "DRONE", kind by kind."""
    return [path for kind in kinds for path in sorted((FOLDER / split).glob(f"V_{kind}_*.mp4"))]


def single(path, every=1, count=FRAMES):
    rows = np.loadtxt(path.with_suffix(".txt"), delimiter=",", ndmin=2)
    truth = []
    for number in range(0, count, every):
        own = rows[rows[:, 0] == number + 1]
        truth.append(Boxes(own[:, 1].astype(int), from_corner_and_sides(own[:, 2:6]) - 1))
    return Scene(itertools.islice(decode_frames(path), 0, count, every), truth)


def side_by_side(paths, starts=(0,) * 6):
    """Put six clips in two rows of three, which makes 1920x1024. Each is black until its start."""
    scenes = [single(path) for path in paths]
    corners = [(WIDTH * (place % 3), HEIGHT * (place // 3)) for place in range(6)]

    def frames():
        for number, parts in enumerate(zip(*(scene.frames for scene in scenes), strict=True)):
            image = Image.new("RGB", (3 * WIDTH, 2 * HEIGHT))
            for part, corner, start in zip(parts, corners, starts, strict=True):
                if number >= start:
                    image.paste(part.read(), corner)
            yield ImageFrame(image, number=number, seconds=number / FPS)

    truth = []
    for parts in zip(*(scene.truth for scene in scenes), strict=True):
        ids = [part.ids + 100 * place for place, part in enumerate(parts)]
        boxes = [part.corners + corner * 2 for part, corner in zip(parts, corners, strict=True)]
        truth.append(Boxes(np.concatenate(ids), np.concatenate(boxes)))
    return Scene(frames(), truth)


def panning(paths):
    """Move a crop over six clips at up to 560 pixels a second, and shake it by 4 pixels."""
    scene, seconds = side_by_side(paths), np.arange(FRAMES)[:, None] / FPS
    corners = (320, 152) + (300, 130) * np.sin(2 * np.pi * seconds / (4, 2.7))
    corners += np.random.default_rng(0).normal(0, 4, corners.shape)
    windows = np.hstack([corners, corners + CROP]).round().astype(int)
    frames = (
        replace(frame, image=frame.read(tuple(window)))
        for frame, window in zip(scene.frames, windows.tolist(), strict=True)
    )
    truth = []
    for (ids, boxes), window in zip(scene.truth, windows, strict=True):
        boxes = boxes - window[[0, 1, 0, 1]]
        is_inside = ((centre(boxes) >= 0) & (centre(boxes) < CROP)).all(1)
        truth.append(Boxes(ids[is_inside], boxes[is_inside]))
    return Scene(frames, truth)


def _known(split):
    """Return the clips of the classes that the starter knows."""
    return clips(split, "DRONE", "BIRD")


def _at_30(split):
    if split == "train":  # Tuning replays these hundreds of times.
        return [single(path, count=FRAMES // 2) for path in _known(split)[::2]]
    return list(map(single, _known(split)))


# What makes the scenes of each condition, from a split's name.
CONDITIONS = {
    "30 frames a second": _at_30,
    "5 frames a second": lambda split: [single(path, every=6) for path in _known(split)],
    "panning": lambda split: [panning(_known(split)[:6]), panning(_known(split)[-6:])],
}
