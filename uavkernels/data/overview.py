"""Pictures of a raster that is too large to show: an overview, and a sheet of crops."""

import math
import random
from collections.abc import Iterable, Sequence

import numpy as np
from PIL import Image, ImageDraw

from uavkernels.data.boxes import centre, long_side, widened
from uavkernels.data.drawing import Mark, colour_of, draw_boxes, draw_caption
from uavkernels.data.frames import Frame, Window

OVERVIEW_SIDE = 2560
MOST_CROPS, _COLUMNS = 60, 10
_LEAST_MARK = 6  # The side of a box on the overview, so that a speck shows.
_CELL, _GAP, _CAPTION_LINE = 160, 4, 14  # In the sheet's pixels.
_LEAST_CROP, _CROP_IN_OBJECTS = 64, 2.5  # A crop's side, in the raster's pixels and in objects.


def _overview_size(size: tuple[int, int]) -> tuple[int, int]:
    """Return the width and height of the overview of a picture of this size."""
    width, height = (max(1, round(side * min(1, OVERVIEW_SIDE / max(size)))) for side in size)
    return width, height


def blank_overview(frame: Frame) -> Image.Image:
    """Return the overview that a frame would have if it held no data."""
    return Image.new("RGB", _overview_size(frame.size), next(iter(frame.fill_colours), 0))


def paint(
    overview: Image.Image,
    size: tuple[int, int],
    window: Window,
    view: Window,
    pictures: Sequence[Frame],
) -> None:
    """Fill in a part of an overview.

    Args:
        overview: The overview, which is changed.
        size: The width and height of the whole picture.
        window: The part of that picture to fill in.
        view: A part that includes the window.
        pictures: That view at ever smaller sizes, of which the least that will do is read.
    """
    factors = np.tile(np.divide(overview.size, size), 2)
    left, top, right, bottom = place = np.round(window * factors).astype(int).tolist()
    if right == left or bottom == top:
        return
    sides = np.subtract(view[2:], view[:2])
    detailed = [own for own in pictures if own.size[0] >= sides[0] * factors[0]]
    picture = (detailed[-1] if detailed else pictures[0]).read()
    box = (place / factors - view[:2] * 2) * np.tile(picture.size / sides, 2)
    box = box.clip(0, picture.size * 2)
    small = picture.resize((right - left, bottom - top), Image.Resampling.BOX, tuple(box))
    overview.paste(small, (left, top))


class Overview:
    """Draws a large frame's boxes, as they come, on a small picture of it."""

    def __init__(self, frame: Frame) -> None:
        self._frame = frame
        self._layer = Image.new("RGBA", _overview_size(frame.size))

    def add(self, marks: Iterable[Mark]) -> None:
        """Draw boxes, which are in the frame's pixels. There is no room for captions."""
        draw = ImageDraw.Draw(self._layer)
        factors = np.tile(np.divide(self._layer.size, self._frame.size), 2)
        for mark in marks:
            draw.rectangle(widened(mark.box * factors, _LEAST_MARK).tolist(), None, colour_of(mark))

    def picture(self) -> Image.Image:
        """Return the RGB overview with all the boxes so far."""
        picture = (self._frame.overview or self._frame.resized(self._layer.size).read()).copy()
        picture.paste(self._layer, mask=self._layer)
        return picture


def draw_on_frame(frame: Frame, marks: Sequence[Mark]) -> Image.Image:
    """Return a copy of a frame with boxes on it, or an overview if it is too large for memory."""
    if frame.block is None:
        return draw_boxes(frame.read(), marks)
    overview = Overview(frame)
    overview.add(marks)
    return overview.picture()


class CropSheet:
    """Keeps a random sample of a frame's boxes, so that its share of faults is that of them all."""

    def __init__(self, frame: Frame) -> None:
        self._frame, self._random = frame, random.Random(0)
        self._sample: list[tuple[float, Mark]] = []
        self._count = 0

    def add(self, marks: Iterable[Mark], scores: Iterable[float]) -> None:
        """Offer boxes to the sample. All that are ever offered have the same chance."""
        for scored in zip(scores, marks, strict=True):
            self._count += 1
            if len(self._sample) < MOST_CROPS:
                self._sample.append(scored)
            elif (place := self._random.randrange(self._count)) < MOST_CROPS:
                self._sample[place] = scored

    def picture(self) -> Image.Image | None:
        """Return the crops by falling score, each with its caption, or None if there are none."""
        if not self._sample:
            return None
        columns = min(_COLUMNS, len(self._sample))
        rows = math.ceil(len(self._sample) / columns)
        width, height = _CELL + _GAP, _CELL + 2 * _CAPTION_LINE + _GAP
        sheet = Image.new("RGB", (columns * width + _GAP, rows * height + _GAP))
        for number, (_, mark) in enumerate(sorted(self._sample, key=lambda own: -own[0])):
            row, column = divmod(number, columns)
            sheet.paste(self._cell(mark), (column * width + _GAP, row * height + _GAP))
        return sheet

    def _cell(self, mark: Mark) -> Image.Image:
        """Return a square around a box, above its caption and the pixel of its centre."""
        box = np.array(mark.box)
        zoom = _CELL / max(_LEAST_CROP, _CROP_IN_OBJECTS * long_side(box))
        width, height = (max(1, round(side * zoom)) for side in self._frame.size)
        scaled = box * np.tile(np.divide((width, height), self._frame.size), 2)
        left, top = (centre(scaled) - _CELL / 2).round().astype(int).tolist()
        window = max(left, 0), max(top, 0), min(left + _CELL, width), min(top + _CELL, height)
        cell = Image.new("RGB", (_CELL, _CELL + 2 * _CAPTION_LINE))
        crop = self._frame.resized((width, height)).read(window)
        cell.paste(crop, (window[0] - left, window[1] - top))
        draw = ImageDraw.Draw(cell)
        outline = scaled - (left, top, left, top) + (-1, -1, 1, 1)
        draw.rectangle(outline.tolist(), None, colour_of(mark))
        x, y = centre(box)
        for line, text in enumerate([mark.caption(), f"x {x:.0f}, y {y:.0f}"]):
            draw_caption(draw, (1, _CELL + line * _CAPTION_LINE), text, colour_of(mark))
        return cell
