"""Recognises the data sets whose papers stretch whole images, in any label format."""

import re
from pathlib import Path

from uavkernels.data.dataset import Split
from uavkernels.data.formats import coco, visdrone
from uavkernels.data.names import folded

VISDRONE_LONGEST_SIDE, AITOD_SIDE, DET_FLY_SIZE = 2000, 800, (3840, 2160)
_DRONE_SETS = {
    "DUT Anti-UAV": r"(?<![a-z])dut(?![a-z])|dutanti",
    "Det-Fly": r"det[-_ ]?fly",
    "UAVSwarm": r"uav[-_ ]?swarm",
}


def paper_set_of(split: Split) -> str | None:
    """Return the name of the papers' data set that a split seems to be from, or None.

    A format or a folder's name alone is not enough, as users keep their own photos in those too.
    DOTA is not among these sets, because its recipe already cuts tiles.
    """
    # Of several sets that were joined, all must be the same one.
    ends = {_paper_set_by(split, Path(path).absolute()) for path in split.paths[[0, -1]]}
    return ends.pop() if len(ends) == 1 else None


def _paper_set_by(split: Split, image: Path) -> str | None:
    place = folded(str(image))
    names = {folded(category.name) for category in split.classes}
    longest_side = split.sizes.max()

    has_visdrone_classes = names >= {folded(category.name) for category in visdrone.CLASSES}
    if (has_visdrone_classes or "visdrone" in place) and longest_side <= VISDRONE_LONGEST_SIDE:
        return "VisDrone"
    if names >= coco.AITOD_CLASSES and longest_side <= AITOD_SIDE:
        return "AI-TOD"

    # The other sets have objects of one class, which their makers call UAV.
    if split.labels.min() != split.labels.max():
        return None
    for name, pattern in _DRONE_SETS.items():
        if re.search(pattern, place):
            return name
    if folded(split.classes[split.labels[0]].name) != "uav":
        return None
    if (split.sizes == DET_FLY_SIZE).all():
        return "Det-Fly"
    if image.parent.name == "img" and image.parent.with_name("xml").is_dir():
        return "DUT Anti-UAV"
    return None
