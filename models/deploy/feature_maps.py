"""Pictures of how strongly each stage of a backbone answers to each place."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from uavkernels.data.frames import Frame, ImageFrame
from uavkernels.data.sources import Source, read_frames
from uavkernels.errors import InputError
from uavkernels.files import printable, replacing
from uavkernels.models.deploy.detector import Detector
from uavkernels.models.deploy.heatmap import CELL, colour_frame, input_of
from uavkernels.models.networks.base import DetectionModel, pad
from uavkernels.models.networks.layers.trained import resize
from uavkernels.runtime.scanning import cut_frame
from uavkernels.runtime.tiles import Cover, Tile

COLD_PERCENT, HOT_PERCENT = 5, 99.95  # A few extreme places must not leave the rest cold.
PANEL_INCHES, DOTS_PER_INCH = 4, 120


def feature_maps(detector: Detector, image: Source) -> dict[str, Image.Image]:
    """Colour a picture by the response of each stage of a detector's backbone.

    A place's response is the distance of its features from the median ones of its input. Each
    stage is stretched to the full range of colours, so only places within a picture compare.

    Args:
        detector: One with weights, not an ONNX file. It scales and tiles as in its finest pass.
        image: One picture, in any form that `predict` takes.

    Returns:
        An RGB picture of the same size for each stage, from the finest to "P5". The map of stage
        "Pn" has a stride of 2**n pixels.
    """
    model, frame = detector.fused_model("a feature map"), only_frame(image)
    cover = cut_frame(frame, detector.inference)[0].cover
    by_stage = defaultdict(list)
    for tile in cover.tiles:
        for stage, response in _responses(model, tile).items():
            by_stage[stage].append(response)
    pictures = {}
    for stage, responses in by_stage.items():
        response = _blend_tiles(cover, responses)
        cold, hot = np.percentile(response, [COLD_PERCENT, HOT_PERCENT])
        levels = (response - cold) / (hot - cold or 1)
        pictures[stage] = colour_frame(frame, levels.clip(0, 1), cover)
    return pictures


def only_frame(image: Source) -> Frame:
    """Read a source's only frame now, so that too large a raster is refused before the work."""
    frames = list(islice(read_frames(image), 2))
    if len(frames) != 1:
        name = image if isinstance(image, (str, Path)) else "the source"
        raise InputError(f"feature maps need one picture, but {name} has several or none")
    return ImageFrame(frames[0].read(), path=frames[0].path)


@torch.no_grad()
def _responses(model: DetectionModel, tile: Tile) -> dict[str, np.ndarray]:
    """Return each stage's response in the cells of one tile."""
    images = pad(input_of(tile, model)).images
    cells = images[..., ::CELL, ::CELL]
    responses = {}
    for level in model.backbone(images):
        stride = images.shape[2] // level.shape[2]
        height, width = (math.ceil(side / stride) for side in tile.shown)
        level = level.float()
        usual = level[..., :height, :width].flatten(2).median(2).values  # Not of the grey padding.
        distance = (level - usual[..., None, None]).norm(dim=1, keepdim=True)
        responses[f"P{stride.bit_length() - 1}"] = resize(distance, cells)[0, 0].cpu().numpy()
    return responses


def _blend_tiles(cover: Cover, responses: Sequence[np.ndarray]) -> np.ndarray:
    """Join the tiles' cells. A tile's border stirs a network, so it counts least in an overlap."""
    columns, rows = (math.ceil(side / CELL) for side in cover.frame.size)
    total, weights = np.zeros((2, rows, columns), dtype=np.float32)
    for tile, response in zip(cover.tiles, responses, strict=True):
        left, top = (place // CELL for place in tile.window[:2])
        own = response[: rows - top, : columns - left]
        depths = (np.minimum(np.arange(n), np.arange(n)[::-1]) + 1.0 for n in own.shape)
        weight = np.outer(*depths) ** 4
        window = np.s_[top : top + own.shape[0], left : left + own.shape[1]]
        total[window] += weight * own
        weights[window] += weight
    return total / weights.clip(1)


def save_sheet(
    path: Path, picture: Image.Image, rows: Sequence[tuple[str, Mapping[str, Image.Image]]]
) -> None:
    """Write a PNG file with a row for each name and its `feature_maps`, led by the picture."""
    from matplotlib.figure import Figure  # Here, as it is slow to import.

    stages = sorted({stage for _, maps in rows for stage in maps})
    panel_height = PANEL_INCHES * np.clip(picture.height / picture.width, 0.25, 2) + 0.4
    size = PANEL_INCHES * (1 + len(stages)), panel_height * len(rows)
    figure = Figure(figsize=size, dpi=DOTS_PER_INCH, layout="constrained")
    grid = figure.subplots(len(rows), 1 + len(stages), squeeze=False)
    for axes, (name, maps) in zip(grid, rows, strict=True):
        panels = [(printable(name), picture), *((stage, maps.get(stage)) for stage in stages)]
        for axis, (title, panel) in zip(axes, panels, strict=True):
            axis.set_axis_off()
            if panel is not None:
                shrink = max(1, max(panel.size) // (2 * PANEL_INCHES * DOTS_PER_INCH))
                axis.imshow(panel.reduce(shrink))
                axis.set_title(title, parse_math=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as file:
        figure.savefig(file, format="png")
