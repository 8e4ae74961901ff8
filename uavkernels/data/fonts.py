"""Finds installed fonts for users' text, so that none of it is drawn as empty boxes."""

import functools
import itertools
import os
from typing import NamedTuple

import matplotlib
import numpy as np
from matplotlib.ft2font import FT2Font

# Pillow's own font has no accents.
DEFAULT_FONT = f"{matplotlib.get_data_path()}/fonts/ttf/DejaVuSans.ttf"
_UNASSIGNED = 0x0378  # Only a font of placeholders has a glyph for it.
_STYLES = ("bold", "black", "italic", "oblique", "light", "thin")


class Run(NamedTuple):
    """Holds a stretch of text, and the file of a font that can draw it."""

    text: str
    font: str


def drawable_name(name: str, category_id: int | str) -> str:
    """Return a class's name on one line, or its id if no installed font can draw the name."""
    name = " ".join(name.split())
    return name if all(map(_font_for, name)) else f"class {category_id}"


def split_by_font(text: str) -> list[Run]:
    """Split text where the font changes. A character that no font has becomes a question mark."""
    drawable = (character if _font_for(character) else "?" for character in text)
    groups = itertools.groupby(drawable, lambda character: _font_for(character) or DEFAULT_FONT)
    return [Run("".join(characters), font) for font, characters in groups]


@functools.cache
def _font_for(character: str) -> str | None:
    if ord(character) in _code_points(DEFAULT_FONT):
        return DEFAULT_FONT
    if not character.isprintable():
        return None
    return next((font for font in _installed() if ord(character) in _code_points(font)), None)


@functools.cache
def _installed() -> list[str]:
    """List the system's font files, with plain sans-serif ones first."""
    # Imported only when it is needed, as its first import reads every font.
    from matplotlib.font_manager import findSystemFonts

    def rank(font: str) -> tuple[bool, bool, str]:
        name = os.path.basename(font).lower()
        return any(style in name for style in _STYLES), "sans" not in name, name

    return sorted(findSystemFonts(), key=rank)


@functools.cache
def _code_points(file: str) -> np.ndarray:
    """List a font's characters in an array, as sets of them would be large for many fonts."""
    try:
        font = FT2Font(file)
    except (OSError, RuntimeError):  # It is damaged, or a bitmap font of one size.
        return np.empty(0, np.int32)
    is_usable = font.scalable and not font.get_char_index(_UNASSIGNED)
    return np.array(list(font.get_charmap()) if is_usable else [], np.int32)
