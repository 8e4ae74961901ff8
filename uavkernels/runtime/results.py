"""What a detector found in one frame."""

import os
from dataclasses import InitVar, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from uavkernels.data.boxes import centre
from uavkernels.data.dataset import DetectionArrays
from uavkernels.data.drawing import Mark
from uavkernels.data.frames import Frame
from uavkernels.data.georeference import Georeference
from uavkernels.data.overview import draw_on_frame
from uavkernels.data.sources import Source, read_frames
from uavkernels.errors import InputError

if TYPE_CHECKING:
    import supervision


@dataclass(frozen=True)
class Detection:
    """Describes one object that was found.

    Attributes:
        label: The name of its class.
        category_id: Its class's id in the annotations that the model was trained on.
        score: The model's confidence, from 0 to 1.
        box: Its corners x0, y0, x1, y1, in the upright picture's pixels.
        class_index: Its class's place in `Detector.class_names`.
    """

    label: str
    category_id: int
    score: float
    box: tuple[float, float, float, float]
    class_index: int

    def mark(self) -> Mark:
        """Return how it is drawn: with its score, and in its class's colour."""
        return Mark(self.box, self.label, self.category_id, self.class_index, f"{self.score:.2f}")


@dataclass(frozen=True)
class Result:
    """Holds the detections in one image, page or video frame.

    Attributes:
        source: The file's path, or None for a picture in memory.
        frame: The number of the frame or page, or the place in a batch or iterator, from 0.
        seconds: The frame's time since its video began, and 0 for any other picture.
        width: The upright picture's width in pixels.
        height: Its height.
        detections: The objects, by falling score.
        place: For a picture in memory, how many such came before it in its source. By this `plot`
            finds it in a list, where each has frame 0. It is neither compared nor saved.
        georeference: What converts the pixels of a GeoTIFF or a drone's photo to positions, or
            None. It too is neither compared nor saved.
    """

    source: str | None
    frame: int
    seconds: float
    width: int
    height: int
    detections: list[Detection]
    place: InitVar[int] = 0
    georeference: Georeference | None = field(default=None, compare=False, repr=False, kw_only=True)

    def __post_init__(self, place: int) -> None:
        if place:
            object.__setattr__(self, "place", place)

    @property
    def xyxy(self) -> np.ndarray:
        """Return the boxes as floats (N, 4): x0, y0, x1, y1 in pixels."""
        return np.array([found.box for found in self.detections], float).reshape(-1, 4)

    @property
    def scores(self) -> np.ndarray:
        """Return the scores as floats (N,), highest first."""
        return np.array([found.score for found in self.detections], float)

    @property
    def class_index(self) -> np.ndarray:
        """Return each box's place in `Detector.class_names`, as integers (N,)."""
        return np.array([found.class_index for found in self.detections], int)

    @property
    def lonlat(self) -> np.ndarray:
        """Return the longitude and latitude (N, 2) of each box's centre, or NaN if it has none."""
        if self.georeference is None:
            return np.full((len(self.detections), 2), np.nan)
        return self.georeference.to_map(centre(self.xyxy))

    @property
    def size_metres(self) -> np.ndarray:
        """Return the metres of ground (N, 2) across and down each box's middle, or else NaN."""
        if self.georeference is None:
            return np.full((len(self.detections), 2), np.nan)
        x0, y0, x1, y1 = self.xyxy.T
        x, y = (x0 + x1) / 2, (y0 + y1) / 2
        starts, ends = np.column_stack([x0, y, x, y0]), np.column_stack([x1, y, x, y1])
        metres = self.georeference.metres_between(starts.reshape(-1, 2), ends.reshape(-1, 2))
        return metres.reshape(-1, 2)

    def to_arrays(self) -> DetectionArrays:
        """Return `xyxy`, `scores` and `class_index` as one tuple."""
        return DetectionArrays(self.xyxy, self.scores, self.class_index)

    def to_supervision(self) -> "supervision.Detections":
        """Convert the result for the `supervision` package, which must be installed.

        Returns:
            Its `Detections`, with the class index as `class_id` and the name as `class_name`.
        """
        import supervision

        names = np.array([found.label for found in self.detections], str)
        return supervision.Detections(
            self.xyxy, confidence=self.scores, class_id=self.class_index, data={"class_name": names}
        )

    def plot(self, image: Source) -> Image.Image:
        """Draw the boxes, with their names and scores.

        Args:
            image: The picture that the result is of, in any form that `Detector.predict` takes.
                Of a video, folder, batch or list, the result's own frame is drawn.

        Returns:
            An upright RGB copy of the picture, with the boxes on it. Of a large raster it is an
            overview.
        """
        frame = self._own_frame(image)
        if frame.size != (self.width, self.height):
            raise InputError(
                f"the result is of a {self.width}x{self.height} picture, "
                f"but this one is {frame.size[0]}x{frame.size[1]}"
            )
        return draw_on_frame(frame, [found.mark() for found in self.detections])

    def _own_frame(self, source: Source) -> Frame:
        """Return the source's only frame, or else the one that the result names."""
        count, in_memory = 0, 0
        for frame in read_frames(source):
            count += 1
            if frame.path is None:
                if self.source is None and in_memory == vars(self).get("place", 0):
                    return frame
                in_memory += 1
            elif frame.number == self.frame and self._is_from(frame.path):
                return frame  # The rest of a video need not be read.
        if count != 1:
            raise InputError(f"cannot tell which of these {count} pictures the result is of")
        return frame

    def _is_from(self, path: Path) -> bool:
        return self.source is not None and os.path.realpath(path) == os.path.realpath(self.source)
