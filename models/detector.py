"""A trained model with its class names and preprocessing: images in, boxes out."""

import copy
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import torch
from PIL import Image

from uavkernels.data.dataset import Category, Found
from uavkernels.data.drawing import draw_boxes
from uavkernels.data.images import BACKGROUND, list_images, read_image, to_rgb
from uavkernels.data.tiling import TileGrid
from uavkernels.errors import InputError
from uavkernels.models.devices import choose_device
from uavkernels.models.hsf_detr import HSFDETR
from uavkernels.models.postprocess import select_detections
from uavkernels.models.weights import Description, Inference, load_weights, save_weights

PIXELS_PER_BATCH = 2**20
SCORE_FLOOR = 0.01

Source = str | os.PathLike[str] | Image.Image | np.ndarray


@dataclass(frozen=True)
class Detection:
    label: str
    category_id: int  # As in the training set's annotations.
    score: float
    box: tuple[float, float, float, float]  # x0, y0, x1, y1 in the upright image's pixels.


@dataclass(frozen=True)
class Result:
    source: str | None  # None for an image that was passed in memory.
    frame: int
    width: int
    height: int
    detections: list[Detection]  # By falling score.


class Detector:
    def __init__(
        self, model: HSFDETR, classes: Sequence[str | Category], inference: Inference | None = None
    ) -> None:
        """Predicts with a fused copy of `model`, and saves the model as it was given."""
        if len(classes) != model.config.num_classes:
            raise InputError(f"{len(classes)} class names for {model.config.num_classes} classes")
        self.classes = tuple(
            Category(index, item) if isinstance(item, str) else item
            for index, item in enumerate(classes)
        )
        self.inference = inference or Inference()
        self.model = model
        self._fused = copy.deepcopy(model).fuse()

    @property
    def class_names(self) -> list[str]:
        return [category.name for category in self.classes]

    @classmethod
    def load(cls, path: str | os.PathLike[str], device: str | torch.device | None = None) -> Self:
        model, description = load_weights(Path(path))
        return cls(model.to(choose_device(device)), description.classes, description.inference)

    def save(self, path: str | os.PathLike[str]) -> None:
        description = Description(
            config=self.model.config,
            fused=self.model.fused,
            classes=self.classes,
            inference=self.inference,
        )
        save_weights(Path(path), self.model, description)

    def predict(
        self, source: Source | Sequence[Source], threshold: float | None = None
    ) -> list[Result]:
        """One result for each image: of a file, a folder, a Pillow image, an RGB array, or a list.

        The default threshold is the one saved with the weights.
        """
        threshold = self.checked_threshold(threshold)
        return [self.detect(image, name, threshold) for name, image in _open(source)]

    def checked_threshold(self, threshold: float | None) -> float:
        if threshold is not None and not 0 <= threshold <= 1:
            raise InputError(f"threshold must be from 0 to 1, not {threshold}")
        return self.inference.threshold if threshold is None else threshold

    def detect(self, image: Image.Image, name: str | None, threshold: float) -> Result:
        found = self.find(image, threshold)
        detections = [
            Detection(self.classes[label].name, self.classes[label].id, score, tuple(box))
            for box, score, label in zip(*(array.tolist() for array in found), strict=True)
        ]
        return Result(name, 0, image.width, image.height, detections)

    def draw(self, image: Image.Image, result: Result) -> Image.Image:
        """A copy of the image with the result's boxes on it."""
        labels = {category.name: index for index, category in enumerate(self.classes)}
        marks = [(d.box, f"{d.label} {d.score:.2f}", labels[d.label]) for d in result.detections]
        return draw_boxes(to_rgb(image), marks)

    def find(self, image: Image.Image, threshold: float) -> Found:
        """The detections in an RGB image as arrays, by falling score."""
        settings = self.inference
        height, width = settings.size
        if settings.tiled:
            width, height = (max(1, round(side * settings.scale)) for side in image.size)
        pixels = np.asarray(image.resize((width, height), Image.Resampling.BILINEAR))
        grid = TileGrid((height, width), settings.size, settings.tile_overlap)
        # Weak pieces take part in the merge, so that a box does not depend on the threshold.
        found = grid.merge(list(self._run(pixels, grid, min(threshold, SCORE_FLOOR))))
        stretch = np.array([image.width / width, image.height / height] * 2)
        boxes = np.minimum(found.boxes * stretch, image.size * 2)
        order = np.argsort(-found.scores, kind="stable")
        return found._replace(boxes=boxes).take(order[found.scores[order] >= threshold])

    def _run(self, pixels: np.ndarray, grid: TileGrid, floor: float) -> Iterator[Found]:
        height, width = size = self.inference.size
        parameter = next(self._fused.parameters())
        per_batch = max(1, PIXELS_PER_BATCH // (height * width))
        for first in range(0, len(grid.origins), per_batch):
            origins = grid.origins[first : first + per_batch]
            tiles = np.full((len(origins), height, width, 3), BACKGROUND, dtype=np.uint8)
            for tile, (left, top) in zip(tiles, origins, strict=True):
                window = pixels[top : top + height, left : left + width]
                tile[: window.shape[0], : window.shape[1]] = window
            with torch.inference_mode():
                batch = torch.from_numpy(tiles).to(parameter.device).permute(0, 3, 1, 2)
                predictions = self._fused(batch.to(parameter.dtype) / 255)
                found = select_detections(predictions, size, floor, self.inference.duplicate_iou)
            yield from found


def _open(source: Source | Sequence[Source]) -> Iterator[tuple[str | None, Image.Image]]:
    if isinstance(source, (str, os.PathLike)):
        yield from ((str(path), read_image(path)) for path in list_images(Path(source)))
    elif isinstance(source, Image.Image):
        yield None, to_rgb(source)
    elif isinstance(source, np.ndarray):
        is_colour = source.ndim == 3 and source.shape[2] in (3, 4) and source.dtype == np.uint8
        if source.size == 0 or not (source.ndim == 2 or is_colour):
            found = f"{source.dtype} {source.shape}"
            raise InputError(f"an array must be (H, W) or uint8 (H, W, 3), not {found}")
        yield None, to_rgb(Image.fromarray(source))
    elif isinstance(source, (list, tuple)):
        for item in source:
            yield from _open(item)
    else:
        raise TypeError(f"source must be a path, image, array or list, not {type(source).__name__}")
