"""How names of classes and files are compared and ordered."""

import re
import unicodedata


def folded(name: str) -> str:
    """Equal for names that differ only in letter case, or in how accents are encoded."""
    return unicodedata.normalize("NFC", name.strip()).casefold()


def natural_order(name: str) -> str:
    """A key by which frame9 sorts next to frame10."""
    return re.sub(r"\d+", lambda number: number[0].zfill(20), name)
