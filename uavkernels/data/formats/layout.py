"""What a format is given to find a data set's splits, and what it gives back."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, TypeVar

from uavkernels.data.formats.index import FileIndex
from uavkernels.data.formats.labels import Labels
from uavkernels.data.formats.split_names import REMAINDER, WHOLE_SET

MOST_NAMED_IN_A_NOTE = 5

Item = TypeVar("Item")


@dataclass(frozen=True)
class Candidates:
    """A data set's files, sorted by whether they hold labels in the format that is being read."""

    index: FileIndex
    given: Path | None  # The file that the user named, if it was not a folder.
    files: list[Path]  # In that format.
    unsure: list[Path]  # With its suffix, but empty, damaged or about something else.
    others: list[Path]  # In other formats.


class Part(NamedTuple):
    """A split that has been found, but not read."""

    name: str
    source: Path
    read: Callable[[], Labels]
    images: Sequence[Path] = ()  # Where they are known without reading the labels.


class LeftOut(NamedTuple):
    """Files that are not used, all for one reason."""

    what: str  # Such as "label files that have no image".
    files: Sequence[Path]

    def note(self) -> str:
        """Return one line that counts the files and names the first few."""
        named = ", ".join(map(str, self.files[:MOST_NAMED_IN_A_NOTE]))
        more = len(self.files) - MOST_NAMED_IN_A_NOTE
        return f"left out {len(self.files)} {self.what}: {named}" + (
            f", and {more} more that check-data --json lists" if more > 0 else ""
        )


@dataclass
class Layout:
    """A data set's splits, and every label file or image that is in none of them."""

    parts: list[Part]
    left_out: list[LeftOut] = field(default_factory=list)
    # Images of which only reading the labels can tell whether they are used.
    unclaimed: Sequence[Path] = ()
    is_on_rasters: bool = False  # Whether its images are rasters, which are used by area.


def by_split(items: Iterable[tuple[str | None, Item]]) -> dict[str, list[Item]]:
    """Group items by their split's name. Those of no split are pooled under one name."""
    groups: dict[str | None, list[Item]] = {}
    for name, item in items:
        groups.setdefault(name, []).append(item)
    if "val" in groups and "valid" in groups:
        groups["val"] += groups.pop("valid")
    unnamed = WHOLE_SET if len(groups) == 1 else REMAINDER
    return {name or unnamed: group for name, group in groups.items()}
