"""From frames to a network's inputs, and from its queries back to boxes on the frames."""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator

import numpy as np
from scipy.special import expit

from uavkernels.data.dataset import DetectionArrays
from uavkernels.data.duplicates import suppress_duplicates
from uavkernels.data.frames import Frame
from uavkernels.data.images import BACKGROUND
from uavkernels.data.tiling import TileGrid
from uavkernels.runtime.card import InferenceSettings
from uavkernels.runtime.runner import Outputs

PIXELS_PER_BATCH = 2**19
SCORE_FLOOR = 0.01

# Takes uint8 pixels (B, H, W, 3), and gives the outputs of one or more networks.
Networks = Callable[[np.ndarray], Iterable[Outputs]]


def select_detections(
    outputs: Outputs, size: tuple[int, int], threshold: float
) -> list[DetectionArrays]:
    """Return each input's detections in its pixels: at most one a query, of its best class."""
    scores, labels = expit(outputs.logits.max(-1)), outputs.logits.argmax(-1)
    centres, sides = outputs.boxes[..., :2], outputs.boxes[..., 2:]
    corners = np.concatenate([centres - sides / 2, centres + sides / 2], axis=-1).clip(0, 1)
    keep = (scores >= threshold) & (corners[..., 2:] > corners[..., :2]).all(-1)
    corners *= np.array([size[1], size[0]] * 2, corners.dtype)
    return [
        DetectionArrays(*found).take(kept)
        for *found, kept in zip(corners, scores, labels, keep, strict=True)
    ]


class Scan:
    """Cuts one frame into inputs, and puts together what the networks find in them."""

    def __init__(self, frame: Frame, settings: InferenceSettings) -> None:
        self.settings, self.original_size = settings, frame.size
        height, width = settings.size
        if settings.tiled:
            width, height = (max(1, round(side * settings.scale)) for side in frame.size)
        self.scaled = frame.resized((width, height))
        self.grid = TileGrid((height, width), settings.size, settings.tile_overlap)
        self.found: list[tuple[DetectionArrays, ...]] = []  # By tile, then by network.

    def tiles(self) -> Iterator[np.ndarray]:
        """Yield the inputs as uint8 (H, W, 3), with grey where the frame ends."""
        height, width = self.settings.size
        frame_width, frame_height = self.scaled.size
        for left, top in self.grid.origins.tolist():
            right, bottom = min(left + width, frame_width), min(top + height, frame_height)
            tile = np.asarray(self.scaled.read((left, top, right, bottom)))
            if tile.shape[:2] != (height, width):
                margins = (0, height - tile.shape[0]), (0, width - tile.shape[1]), (0, 0)
                tile = np.pad(tile, margins, constant_values=BACKGROUND)
            yield tile

    def merge(self, per_tile: Iterable[DetectionArrays], threshold: float) -> DetectionArrays:
        """Return one box for each object in the frame's own pixels, by falling score."""
        found = self._deduplicate(self.grid.merge([self._deduplicate(tile) for tile in per_tile]))
        stretch = np.tile(np.divide(self.original_size, self.scaled.size), 2)
        boxes = np.minimum(found.boxes * stretch, self.original_size * 2)
        order = np.argsort(-found.scores, kind="stable")
        return found._replace(boxes=boxes).take(order[found.scores[order] >= threshold])

    def _deduplicate(self, found: DetectionArrays) -> DetectionArrays:
        iou = self.settings.duplicate_iou
        return found if iou is None else suppress_duplicates(found, iou)


def find_objects(
    frames: Iterable[Frame],
    networks: Networks,
    settings: InferenceSettings,
    threshold: float,
    batch_size: int | None = None,
) -> Iterator[list[DetectionArrays]]:
    """Scan frames with one or more networks that share their inputs.

    Args:
        frames: They are read only as their turn comes.
        networks: Gives each network's outputs for a batch of pixels.
        settings: How the frames are cut, and the boxes merged.
        threshold: The lowest score kept.
        batch_size: The inputs in a batch, which may span frames. The default suits a CPU.

    Yields:
        For each frame, each network's detections by falling score.
    """
    scans: deque[Scan] = deque()

    def all_tiles() -> Iterator[tuple[Scan, np.ndarray]]:
        for frame in frames:
            scans.append(scan := Scan(frame, settings))
            yield from ((scan, tile) for tile in scan.tiles())

    # Weak pieces take part in the merge, so that a box does not depend on the threshold.
    floor = min(threshold, SCORE_FLOOR)
    per_batch = batch_size or max(1, PIXELS_PER_BATCH // (settings.size[0] * settings.size[1]))
    tiles = all_tiles()
    while batch := list(itertools.islice(tiles, per_batch)):
        pixels = np.stack([tile for _, tile in batch])
        by_network = [select_detections(own, settings.size, floor) for own in networks(pixels)]
        for (scan, _), found in zip(batch, zip(*by_network, strict=True), strict=True):
            scan.found.append(found)
        while scans and len(scans[0].found) == len(scans[0].grid.origins):
            scan = scans.popleft()
            yield [scan.merge(found, threshold) for found in zip(*scan.found, strict=True)]
