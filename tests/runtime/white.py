"""A runner that finds white patches, so that tests know the right boxes."""

import numpy as np
from PIL import Image
from scipy import ndimage

from uavkernels.data.dataset import Category
from uavkernels.runtime import Detector, InferenceSettings, ModelCard, Runner
from uavkernels.runtime.runner import Outputs

CLASSES = (Category(7, "wide"), Category(3, "tall"))


class FindsWhite(Runner):
    """A patch that is taller than wide is of the second class, and scores lower."""

    def __init__(self, classes):
        self.card = ModelCard(classes=classes, inference=InferenceSettings(size=64, tiled=True))

    def run(self, pixels):
        logits = np.full((len(pixels), 8, 2), -20, np.float32)
        boxes = np.full((len(pixels), 8, 4), 0.5, np.float32)
        for i, image in enumerate(pixels):
            patches = ndimage.find_objects(ndimage.label(image[..., 0] > 200)[0])
            for query, (y, x) in enumerate(patches[:8]):
                width, height = x.stop - x.start, y.stop - y.start
                logits[i, query, int(height > width)] = 1 if height > width else 3
                boxes[i, query] = x.start + width / 2, y.start + height / 2, width, height
                boxes[i, query] /= 64
        return Outputs(logits, boxes)


def detector(classes=CLASSES, batch_size=1):
    return Detector(FindsWhite(classes), batch_size=batch_size)


def scene(*boxes, size=(64, 48)):
    pixels = np.zeros((*size[::-1], 3), np.uint8)
    for x0, y0, x1, y1 in boxes:
        pixels[y0:y1, x0:x1] = 255
    return pixels


def save_scene(path, *boxes):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(scene(*boxes)).save(path, "PNG")
    return path
