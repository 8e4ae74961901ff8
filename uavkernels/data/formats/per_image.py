"""Finds the splits of a data set that has one label file for each image."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from uavkernels.data.formats.backgrounds import find_backgrounds
from uavkernels.data.formats.labels import Labels
from uavkernels.data.formats.layout import Candidates, Layout, LeftOut, Part
from uavkernels.data.formats.lists import Listing, find_lists
from uavkernels.data.formats.pairing import pair_labels
from uavkernels.data.formats.sorting import sort_into_splits
from uavkernels.data.formats.split_names import shared_start
from uavkernels.errors import InputError

# Takes a split's images, each with its label file. An image with none shows only background.
Reader = Callable[[list[tuple[Path, Path | None]]], Labels]


def lay_out(
    candidates: Candidates,
    read: Reader,
    stated: Sequence[Listing] = (),
    *,
    has_backgrounds: bool = False,
) -> Layout:
    """Pair images with labels, and sort them into splits.

    Args:
        candidates: The data set's files.
        read: The format's reader.
        stated: The splits of index files. Below such a file, an unlisted image is in no split.
        has_backgrounds: Whether the format gives no label file to an image with no objects.
    """
    index = candidates.index
    if not index.images:  # Saved detections can be scored on labels alone.
        for file in candidates.files:
            index.expect_image(file.with_suffix(".jpg"))
    lists, unused_lists = find_lists(candidates, stated)
    listings = [*stated, *lists]
    present, listed = set(index.images), {image for own in listings for image in own.images}
    missing = listed - present
    indexed_folders = {listing.source.parent for listing in stated}
    ruled_out = {image for top in indexed_folders for image in index.folder(top).images} - listed

    pairing = pair_labels(candidates, present - ruled_out if ruled_out else None)
    labels = pairing.labels
    if pairing.without_image and not labels and not missing:
        raise InputError(
            f"no label file has the name of an image; the first are {pairing.without_image[0]} "
            f"and {index.images[0]}"
        )
    usable, doubtful = list(labels), list[Path]()
    if has_backgrounds:
        backgrounds, doubtful = find_backgrounds(candidates, pairing, listed)
        usable = [image for image in index.images if image in labels or image in backgrounds]

    kept = {*usable, *missing}  # A missing image stays, so that the checks name it.
    splits = sort_into_splits(
        candidates,
        [own._replace(images=[image for image in own.images if image in kept]) for own in listings],
        [image for image in usable if image not in listed and image not in ruled_out],
        labels,
    )
    parts = []
    for name, images in splits.images.items():
        pairs = [(image, labels.get(image)) for image in images]
        folders = {(file or image).parent.parts for image, file in pairs}
        source = splits.lists.get(name) or Path(*shared_start(folders))
        parts.append(Part(name, source, partial(read, pairs), images))

    used = {image for images in splits.images.values() for image in images}
    unlabelled = sorted(present - kept - set(doubtful))
    left_out = [
        LeftOut("label files that have no image", pairing.without_image),
        LeftOut("label files for images that have a nearer one", pairing.second),
        LeftOut("images that an unused label file may belong to", doubtful),
        LeftOut("images that have no label file", unlabelled),
        LeftOut("images that no split lists", [image for image in usable if image not in used]),
        unused_lists,
    ]
    return Layout(parts, left_out)
