"""Draws the pictures on which a detector went most wrong."""

import re
from pathlib import Path

import numpy as np

from uavkernels.data.dataset import hide_unlabelled
from uavkernels.data.drawing import Mark, draw_boxes
from uavkernels.files import replacing
from uavkernels.metrics.comparison import Comparison

ERRORS_FOLDER = "errors"
GREEN, RED, YELLOW = (64, 255, 64), (255, 48, 48), (255, 224, 0)
_LONGEST_NAME = 56  # Characters of up to 4 bytes, of the 255 that a file name may have.
_OUR_NAME = re.compile(r"\d+-.*\.boxes\.jpg")


def save_worst_pictures(comparison: Comparison, threshold: float, count: int, out: Path) -> None:
    """Draw the images with the most misses and false alarms, numbered from the worst.

    Args:
        comparison: The labels beside the detections.
        threshold: The lowest score that counts as a detection.
        count: The most pictures to draw. An image with no error is never drawn.
        out: The folder in which to make, or renew, the folder of pictures.
    """
    split = comparison.split
    detections, objects, missed = comparison.judge(threshold)
    is_right = (objects >= 0) & (split.labels[objects] == comparison.labels[detections])
    hits, false_alarms = detections[is_right], detections[~is_right]
    missed = np.append(missed, objects[(objects >= 0) & ~is_right])  # Found as another class.

    # Among images with as many errors, a confident false alarm is worse than a hesitant one.
    images = np.append(comparison.object_images[missed], comparison.images[false_alarms])
    errors = np.bincount(images, minlength=len(split))
    confidence = np.bincount(
        comparison.images[false_alarms], comparison.scores[false_alarms], minlength=len(split)
    )
    worst = np.lexsort((-confidence, -errors))[: min(count, np.count_nonzero(errors))]

    def mark(box: np.ndarray, label: int, note: str, colour: tuple[int, int, int]) -> Mark:
        category = split.classes[label]
        corners = np.sort(box.reshape(2, 2), axis=0).ravel()  # A file may have them swapped.
        return Mark(corners.tolist(), category.name, category.id, label, note, colour)

    folder = out / ERRORS_FOLDER
    folder.mkdir(parents=True, exist_ok=True)
    for earlier in folder.iterdir():
        if _OUR_NAME.fullmatch(earlier.name):
            earlier.unlink()
    for rank, index in enumerate(worst, start=1):
        marks = [
            mark(split.boxes[row], split.labels[row], "missed", YELLOW)
            for row in missed[comparison.object_images[missed] == index]
        ]
        for rows, word, colour in ((false_alarms, "false ", RED), (hits, "", GREEN)):
            for row in rows[comparison.images[rows] == index]:
                note = f"{word}{comparison.scores[row]:.2f}"
                marks.append(mark(comparison.boxes[row], comparison.labels[row], note, colour))
        image = split.read_image(index)
        hide_unlabelled(image, split, index)
        own_name = Path(split.paths[index]).name[-_LONGEST_NAME:]
        name = f"{rank:0{len(str(len(worst)))}}-{own_name}.boxes.jpg"
        with replacing(folder / name) as file:
            draw_boxes(image, marks).save(file, "JPEG", quality=92, subsampling=0)
