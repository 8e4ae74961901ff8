"""Pictures by which a user checks labels on rasters."""

import numpy as np
from PIL import Image, ImageDraw

from uavkernels.data.checks import Checked
from uavkernels.data.dataset import Split
from uavkernels.data.ground.cutting import cut_for_training
from uavkernels.data.ground.patch import Patch
from uavkernels.data.ground.splits import usual_resolution

UNUSED_BRIGHTNESS = 0.35
LABEL_COLOUR = (255, 224, 0)


def cut_for_showing(checked: Checked, side: int) -> Split:
    """Return a split's ground as training sees it, in images of at most this side."""
    areas = [scene.labelled for scene in checked.scenes]
    hidden, resolution = [area.cleared() for area in areas], usual_resolution(checked)
    return cut_for_training(checked.split, checked.scenes, areas, hidden, resolution, side)


def draw_overviews(checked: Checked, side: int, most: int) -> list[Image.Image]:
    """Draw the largest rasters whole, with their labels, and darken the ground that is not used.

    Args:
        checked: A split of rasters.
        side: The long side of a picture.
        most: How many rasters to draw.
    """
    pictures = []
    for index in np.argsort(-checked.split.sizes.prod(1), kind="stable")[:most]:
        scene = checked.scenes[index]
        raster = scene.raster
        width, height = (max(1, round(own * side / max(raster.size))) for own in raster.size)
        small, window = raster.frame.resized((width, height)), (0, 0, width, height)
        patch = Patch("", raster.size, small, window, scene.labelled, is_masked=False, record="")
        picture = patch.read()
        picture.paste(picture.point(lambda level: level * UNUSED_BRIGHTNESS), mask=patch.outside())
        draw = ImageDraw.Draw(picture)
        for box in patch.from_raster(checked.split.objects(index)[0]).tolist():
            draw.rectangle(box, outline=LABEL_COLOUR)
        pictures.append(picture)
    return pictures
