"""Finds the splits of a data set that has one label file for each image."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from uavkernels.data.formats.index import IMAGE_FOLDER, FileIndex
from uavkernels.data.formats.labels import Labels
from uavkernels.data.formats.layout import Candidates, Layout, LeftOut, Part, by_split
from uavkernels.data.formats.lists import Listing, find_lists
from uavkernels.data.formats.pairing import UnusedLabels, pair_labels
from uavkernels.data.formats.split_names import (
    is_plain_split,
    name_splits,
    shared_start,
    split_kind,
)
from uavkernels.errors import InputError

# Takes a split's images, each with its label file. An image with none shows only background.
Reader = Callable[[list[tuple[Path, Path | None]]], Labels]


class Governed(NamedTuple):
    """The splits that index files state, which are final for the folders that hold those files."""

    listings: Sequence[Listing] = ()
    folders: Sequence[Path] = ()


def lay_out(
    candidates: Candidates,
    read: Reader,
    governed: Governed | None = None,
    *,
    has_backgrounds: bool = False,
) -> Layout:
    """Pair images with labels, and sort them into splits by lists and then by folders.

    With `has_backgrounds`, the format gives no label file to an image that has no objects.
    """
    index, governed = candidates.index, governed or Governed()
    if not index.images:  # Saved detections can be scored on labels alone.
        for file in candidates.files:
            index.expect_image(file.with_suffix(".jpg"))
    lists, useless_lists = find_lists(candidates, list(governed.folders))
    listed = _name_listings([*governed.listings, *lists], candidates)
    in_a_list = {image for _, listing in listed for image in listing.images}
    ruled_out = {
        image for top in governed.folders for image in index.folder(top).images
    } - in_a_list
    pairing = pair_labels(candidates, {*index.images} - ruled_out if ruled_out else None)
    labels = pairing.labels
    if pairing.without_image and not labels and in_a_list <= {*index.images}:
        raise InputError(
            f"no label file has the name of an image; the first are {pairing.without_image[0]} "
            f"and {index.images[0]}"
        )

    # A listed image that is missing stays, so that the checks name it.
    usable = {*labels} | (in_a_list - {*index.images})
    doubtful = []
    if has_backgrounds:
        unused = UnusedLabels(pairing, candidates.others)
        for image in _among_labelled(index, labels, in_a_list):
            if unused.may_label(image):
                doubtful.append(image)
            else:
                usable.add(image)

    members = [(name, image) for name, own in listed for image in own.images if image in usable]
    in_order = index.images if has_backgrounds else list(labels)
    rest = [image for image in in_order if image in usable and image not in in_a_list]
    free = [image for image in rest if image not in ruled_out]
    listed_kinds = {split_kind(name) for name, _ in listed if name} - {None}
    for name, image in zip(_name_by_folders(index, free, labels), free, strict=True):
        if name is None or split_kind(name) not in listed_kinds:
            members.append((name, image))

    parts, sources = [], {name: listing.source for name, listing in reversed(listed)}
    for name, images in by_split(members).items():
        pairs = [(image, labels.get(image)) for image in dict.fromkeys(images)]
        source = sources.get(name) or _common_folder([file or image for image, file in pairs])
        parts.append(Part(name, source, partial(read, pairs)))

    used, known = {image for _, image in members}, {*usable, *doubtful}
    left_out = [
        LeftOut("label files that have no image", pairing.without_image),
        LeftOut("label files for images that have a nearer one", pairing.second),
        LeftOut("images that an unused label file may belong to", doubtful),
        LeftOut("images that have no label file", [i for i in index.images if i not in known]),
        LeftOut("images that no split lists", [image for image in rest if image not in used]),
        useless_lists,
    ]
    return Layout(parts, left_out)


def _name_listings(
    listings: list[Listing], candidates: Candidates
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
    index: FileIndex, images: list[Path], labels: dict[Path, Path]
) -> list[str | None]:
    """Either an image's folders or its label file's may say which split it is in."""
    by_image, by_label = (
        name_splits([index.folder(file.parent).names for file in files], index.root_name)
        for files in (images, [labels.get(image, image) for image in images])
    )
    return [
        own if label is None or (own and split_kind(own) == split_kind(label)) else label
        for own, label in zip(by_image, by_label, strict=True)
    ]


def _among_labelled(index: FileIndex, labels: dict[Path, Path], listed: set[Path]) -> list[Path]:
    """Return the images with no label file that are listed, or lie among labelled ones.

    Others, such as masks or a flight that nobody has labelled yet, must not pass for background.
    """
    labelled = {image.parent for image in labels}

    def is_among_labelled(folder: Path) -> bool:
        # A folder of backgrounds may lie inside one of labelled images, but a split may not.
        while folder not in labelled:
            is_top = folder in (index.root, folder.parent) or IMAGE_FOLDER.fullmatch(folder.name)
            if is_top or is_plain_split(folder.name) or folder.parent == index.root:
                return False
            folder = folder.parent
        return True

    folders = set(filter(is_among_labelled, {image.parent for image in index.images}))
    unlabelled = (image for image in index.images if image not in labels)
    return [image for image in unlabelled if image in listed or image.parent in folders]


def _common_folder(files: list[Path]) -> Path:
    return Path(*shared_start({file.parent.parts for file in files}))
