"""Writes detections as the benchmarks take them."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from uavkernels.data.dataset import Category, DetectionArrays, Split, pair_classes
from uavkernels.data.formats import visdrone
from uavkernels.errors import InputError
from uavkernels.files import write_atomically
from uavkernels.metrics.result_files import DOTA_PREFIX


def write_coco_results(
    file: Path, split: Split, classes: Sequence[Category], found: Sequence[DetectionArrays]
) -> None:
    """With the split's own ids. Detections of `classes` that it lacks are left out."""
    own = pair_classes(classes, split.classes)
    rows = [
        {
            "image_id": int(name) if is_number else name,
            "category_id": split.classes[own[label]].id,
            "bbox": [x0, y0, x1 - x0, y1 - y0],
            "score": score,
        }
        for name, is_number, image in zip(split.ids.tolist(), split.numeric_ids, found, strict=True)
        for (x0, y0, x1, y1), score, label in zip(*(a.tolist() for a in image), strict=True)
        if own[label] >= 0
    ]
    write_atomically(file, json.dumps(rows).encode())


class Submission:
    """A folder of text files. Making one checks the names, and `start` empties the folder."""

    NAME: str

    def __init__(self, out: Path, classes: Sequence[Category], images: Sequence[Path]) -> None:
        self.folder, self.classes = out / f"{self.NAME}-submission", classes
        for stem, count in Counter(image.stem for image in images).most_common(1):
            if count > 1:
                raise InputError(f"{count} images are named {stem}, but a submission takes one")

    def start(self) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        for earlier in self.folder.glob("*.txt"):
            earlier.unlink()

    def add(self, image: Path, found: DetectionArrays) -> None:
        """`found` is by falling score."""
        raise NotImplementedError


class VisDroneSubmission(Submission):
    NAME = "visdrone"

    def __init__(self, out: Path, classes: Sequence[Category], images: Sequence[Path]) -> None:
        super().__init__(out, classes, images)
        self._numbers = pair_classes(classes, visdrone.CLASSES) + 1
        if not self._numbers.any():
            raise InputError("a VisDrone submission needs a model with VisDrone's class names")

    def add(self, image: Path, found: DetectionArrays) -> None:
        rows = (
            f"{x0:.2f},{y0:.2f},{x1 - x0:.2f},{y1 - y0:.2f},{score:.7f},{number},-1,-1"
            for (x0, y0, x1, y1), score, label in zip(*found, strict=True)
            if (number := self._numbers[label])
        )
        (self.folder / f"{image.stem}.txt").write_text("".join(f"{row}\n" for row in rows))


class DotaSubmission(Submission):
    NAME = "dota"

    def __init__(self, out: Path, classes: Sequence[Category], images: Sequence[Path]) -> None:
        super().__init__(out, classes, images)
        for name in (*(category.name for category in classes), *(image.stem for image in images)):
            if not re.fullmatch(r"\w[\w.+()-]*", name):
                raise InputError(f"{name!r} cannot name a class or an image in DOTA's files")
        self._files = [self.folder / f"{DOTA_PREFIX}{category.name}.txt" for category in classes]

    def start(self) -> None:
        super().start()
        for file in self._files:
            file.touch()

    def add(self, image: Path, found: DetectionArrays) -> None:
        for label in np.unique(found.labels):
            with self._files[label].open("a", encoding="utf-8") as file:
                for box, score, _ in zip(*found.take(found.labels == label), strict=True):
                    print(image.stem, f"{score:.7f}", *(f"{side:.2f}" for side in box), file=file)


SUBMISSIONS = {kind.NAME: kind for kind in (VisDroneSubmission, DotaSubmission)}
