"""A runner that behaves like a local nano model, on painted squares: red ones, and green ones."""

import numpy as np
from scipy import ndimage
from scipy.special import logit

from uavkernels.data.dataset import Category
from uavkernels.runtime import Detector, InferenceSettings, ModelCard, Runner
from uavkernels.runtime.runner import Outputs

RED, GREEN = 0, 1
FITTED = InferenceSettings(size=192, tiled=True, any_size=True, object_side=128, duplicate_iou=0.55)


class FindsPaint(Runner):
    """It spends three queries on each square of 4 to 140 pixels, and sees a larger one's corner."""

    def __init__(self, settings):
        classes = Category(0, "red"), Category(1, "green")
        self.card, self.shapes = ModelCard(classes=classes, inference=settings), []

    def propose(self, image):
        for label in (RED, GREEN):
            for y, x in ndimage.find_objects(ndimage.label(image[..., label] > 200)[0]):
                side = max(x.stop - x.start, y.stop - y.start)
                if side > 140:
                    yield label, 0.7, (x.start, y.start, x.start + 40, y.start + 40)
                elif side >= 4:
                    for score in (0.9, 0.8, 0.1):
                        yield label, score, (x.start, y.start, x.stop, y.stop)

    def run(self, pixels):
        self.shapes.append(pixels.shape[:3])
        count, height, width = pixels.shape[:3]
        queries = 40 * (height + width) // 384 if self.card.inference.any_size else 40
        logits = np.full((count, queries, 2), -20, np.float32)
        boxes = np.full((count, queries, 4), 0.5, np.float32)
        for i, image in enumerate(pixels):
            for query, (label, score, box) in zip(
                range(queries), self.propose(image), strict=False
            ):
                low, high = np.reshape(box, (2, 2)) / (width, height)
                logits[i, query, label] = logit(score)
                boxes[i, query] = *(low + high) / 2, *(high - low)
        return Outputs(logits, boxes)

    @property
    def pixels_seen(self):
        return sum(map(np.prod, self.shapes))


def detector(settings=FITTED, batch_size=None):
    return Detector(FindsPaint(settings), batch_size=batch_size)


def scene(width, height, red=(), green=()):
    pixels = np.zeros((height, width, 3), np.uint8)
    for label, boxes in ((RED, red), (GREEN, green)):
        for x0, y0, x1, y1 in boxes:
            pixels[y0:y1, x0:x1, label] = 255
    return pixels


def crowd(count, width, height, side=10):
    """Squares in cells that are drawn at random."""
    columns, rows = width // (side + 6), height // (side + 6)
    cells = np.random.default_rng(count).choice(columns * rows, count, replace=False)
    corners = np.stack([cells % columns, cells // columns], 1) * (side + 6) + 3
    return np.hstack([corners, corners + side]).tolist()


def assert_finds(result, boxes, tolerance=0.01):
    assert len(result.xyxy) == len(boxes)
    assert np.abs(result.xyxy[:, None] - boxes).max(-1).min(0).max() <= tolerance
