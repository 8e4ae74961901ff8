"""Makes the splits to train on and to score, from splits whose images are whole rasters."""

import warnings
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from uavkernels.data.boxes import centre
from uavkernels.data.checks import Checked
from uavkernels.data.dataset import Split
from uavkernels.data.division import DIVISION_FILE, HELD_OUT, Division, digests
from uavkernels.data.ground.cells import Area
from uavkernels.data.ground.cutting import cut_for_scoring, cut_for_training, objects_of
from uavkernels.data.ground.holding_out import choose_held_out
from uavkernels.data.ground.scene import Overlaps
from uavkernels.errors import DataWarning, InputError


def usual_resolution(checked: Checked) -> float:
    """Return the metres per pixel of the raster that holds a split's median object."""
    own = [scene.raster.metres_per_pixel for scene in checked.scenes]
    by_object = np.repeat(own, np.diff(checked.split.starts))
    return float(np.quantile(by_object if len(by_object) else own, 0.5, method="lower"))


def rasters_for_training(
    train: Checked,
    val: Checked | None,
    tests: Sequence[Checked],
    seed: int,
    trained_on: Collection[str],
    resolution: float | None,
) -> tuple[Split, Split, Division | None]:
    """Cut rasters into training and validation images. With no val split, ground is held out.

    Args:
        train: The training split.
        val: The validation split, if there is one.
        tests: Other splits whose ground is not to be trained on.
        seed: Decides which ground is held out.
        trained_on: What the starting weights record of their training images.
        resolution: The images' metres per pixel. By default it is the usual one of `train`.

    Returns:
        The two splits, and the division if one was made.
    """
    whole, scenes = train.accepted(), train.scenes
    resolution = resolution or usual_resolution(train)
    _tell_of_resampling(train, resolution)
    areas = _without_ground_of(train, [*([val] if val else []), *tests])
    # Resampling mixes neighbouring pixels, so training keeps a cell away from scored ground.
    hidden = [(scene.labelled - own).grown() for scene, own in zip(scenes, areas, strict=True)]
    training = cut_for_training(whole, scenes, areas, hidden, resolution)
    if not len(training.boxes):
        raise InputError(
            f"{whole.source} has no training objects outside the ground of val and test; give "
            "each split an area of its own, or put all the labels in one file to have it divided"
        )
    if val is not None:
        if count := sum(_count_objects(val, [own.recorded(trained_on) for own in val.scenes])):
            _warn(
                f"the starting weights were trained on {count} objects of "
                f"{val.split.name}, which lifts the scores"
            )
        validation = rasters_for_scoring(val, None, resolution)
        return training, validation.with_classes(training.classes), None

    left = [replace(scene, labelled=own) for scene, own in zip(scenes, areas, strict=True)]
    overlaps = Overlaps(left, left)
    centres = [centre(objects_of(whole, index)[0]) for index in range(len(whole))]
    seen = [scene.recorded(trained_on) for scene in scenes]
    held = choose_held_out(left, centres, seen, overlaps, seed)
    # An object on the border is scored if its centre is held out, so none of it may show.
    scored = []
    for index, area in enumerate(held):
        boxes = objects_of(whole, index)[0][area.covers(*centres[index].T)]
        scored.append(area.with_boxes(boxes).grown())
    rest = cut_for_training(
        whole,
        scenes,
        [own - other for own, other in zip(areas, held, strict=True)],
        [own | overlaps.carry(scored, index) for index, own in enumerate(hidden)],
        resolution,
    )
    validation = replace(cut_for_scoring(whole, scenes, held, resolution), name=HELD_OUT)
    if not (len(rest.boxes) and len(validation.boxes)):
        which = " that are new to the weights" * any(own.flags.any() for own in seen)
        _warn(
            f"{whole.source} has no val split, and too few objects{which} to hold any ground out; "
            "the scores will be those of the training ground"
        )
        return training, cut_for_scoring(whole, scenes, areas, resolution), None
    _warn(
        f"{whole.source} has no separate train and val splits, so ground with "
        f"{len(validation.boxes)} of its {len(whole.boxes)} objects is held out by seed {seed}; "
        f"the run's {DIVISION_FILE} lists it"
    )
    records = tuple(sorted({*trained_on, *digests(rest)}))
    division = Division(seed=seed, train=_names(rest), val=_names(validation), trained_on=records)
    return rest, validation, division


def rasters_for_scoring(
    checked: Checked, division: Division | None, resolution: float | None
) -> Split:
    """Cut a split's labelled ground into images, less what a run was trained on.

    Args:
        checked: The split.
        division: The run's division, or None to score all the ground.
        resolution: The images' metres per pixel, or None for each raster's own.
    """
    whole, scenes = checked.accepted(), checked.scenes
    _tell_of_resampling(checked, resolution)
    records = division.trained_on if division else ()
    areas = [scene.labelled - scene.recorded(records) for scene in scenes]
    split = cut_for_scoring(whole, scenes, areas, resolution)
    if len(split.boxes) == len(whole.boxes):
        return split
    if not len(split.boxes):
        raise InputError(
            f"the model was trained on all the labelled ground of {whole.source}; "
            f"to score it even so, give --split {whole.name}"
        )
    _warn(
        f"scoring the ground with the {len(split.boxes)} of {len(whole.boxes)} objects that the "
        f"run held out; --split {whole.name} scores it all"
    )
    return replace(split, name=HELD_OUT)


def _without_ground_of(train: Checked, others: Sequence[Checked]) -> list[Area]:
    """Return each training raster's labelled ground, less what other splits have of that raster.

    Another raster of the same ground may be a later flight, on which the user wants a score.
    """
    areas = [scene.labelled for scene in train.scenes]
    for other in others:
        overlaps = Overlaps(other.scenes, train.scenes)
        for index, scene in enumerate(train.scenes):
            for source in overlaps.sources_of(index):
                if other.scenes[source].raster.fingerprint == scene.raster.fingerprint:
                    areas[index] -= other.scenes[source].labelled
        theirs = [scene.labelled for scene in other.scenes]
        shared = [own & overlaps.carry(theirs, index) for index, own in enumerate(areas)]
        if count := sum(_count_objects(train, shared)):
            _warn(
                f"{count} training objects lie on ground that another raster shows in the "
                f"{other.split.name} split, which may lift the scores"
            )
    if lost := len(train.split.boxes) - sum(_count_objects(train, areas)):
        _warn(f"{lost} training objects lie on the ground of val or test, and are not trained on")
    return areas


def _count_objects(checked: Checked, areas: Sequence[Area]) -> list[int]:
    centres = (centre(objects_of(checked.split, index)[0]) for index in range(len(areas)))
    return [int(area.covers(*own.T).sum()) for area, own in zip(areas, centres, strict=True)]


def _names(split: Split) -> tuple[str, ...]:
    """Name each image by its raster and the rectangles of its ground."""
    return tuple(
        f"{Path(split.paths[index]).name}:{patch.record.partition(':')[2]}"
        for index, patch in split.patches.items()
    )


def _tell_of_resampling(checked: Checked, resolution: float | None) -> None:
    rasters = [scene.raster for scene in checked.scenes]
    changed = [own for own in rasters if own.at_resolution(resolution).size != own.size]
    if changed:
        more = f", as are {len(changed) - 1} more rasters" if len(changed) > 1 else ""
        _warn(
            f"{changed[0].path} has {changed[0].metres_per_pixel:.3g} m per pixel, and is "
            f"resampled to the model's {resolution:.3g} m{more}"
        )


def _warn(message: str) -> None:
    warnings.warn(message, DataWarning, stacklevel=3)
