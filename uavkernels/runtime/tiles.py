"""The inputs that cover a picture, and the boxes that networks find in them."""

from collections.abc import Sequence

import numpy as np
from scipy.special import expit

from uavkernels.data.dataset import NO_DETECTIONS, DetectionArrays
from uavkernels.data.duplicates import suppress_duplicates
from uavkernels.data.frames import Frame, Window
from uavkernels.data.images import BACKGROUND
from uavkernels.data.tiling import TileGrid
from uavkernels.runtime.card import InferenceSettings
from uavkernels.runtime.crowds import Crowd, find_crowd, part_size
from uavkernels.runtime.passes import SEAM_MARGIN, Size, input_size
from uavkernels.runtime.runner import Outputs


def select_detections(outputs: Outputs, size: Size, threshold: float) -> list[DetectionArrays]:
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


def deduplicate(found: DetectionArrays, settings: InferenceSettings) -> DetectionArrays:
    """Return one box for each object, if the model proposes several."""
    iou = settings.duplicate_iou
    return found if iou is None else suppress_duplicates(found, iou)


class Tile:
    """Stands for one input: a window of a frame, with grey to its right and below it.

    Attributes:
        crowds: By network, the objects that left it short of queries. A network that had enough
            has no entry.
        parts: The smaller tiles through which those networks look again, if they do.
        is_empty: Whether its window holds no data, so that no network need see it.
    """

    def __init__(
        self, frame: Frame, window: Window, size: Size, settings: InferenceSettings
    ) -> None:
        self.frame, self.window, self.size, self.settings = frame, window, size, settings
        self.crowds: dict[int, Crowd] = {}
        self.parts: Cover | None = None
        self.is_empty = frame.is_empty(window)
        self._found: list[DetectionArrays] = []
        self._input: np.ndarray | None = None

    @property
    def shown(self) -> Size:
        """Return the window's height and width."""
        left, top, right, bottom = self.window
        return bottom - top, right - left

    def prepare(self) -> None:
        """Make the input before its turn, in a way that lets other threads run meanwhile."""
        if self._input is None:
            self._input = np.empty((*self.size, 3), np.uint8)
            self.frame.read_into(self._pad(self._input), self.window)

    def take_input(self) -> np.ndarray:
        """Return the input as uint8 (H, W, 3), and keep it no longer."""
        pixels, self._input = self._input, None
        if pixels is None:
            pixels = np.empty((*self.size, 3), np.uint8)
            self.write(pixels)
        return pixels

    def write(self, pixels: np.ndarray) -> None:
        """Fill a uint8 array (H, W, 3) of the tile's size with the input."""
        self._pad(pixels)[...] = self.frame.pixels(self.window)

    def _pad(self, pixels: np.ndarray) -> np.ndarray:
        """Make an input grey around the window's place, and return that place."""
        height, width = self.shown
        pixels[height:] = pixels[:height, width:] = BACKGROUND
        return pixels[:height, :width]

    def add(self, proposed: DetectionArrays, queries: int) -> None:
        """Keep what the next network found with this many queries."""
        distinct = deduplicate(proposed, self.settings)
        has_duplicates = self.settings.duplicate_iou is not None
        if (crowd := find_crowd(proposed, distinct, queries, has_duplicates)) is not None:
            self.crowds[len(self._found)] = crowd
        self._found.append(distinct)

    def divide(self) -> "Cover | None":
        """Return parts in which a crowd has more queries, or None if it cannot be divided."""
        part = part_size(self.shown, min(crowd.object_side for crowd in self.crowds.values()))
        if part is None:
            return None
        grid = TileGrid(self.shown, part, 0, SEAM_MARGIN)
        return Cover(
            self.frame, grid, input_size(part, self.settings), self.settings, self.window[:2]
        )

    def found(self, network: int) -> DetectionArrays:
        """Return one network's boxes, in the tile's pixels."""
        if self.is_empty:
            return NO_DETECTIONS
        if self.parts is not None and network in self.crowds:
            return self.parts.found(network)
        return self._found[network]


class Cover:
    """Holds the tiles of a grid that lies on a frame, with its left and top at `corner`."""

    def __init__(
        self,
        frame: Frame,
        grid: TileGrid,
        size: Size,
        settings: InferenceSettings,
        corner: Sequence[int] = (0, 0),
    ) -> None:
        self.frame, self.corner, self._grid, self._settings = frame, corner, grid, settings
        windows = np.add(grid.windows(), [*corner] * 2).tolist()
        self.tiles = [Tile(frame, tuple(window), size, settings) for window in windows]

    def found(self, network: int) -> DetectionArrays:
        """Return one network's boxes, one for each object, in pixels from the corner."""
        by_tile = [tile.found(network) for tile in self.tiles]
        # A lone tile has no seams, and its boxes are distinct unless the picture's edge cuts them.
        if len(by_tile) == 1 and (by_tile[0].boxes[:, 2:] <= self.tiles[0].shown[::-1]).all():
            return by_tile[0]._replace(boxes=by_tile[0].boxes.astype(float))
        return deduplicate(self._grid.merge(by_tile), self._settings)
