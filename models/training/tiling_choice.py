"""Chooses tiles for a recipe of whole images, where stretching would ruin the objects."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from uavkernels.data.dataset import Split
from uavkernels.errors import DataWarning, InputError
from uavkernels.models.training.paper_sets import paper_set_of
from uavkernels.models.training.recipe import Recipe
from uavkernels.models.training.sampling import scale_for_tiles
from uavkernels.runtime.card import InferenceSettings

# An object's side is the square root of its box's area.
LEAST_SIDE = 8  # Pixels, which is one cell of the networks' finest feature map.
LEAST_GAIN = 2  # Tiles cost time, so they must show an object at least this much larger.
RUINED_SHARE = 1 / 3  # Of one class's objects.
LEAST_CLASS_SHARE = 0.02  # Of all objects, so that a few stray labels decide nothing.


def may_choose_tiles(options: Mapping[str, Any], saved: Mapping[str, Any] | None) -> bool:
    """Return whether neither the user nor a stopped run has ruled the choice out.

    Args:
        options: The options that the user stated.
        saved: The settings of the run that is being resumed, if there is one.
    """
    if options.get("tiled") is not None or options.get("scene_tile") is not None:
        return False
    return saved is None


def choose_tiles(recipe: Recipe, training: Split) -> Recipe:
    """Return the recipe, changed to crops with a warning if stretching would ruin the objects.

    The papers' data sets keep their recipes, so that their scores can be set beside the papers'.
    """
    if recipe.tiled or recipe.scene_tile:
        return recipe
    if training.patches:  # Only tiles show a raster at one ground resolution.
        return recipe.replace(tiled=True)
    harm = _harm_of_stretching(training, recipe.size)
    if harm is None:
        return recipe
    if name := paper_set_of(training):
        outcome = (
            f"This looks like {name}, so its paper's recipe is kept; for tiles, set tiled=true"
        )
    else:
        outcome = "The model works on tiles instead; to stretch anyway, set tiled=false"
        recipe = recipe.replace(tiled=True)
    warnings.warn(f"{harm}. {outcome}", DataWarning, stacklevel=4)
    return recipe


def with_rasters(
    inference: InferenceSettings, training: Split, bands: tuple[int, ...] | None
) -> InferenceSettings:
    """Return the settings with the ground resolution and the bands of any training rasters."""
    if not training.patches:
        return inference
    if not inference.tiled:
        raise InputError("rasters are trained on in tiles, so tiled cannot be false")
    return inference.replace(ground_resolution=training.resolution, bands=bands)


def _harm_of_stretching(split: Split, size: tuple[int, int]) -> str | None:
    """Describe a typical object of the class that stretching ruins most, or return None."""
    single = ~split.crowd
    labels, boxes = split.labels[single], split.boxes[single]
    image_sides = split.sizes.repeat(np.diff(split.starts), axis=0)[single]
    sides = boxes[:, 2:] - boxes[:, :2]
    stretched = sides * size[::-1] / image_sides
    side_stretched = np.sqrt(stretched.prod(1))
    side_in_tiles = np.sqrt(sides.prod(1)) * scale_for_tiles(split, size)
    is_ruined = (side_stretched < LEAST_SIDE) & (side_in_tiles >= LEAST_GAIN * side_stretched)

    counts = np.bincount(labels)
    shares = np.bincount(labels, is_ruined) / counts.clip(1)
    shares[counts < LEAST_CLASS_SHARE * len(labels)] = 0
    label = shares.argmax()
    if shares[label] < RUINED_SHARE:
        return None
    rows = np.flatnonzero(is_ruined & (labels == label))
    median = rows[side_stretched[rows].argsort()[len(rows) // 2]]
    return (
        f"stretching {_as_text(image_sides[median])} images to {size[1]}x{size[0]} would shrink "
        f"objects of class {split.classes[label].name!r} from about {_as_text(sides[median])} "
        f"to {_as_text(stretched[median])} pixels"
    )


def _as_text(sides: np.ndarray) -> str:
    return "x".join(f"{side:.0f}" if side >= 1 else f"{side:.1g}" for side in sides)
