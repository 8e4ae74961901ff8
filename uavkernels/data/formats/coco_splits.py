"""Finds a data set's COCO files, and which split each one is."""

import re
from dataclasses import replace
from functools import partial
from pathlib import Path

from uavkernels.data.formats import coco
from uavkernels.data.formats.finding import ImageFinder
from uavkernels.data.formats.layout import Candidates, Layout, LeftOut, Part, by_split
from uavkernels.data.formats.lists import find_lists
from uavkernels.data.formats.sorting import sort_into_splits
from uavkernels.data.formats.split_names import Certainty, is_plain_split, mention_in, name_splits
from uavkernels.data.formats.text import Head

ROBOFLOW_NAME = "_annotations.coco.json"
_PREFIX = "instances_"
_TABLE = re.compile(r'"(?:images|annotations?)"\s*:\s*\[\s*[{\]]')
_OTHER_TASKS = ("captions_", "person_keypoints_", "panoptic_", "stuff_", "image_info_")


def recognises(file: Path, head: Head) -> bool:
    """Return whether a JSON file is an object with one of COCO's tables, or may go on with one."""
    may_go_on = head.is_partial and ('"categories"' in head.text or is_plain_split(file.stem))
    return head.text.lstrip().startswith("{") and (may_go_on or bool(_TABLE.search(head.text)))


def is_named_as_labels(file: Path) -> bool:
    """Return whether a file's name marks it as COCO's, even if it is too damaged to show that."""
    name = file.name.lower()
    is_a_split = file.parent.name.lower() == "annotations" and mention_in(file.stem) is not None
    return is_a_split or name.startswith(_PREFIX) or name == ROBOFLOW_NAME


def lay_out(candidates: Candidates) -> Layout:
    """Sort the files into splits. Several files of one split, as of flights, are pooled."""
    index, given = candidates.index, candidates.given
    every_file = [*candidates.files, *filter(is_named_as_labels, candidates.unsure)]
    files = [file for file in every_file if not file.name.lower().startswith(_OTHER_TASKS)]
    files = sorted({*files, given} if given else files or every_file)
    paths = [(*index.folder(file.parent).names, _own_name(file)) for file in files]
    splits = by_split(zip(name_splits(paths, index.root_name), files, strict=True))
    if given is not None:
        splits = _beside(given, splits)

    finder, parts = ImageFinder(index), []
    for name, own in splits.items():
        if mention_in(name) is None and len(own) == 1 and own[0].stem.lower().startswith(_PREFIX):
            name = _own_name(own[0])
        source = own[0] if len(own) == 1 else index.root
        parts.append(
            Part(
                name,
                source,
                partial(coco.read, {file: _images_split(file) for file in own}, finder),
            )
        )
    left_out = [LeftOut("label files of other tasks", sorted({*every_file} - {*files}))]
    if len(parts) == 1 and not is_plain_split(parts[0].name):
        parts, left_out = _split_by_images(parts[0], candidates, left_out)
    return Layout(parts) if given else Layout(parts, left_out, index.images)


def _split_by_images(
    whole: Part, candidates: Candidates, left_out: list[LeftOut]
) -> tuple[list[Part], list[LeftOut]]:
    """One file may label all the splits, which lists or the images' folders then tell apart."""
    labels, (lists, unused_lists) = whole.read(), find_lists(candidates)
    by_path = {image.path: image for image in labels.images}
    listed = {image for listing in lists for image in listing.images}
    lists = [own._replace(images=[i for i in own.images if i in by_path]) for own in lists]
    unlisted = [path for path in by_path if path not in listed]
    splits = sort_into_splits(candidates, lists, unlisted, {}).images
    if len(splits) < 2:
        return [whole._replace(read=lambda: labels)], left_out
    parts = [
        Part(name, whole.source, partial(replace, labels, images=[by_path[i] for i in images]))
        for name, images in splits.items()
    ]
    return parts, [*left_out, unused_lists]


def _own_name(file: Path) -> str:
    """Return the split that a file's name ends on, or else what follows `instances_`."""
    mention = mention_in(file.stem)
    if mention and mention.certainty > Certainty.IN_PASSING:
        return mention.split
    return file.stem[len(_PREFIX) :] if file.stem.lower().startswith(_PREFIX) else file.stem


def _images_split(file: Path) -> str:
    """ByteTrack's val_half.json holds the second halves of the training sequences."""
    return "train" if file.stem.lower() == "val_half" else _own_name(file)


def _beside(given: Path, splits: dict[str, list[Path]]) -> dict[str, list[Path]]:
    """Return the splits that go with a file, where a folder may hold several versions of each."""

    def version(file: Path) -> str:
        return re.sub(r"train(ing)?|val(id(ation)?)?|test(ing)?", "", file.name.lower())

    kept = {}
    for name, files in splits.items():
        if given in files:
            kept[name] = [given]
        elif mention_in(name) is not None:
            near = [file for file in files if given.parent.parent in file.parents[:2]]
            kin = [file for file in near if version(file) == version(given)]
            usual = list(filter(is_named_as_labels, near))
            if kin or usual:
                kept[name] = [file for file in kin if file.parent == given.parent] or kin or usual
    return kept
