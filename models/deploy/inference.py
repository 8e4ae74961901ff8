"""From images to a network's inputs, and from its queries back to boxes on the images."""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Literal

import numpy as np
import torch
from PIL import Image
from pydantic import Field
from torch import Tensor

from uavkernels.data.dataset import DetectionArrays
from uavkernels.data.duplicates import suppress_duplicates
from uavkernels.data.images import BACKGROUND
from uavkernels.data.tiling import TileGrid
from uavkernels.models.networks.boxes import to_corners
from uavkernels.models.networks.structures import Predictions
from uavkernels.settings import InputSize, Settings

PIXELS_PER_BATCH = 2**19
SCORE_FLOOR = 0.01

# Takes inputs (B, 3, H, W) in [0, 1], and gives the predictions of one or more networks.
Networks = Callable[[Tensor], Iterable[Predictions]]


class InferenceSettings(Settings):
    size: InputSize = (640, 640)
    tiled: bool = False  # Else the whole image is stretched to `size`.
    scale: float = Field(default=1.0, gt=0, le=1)  # Applied before tiling.
    tile_overlap: float = Field(default=0.25, ge=0, le=0.75)
    pixels: Literal["upright-rgb"] = "upright-rgb"  # The rule of data.images.
    duplicate_iou: float | None = Field(default=None, gt=0, le=1)  # For one-to-many models.
    threshold: float = Field(default=0.5, ge=0, le=1)

    def usual_batch_size(self) -> int:
        return max(1, PIXELS_PER_BATCH // (self.size[0] * self.size[1]))


def select_detections(
    predictions: Predictions, size: tuple[int, int], threshold: float
) -> list[DetectionArrays]:
    """For each input, one detection at most for each query, of its best class, in pixels."""
    scores, labels = predictions.logits.float().sigmoid().max(-1)
    corners = to_corners(predictions.boxes).clamp(0, 1)
    keep = (scores >= threshold) & (corners[..., 2:] > corners[..., :2]).all(-1)
    corners = corners * corners.new_tensor([size[1], size[0]] * 2)
    arrays = (tensor.cpu().numpy() for tensor in (corners, scores, labels, keep))
    return [DetectionArrays(*found).take(kept) for *found, kept in zip(*arrays, strict=True)]


class Scene:
    """One image on its way through the networks."""

    def __init__(self, image: Image.Image, settings: InferenceSettings) -> None:
        self.settings, self.original = settings, image.size
        height, width = settings.size
        if settings.tiled:
            width, height = (max(1, round(side * settings.scale)) for side in image.size)
        is_kept = (width, height) == image.size
        self.image = image if is_kept else image.resize((width, height), Image.Resampling.BILINEAR)
        self.grid = TileGrid((height, width), settings.size, settings.tile_overlap)
        self.found: list[tuple[DetectionArrays, ...]] = []  # By tile, then by network.

    def tiles(self) -> Iterator[np.ndarray]:
        height, width = self.settings.size
        for left, top in self.grid.origins:
            tile = np.full((height, width, 3), BACKGROUND, dtype=np.uint8)
            right, bottom = (
                min(left + width, self.image.width),
                min(top + height, self.image.height),
            )
            window = np.asarray(self.image.crop((left, top, right, bottom)))
            tile[: window.shape[0], : window.shape[1]] = window
            yield tile

    def assemble(self, per_tile: Iterable[DetectionArrays], threshold: float) -> DetectionArrays:
        found = self._deduplicate(self.grid.merge([self._deduplicate(tile) for tile in per_tile]))
        stretch = np.tile(np.divide(self.original, self.image.size), 2)
        boxes = np.minimum(found.boxes * stretch, self.original * 2)
        order = np.argsort(-found.scores, kind="stable")
        return found._replace(boxes=boxes).take(order[found.scores[order] >= threshold])

    def _deduplicate(self, found: DetectionArrays) -> DetectionArrays:
        iou = self.settings.duplicate_iou
        return found if iou is None else suppress_duplicates(found, iou)


def to_inputs(tiles: Sequence[np.ndarray]) -> Tensor:
    return torch.from_numpy(np.stack(tiles)).permute(0, 3, 1, 2) / 255


def find_objects(
    images: Iterable[Image.Image],
    networks: Networks,
    settings: InferenceSettings,
    threshold: float,
    batch_size: int | None = None,
) -> Iterator[list[DetectionArrays]]:
    """For each RGB image, each network's detections by falling score. Batches span images."""
    scenes: deque[Scene] = deque()

    def all_tiles() -> Iterator[tuple[Scene, np.ndarray]]:
        for image in images:
            scenes.append(scene := Scene(image, settings))
            yield from ((scene, tile) for tile in scene.tiles())

    # Weak pieces take part in the merge, so that a box does not depend on the threshold.
    floor = min(threshold, SCORE_FLOOR)
    tiles, per_batch = all_tiles(), batch_size or settings.usual_batch_size()
    while batch := list(itertools.islice(tiles, per_batch)):
        inputs = to_inputs([tile for _, tile in batch])
        with torch.no_grad():
            by_network = [select_detections(p, settings.size, floor) for p in networks(inputs)]
        for (scene, _), found in zip(batch, zip(*by_network, strict=True), strict=True):
            scene.found.append(found)
        while scenes and len(scenes[0].found) == len(scenes[0].grid.origins):
            scene = scenes.popleft()
            yield [scene.assemble(found, threshold) for found in zip(*scene.found, strict=True)]
