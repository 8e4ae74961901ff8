"""Draws labelled boxes on a picture."""

import colorsys
from collections.abc import Sequence
from typing import NamedTuple

import matplotlib
from PIL import Image, ImageDraw, ImageFont

# Pillow's own font has no accents.
_FONT = f"{matplotlib.get_data_path()}/fonts/ttf/DejaVuSans.ttf"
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
    """

    box: Sequence[float]
    name: str
    category_id: int | str
    class_index: int
    note: str = ""
    colour: tuple[int, ...] | None = None


def _colour(label: int) -> tuple[int, ...]:
    rgb = colorsys.hsv_to_rgb((0.3 + label * _GOLDEN_RATIO) % 1, 0.75, 1)
    return tuple(round(255 * channel) for channel in rgb)


def draw_boxes(image: Image.Image, marks: Sequence[Mark]) -> Image.Image:
    """A copy with every box, and the captions that fit. Earlier marks get theirs first."""
    picture = image.copy()
    draw = ImageDraw.Draw(picture)
    line = max(1, round(max(image.size) / 1000))
    font = ImageFont.truetype(_FONT, 10 * line)
    # Small objects stand close, so a caption is left out where it would hide one, or another.
    taken = Image.new("1", image.size)
    reserve = ImageDraw.Draw(taken)
    for (x0, y0, x1, y1), _, _, label, _, colour in reversed(marks):
        colour = colour or _colour(label)
        draw.rectangle((x0 - line, y0 - line, x1 + line, y1 + line), None, colour, line)
        reserve.rectangle((x0, y0, x1, y1), 1)
    for (x0, y0, _, y1), name, _, label, note, colour in marks:
        colour = colour or _colour(label)
        caption = f"{name} {note}".strip()
        _, _, width, height = draw.textbbox((0, 0), caption, font)
        left = max(0, min(x0 - line, image.width - width))
        for top in (y0 - line - height - 2, y1 + line + 2):
            area = (round(left), round(top), round(left + width), round(top + height))
            if top >= 0 and area[3] <= image.height and taken.crop(area).getbbox() is None:
                draw.text((left, top), caption, colour, font, stroke_width=line, stroke_fill=0)
                reserve.rectangle(area, 1)
                break
    return picture
