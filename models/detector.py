"""A trained model with its class names and preprocessing: images in, boxes out."""

import copy
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import torch
from PIL import Image

from uavkernels.data.dataset import Category, Found
from uavkernels.data.drawing import draw_boxes
from uavkernels.data.images import list_images, read_image, to_rgb
from uavkernels.errors import InputError
from uavkernels.models.base import DetectionModel
from uavkernels.models.devices import choose_device, choose_dtype
from uavkernels.models.inference import Inference, find_objects
from uavkernels.models.replay import Replayed
from uavkernels.models.weights import load_weights, save_weights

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
        self,
        model: DetectionModel,
        classes: Sequence[str | Category],
        inference: Inference | None = None,
        *,
        precision: str | None = None,
        cuda_graph: bool = False,
    ) -> None:
        """Predicts with a fused copy of `model`, and saves the model as it was given.

        The copy is in `precision`, by default the model's. With `cuda_graph`, a GPU replays it
        from its second batch of each shape on.
        """
        if len(classes) != model.config.num_classes:
            raise InputError(f"{len(classes)} class names for {model.config.num_classes} classes")
        self.classes = tuple(
            Category(index, item) if isinstance(item, str) else item
            for index, item in enumerate(classes)
        )
        self.inference = inference or Inference()
        self.model = model
        self._fused = copy.deepcopy(model.deployable()).fuse()
        if precision is not None:
            self._fused.to(choose_dtype(precision))
        self._network = Replayed(self._fused) if cuda_graph else self._fused

    @property
    def class_names(self) -> list[str]:
        return [category.name for category in self.classes]

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        device: str | torch.device | None = None,
        *,
        precision: str | None = None,
        cuda_graph: bool = False,
    ) -> Self:
        model, description = load_weights(Path(path))
        return cls(
            model.to(choose_device(device)),
            description.classes,
            description.inference,
            precision=precision,
            cuda_graph=cuda_graph,
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        save_weights(Path(path), self.model, self.classes, self.inference)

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
        (found,) = self.find([image], threshold)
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

    def find(self, images: Iterable[Image.Image], threshold: float) -> Iterator[Found]:
        """The detections in each RGB image as arrays, by falling score."""
        like = next(self._fused.parameters())
        results = find_objects(
            images, lambda inputs: [self._network(inputs.to(like))], self.inference, threshold
        )
        return (found for (found,) in results)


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
        yield (
            None,
            to_rgb(
                Image.fromarray(source if source.dtype == np.uint8 else source.astype(np.float32))
            ),
        )
    elif isinstance(source, (list, tuple)):
        for item in source:
            yield from _open(item)
    else:
        raise TypeError(f"source must be a path, image, array or list, not {type(source).__name__}")
