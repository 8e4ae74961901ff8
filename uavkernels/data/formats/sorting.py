"""Sorts images into splits, by the lists that hold them or else by their folders."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from uavkernels.data.formats.index import FileIndex
from uavkernels.data.formats.layout import Candidates, by_split
from uavkernels.data.formats.lists import Listing
from uavkernels.data.formats.split_names import is_plain_split, name_splits, split_kind


class Sorted(NamedTuple):
    """Each split's images, and the list that it came from if there is one."""

    images: dict[str, list[Path]]
    lists: dict[str, Path]


def sort_into_splits(
    candidates: Candidates,
    listings: Sequence[Listing],
    unlisted: Sequence[Path],
    labels: Mapping[Path, Path],
) -> Sorted:
    """Return the splits of listed and of unlisted images. `labels` are the images' label files.

    A list is final, so an image in a listed split's folder, but not in its list, is in no split.
    """
    index, listed = candidates.index, _name_listings(listings, candidates)
    members = [(name, image) for name, listing in listed for image in listing.images]
    listed_kinds = {split_kind(name) for name, _ in listed if name} - {None}
    # A folder that holds lists of splits is no split itself, whatever it is called.
    names = _name_by_folders(index, unlisted, labels, "" if listed else index.root_name)
    for name, image in zip(names, unlisted, strict=True):
        if name is None or split_kind(name) not in listed_kinds:
            members.append((name, image))
    return Sorted(
        {name: list(dict.fromkeys(images)) for name, images in by_split(members).items()},
        {name: listing.source for name, listing in reversed(listed) if name},
    )


def _name_listings(
    listings: Sequence[Listing], candidates: Candidates
) -> list[tuple[str | None, Listing]]:
    index = candidates.index
    paths = [(*index.folder(own.source.parent).names, own.name) for own in listings]
    named = []
    for name, listing in zip(name_splits(paths, ""), listings, strict=True):
        is_given_list = listing.source == candidates.given and listing.source.stem == listing.name
        if is_given_list and not is_plain_split(listing.name):
            name = listing.name  # A list that the user names is a split, whatever it is called.
        named.append((name, listing))
    return named


def _name_by_folders(
    index: FileIndex, images: Sequence[Path], labels: Mapping[Path, Path], root_name: str
) -> list[str | None]:
    """Either an image's folders or its label file's may say which split it is in."""
    by_image, by_label = (
        name_splits([index.folder(file.parent).names for file in files], root_name)
        for files in (images, [labels.get(image, image) for image in images])
    )
    return [
        own if label is None or (own and split_kind(own) == split_kind(label)) else label
        for own, label in zip(by_image, by_label, strict=True)
    ]
