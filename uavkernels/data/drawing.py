"""Draws labelled boxes on a picture."""

import colorsys
import functools
from collections.abc import Sequence
from typing import NamedTuple

from PIL import Image, ImageDraw, ImageFont

from uavkernels.data.fonts import DEFAULT_FONT, drawable_name, split_by_font

_SIZE, _SIZE_OF_OTHER_SCRIPTS = 10, 13  # In line widths. Chinese has too many strokes for 10.
_GOLDEN_RATIO = 0.618  # Steps of this share of the colour wheel keep any number of hues apart.


class Mark(NamedTuple):
    """Describes one box to draw.

    Attributes:
        box: Its corners x0, y0, x1, y1, in pixels.
        name: The class's name, which starts the caption.
        category_id: The class's id, which stands in for a name that no installed font can draw.
        class_index: The class's place among the classes, which chooses the colour.
        note: What follows the name in the caption, such as a score.
        colour: Its red, green and blue, in place of the class's colour.
        trail: Points x, y through which a line of that colour is drawn.
    """

    box: Sequence[float]
    name: str
    category_id: int | str
    class_index: int
    note: str = ""
    colour: tuple[int, ...] | None = None
    trail: Sequence[tuple[float, float]] = ()

    def caption(self) -> str:
        """Return the text that is drawn beside the box."""
        return f"{drawable_name(self.name, self.category_id)} {self.note}"


def colour_of(mark: Mark) -> tuple[int, ...]:
    """Return a mark's red, green and blue."""
    if mark.colour is not None:
        return mark.colour
    rgb = colorsys.hsv_to_rgb((0.3 + mark.class_index * _GOLDEN_RATIO) % 1, 0.75, 1)
    return tuple(round(255 * channel) for channel in rgb)


def draw_boxes(image: Image.Image, marks: Sequence[Mark]) -> Image.Image:
    """Draw every box, and the captions that fit.

    Args:
        image: An RGB picture.
        marks: The boxes. Earlier ones get their captions first.

    Returns:
        A copy of the picture with the boxes on it.
    """
    picture = image.copy()
    draw = ImageDraw.Draw(picture)
    line = max(1, round(max(image.size) / 1000))
    # Small objects stand close, so a caption is left out where it would hide one, or another.
    taken = Image.new("1", image.size)
    reserve = ImageDraw.Draw(taken)
    for mark in reversed(marks):
        draw.line(list(mark.trail), colour_of(mark), line)
        x0, y0, x1, y1 = mark.box
        outline = (x0 - line, y0 - line, x1 + line, y1 + line)
        draw.rectangle(outline, None, colour_of(mark), line)
        reserve.rectangle((x0, y0, x1, y1), 1)
    for mark in marks:
        x0, y0, _, y1 = mark.box
        caption = _Caption(mark.caption(), line)
        left = max(0, min(x0 - line, image.width - caption.width))
        for top in (y0 - line - caption.height - 2, y1 + line + 2):
            area = round(left), round(top), round(left + caption.width), round(top + caption.height)
            if top >= 0 and area[3] <= image.height and taken.crop(area).getbbox() is None:
                caption.draw(draw, left, top, colour_of(mark))
                reserve.rectangle(area, 1)
                break
    return picture


def draw_caption(
    draw: ImageDraw.ImageDraw, corner: tuple[float, float], text: str, colour: tuple[int, ...]
) -> None:
    """Draw a line of small text, in any script, with its left and top at `corner`."""
    _Caption(text, 1).draw(draw, *corner, colour)


class _Caption:
    """Sets a line of text in as many fonts as it needs, on one baseline."""

    def __init__(self, text: str, line: int) -> None:
        runs = split_by_font(text.strip())
        is_plain = all(run.font == DEFAULT_FONT for run in runs)
        size = line * (_SIZE if is_plain else _SIZE_OF_OTHER_SCRIPTS)
        self._line, self._ascent = line, _load_font(DEFAULT_FONT, size).getmetrics()[0]
        self._runs = []
        self.width, self.height = 0.0, 0.0
        for run in runs:
            font = _load_font(run.font, size)
            _, _, width, descent = font.getbbox(run.text, anchor="ls")
            self._runs.append((self.width, run.text, font))
            self.width, self.height = self.width + width, max(self.height, self._ascent + descent)

    def draw(self, draw: ImageDraw.ImageDraw, x: float, y: float, colour: tuple[int, ...]) -> None:
        for start, text, font in self._runs:
            place = x + start, y + self._ascent
            draw.text(place, text, colour, font, "ls", stroke_width=self._line, stroke_fill=0)


@functools.lru_cache(maxsize=32)
def _load_font(file: str, size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(file, size)
