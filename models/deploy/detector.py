"""A trained model with its class names and preprocessing: images in, boxes out."""

import copy
import os
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch
from PIL import Image
from torch import Tensor

from uavkernels.data.dataset import Category, DetectionArrays
from uavkernels.data.drawing import Mark, draw_boxes
from uavkernels.data.images import to_rgb
from uavkernels.data.sources import Frame, Source, open_source
from uavkernels.errors import InputError
from uavkernels.models.deploy.devices import choose_device, choose_dtype
from uavkernels.models.deploy.heatmap import draw_heatmap
from uavkernels.models.deploy.inference import InferenceSettings, find_objects
from uavkernels.models.deploy.onnx_file import OnnxDescription, OnnxNetwork, is_onnx
from uavkernels.models.deploy.replay import Replayed
from uavkernels.models.networks.base import DetectionModel
from uavkernels.models.networks.structures import Predictions
from uavkernels.models.weights import STARTER, Description, load_weights, locate, save_weights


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
    trained_on: tuple[str, ...] = ()  # Images that `evaluate` leaves out; see data.division.

    def __init__(
        self,
        model: DetectionModel | OnnxNetwork,
        classes: Sequence[str | Category],
        inference: InferenceSettings | None = None,
        *,
        precision: str | None = None,
        cuda_graph: bool = False,
        batch_size: int | None = None,
    ) -> None:
        """Predicts with a fused copy of `model`, and saves the model as it was given.

        The copy is in `precision`, by default the model's. With `cuda_graph`, a GPU replays it
        from its second batch of each shape on. `batch_size` counts images or tiles.
        """
        if batch_size is not None and batch_size < 1:
            raise InputError(f"batch_size must be at least 1, not {batch_size}")
        self.classes = tuple(
            Category(index, item) if isinstance(item, str) else item
            for index, item in enumerate(classes)
        )
        self.model, self.inference, self.batch_size = (
            model,
            inference or InferenceSettings(),
            batch_size,
        )
        if isinstance(model, OnnxNetwork):
            if precision not in (None, "float32") or cuda_graph:
                raise InputError(
                    f"{model.path} runs as it was exported: in float32, with no replay"
                )
            return
        if len(classes) != model.config.num_classes:
            raise InputError(f"{len(classes)} class names for {model.config.num_classes} classes")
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
        path: str | os.PathLike[str] = STARTER,
        device: str | torch.device | None = None,
        *,
        precision: str | None = None,
        cuda_graph: bool = False,
        batch_size: int | None = None,
    ) -> Self:
        """From a weights file or an exported ONNX file. By default, the bundled drone spotter."""
        file = locate(path)
        model: DetectionModel | OnnxNetwork
        saved: Description | OnnxDescription
        if is_onnx(file):
            model = OnnxNetwork(file, device)
            saved = model.description
        else:
            model, saved = load_weights(file)
            model.to(choose_device(device))
        detector = cls(
            model,
            saved.classes,
            saved.inference,
            precision=precision,
            cuda_graph=cuda_graph,
            batch_size=batch_size,
        )
        detector.trained_on = saved.trained_on
        return detector

    def pytorch_model(self, purpose: str) -> DetectionModel:
        if isinstance(self.model, OnnxNetwork):
            raise InputError(
                f"{purpose} needs the weights that {self.model.path} was exported from"
            )
        return self.model

    def save(self, path: str | os.PathLike[str]) -> None:
        save_weights(
            Path(path), self.pytorch_model("saving"), self.classes, self.inference, self.trained_on
        )

    def predict(
        self, source: Source | Sequence[Source], threshold: float | None = None
    ) -> list[Result]:
        """One result for each frame: of a file, folder, pattern, Pillow image, RGB array or list.

        The default threshold is the one saved with the weights.
        """
        return list(self.stream(source, threshold))

    def stream(
        self, source: Source | Sequence[Source], threshold: float | None = None
    ) -> Iterator[Result]:
        """As `predict`, in flat memory. The results before an unreadable frame come first."""
        threshold = self.checked_threshold(threshold)
        for item in self.find_in_frames(open_source(source), threshold):
            if isinstance(item, InputError):
                raise item
            yield self.describe(*item)

    def checked_threshold(self, threshold: float | None) -> float:
        if threshold is not None and not 0 <= threshold <= 1:
            raise InputError(f"threshold must be from 0 to 1, not {threshold}")
        return self.inference.threshold if threshold is None else threshold

    def describe(self, frame: Frame, found: DetectionArrays) -> Result:
        detections = [
            Detection(self.classes[label].name, self.classes[label].id, score, tuple(box))
            for box, score, label in zip(*(array.tolist() for array in found), strict=True)
        ]
        source = None if frame.path is None else str(frame.path)
        return Result(source, frame.number, *frame.image.size, detections)

    def draw(self, image: Image.Image, result: Result) -> Image.Image:
        """A copy of the image with the result's boxes on it."""
        labels = {category.name: index for index, category in enumerate(self.classes)}
        marks = [
            Mark(d.box, d.label, d.category_id, labels[d.label], f"{d.score:.2f}")
            for d in result.detections
        ]
        return draw_boxes(to_rgb(image), marks)

    def heatmap(self, image: Image.Image) -> Image.Image:
        """A copy of the image, coloured where the model looks."""
        self.pytorch_model("a heatmap")
        return draw_heatmap(self._fused, to_rgb(image), self.inference)

    def find(self, images: Iterable[Image.Image], threshold: float) -> Iterator[DetectionArrays]:
        """The detections in each RGB image as arrays, by falling score."""
        results = find_objects(
            images, lambda inputs: [self.run(inputs)], self.inference, threshold, self.batch_size
        )
        return (found for (found,) in results)

    def find_in_frames(
        self, frames: Iterable[Frame | InputError], threshold: float
    ) -> Iterator[tuple[Frame, DetectionArrays] | InputError]:
        """Errors keep their place among the frames."""
        waiting: deque[Frame | InputError] = deque()

        def images() -> Iterator[Image.Image]:
            for frame in frames:
                waiting.append(frame)
                if isinstance(frame, Frame):
                    yield frame.image

        for found in self.find(images(), threshold):
            while isinstance(first := waiting.popleft(), InputError):
                yield first
            yield first, found
        yield from (error for error in waiting if isinstance(error, InputError))

    def run(self, inputs: Tensor) -> Predictions:
        """The network's output for inputs (B, 3, H, W) in [0, 1]."""
        if isinstance(self.model, OnnxNetwork):
            return self.model(inputs)
        return self._network(inputs.to(next(self._fused.parameters())))
