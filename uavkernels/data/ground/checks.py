"""Checks labels against their rasters, and finds the ground that they stand for."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from uavkernels.data.boxes import centre
from uavkernels.data.checks import Checked, Finding, check_labels
from uavkernels.data.formats.labels import LABELLED_AREA, Kind, Labels
from uavkernels.data.formats.layout import Part
from uavkernels.data.frames import Window
from uavkernels.data.ground.cells import Area, reach_into
from uavkernels.data.ground.labelled import around_labels, inside_outlines
from uavkernels.data.ground.raster import Raster
from uavkernels.data.ground.scene import Scene
from uavkernels.data.sharing import Share, map_files
from uavkernels.errors import InputError

LONGEST_SIDE_READ = 1024
# No data is shown as prediction sees it, this many pixels deep. A black shadow looks the same.
NO_DATA_SHOWN = 64


def check_rasters(part: Part, labels: Labels, bands: Sequence[int] | None, share: Share) -> Checked:
    """Check a split whose images are whole rasters. All their labelled ground is read.

    Args:
        part: The split.
        labels: Its rows, in each raster's own pixels.
        bands: The bands that make the picture, from 1, or None for the usual ones.
        share: Spreads the reading over the processes of a run.

    Returns:
        The split with a scene for each raster, less the objects that are not on labelled ground.
    """
    scenes, images, strays, bad_images = [], [], [], []
    for image in labels.images:
        raster = Raster.open(image.path, bands)
        is_object = reach_into(image.boxes, (0, 0, *raster.size)) & (image.kinds == Kind.OBJECT)
        is_stray = np.zeros_like(is_object)
        if image.outlines:
            labelled = inside_outlines(raster.size, image.outlines)
            is_stray = is_object & ~labelled.covers(*centre(image.boxes.clip(0, raster.size * 2)).T)
            labelled = labelled.with_boxes(image.boxes[is_object & ~is_stray])
        else:
            labelled = around_labels(raster.size, image.boxes[is_object])
        try:
            with_data = _with_data(raster, labelled.grown(), share)
        except InputError as error:
            with_data = labelled
            bad_images.append(f"{image.file} labels a bad raster: {error}")
        is_kept = is_object & ~is_stray
        is_blank = is_kept & ~with_data.grown().meets(image.boxes)
        labelled &= with_data.grown(NO_DATA_SHOWN).with_boxes(image.boxes[is_kept & ~is_blank])

        for rows, why in ((is_stray, "lies outside the labelled area"), (is_blank, "has no data")):
            strays += [
                Finding(labels.where(image, row), why) for row in np.flatnonzero(rows).tolist()
            ]
        scenes.append(Scene(raster, labelled, is_stated=bool(image.outlines)))
        images.append(image.take(~(is_stray | is_blank)))
    checked = check_labels(part, replace(labels, images=images), decode=False)
    return replace(
        checked,
        bad_images=bad_images,
        off_the_ground=strays,
        remarks=[*labels.remarks, *_tell_of_guesses(part, scenes)],
        scenes=scenes,
    )


def _with_data(raster: Raster, area: Area, share: Share) -> Area:
    """Return the cells of an area in which any pixel holds data."""
    windows = list(area.windows(LONGEST_SIDE_READ))
    found = map_files(partial(_cells_with_data, raster, area.side), windows, share)
    flags = np.zeros_like(area.flags)
    for (left, top, _, _), cells in zip(windows, found, strict=True):
        if isinstance(cells, InputError):
            raise cells
        row, column = top // area.side, left // area.side
        flags[row : row + cells.shape[0], column : column + cells.shape[1]] = cells
    return replace(area, flags=flags)


def _cells_with_data(raster: Raster, side: int, window: Window) -> np.ndarray | InputError:
    """An error is returned, so that every process of a run comes to know of it."""
    left, top, right, bottom = window
    try:
        valid = raster.frame.holds_data(
            (left, top, min(right, raster.size[0]), min(bottom, raster.size[1]))
        )
    except InputError as error:
        return error
    for axis in (0, 1):
        valid = np.logical_or.reduceat(valid, np.arange(0, valid.shape[axis], side), axis)
    return valid


def _tell_of_guesses(part: Part, scenes: Sequence[Scene]) -> list[str]:
    guessed = [scene for scene in scenes if not scene.is_stated]
    if not guessed:
        return []
    used = sum(scene.labelled.pixels for scene in guessed)
    whole = sum(scene.labelled.flags.size * scene.labelled.side**2 for scene in guessed)
    name = guessed[0].raster.path if len(guessed) == 1 else f"{len(guessed)} rasters"
    return [
        f"{part.source}: only the ground around the labels is used, {100 * used / whole:.3g}% of "
        f"{name}, and every object there must be labelled; to choose that ground yourself, draw "
        f"polygons of the class {LABELLED_AREA!r}"
    ]
