"""Pictures of where a detector looks: the places that its decoder samples for confident queries."""

import math
from contextlib import ExitStack

import matplotlib
import numpy as np
import torch
from PIL import Image
from scipy.ndimage import gaussian_filter
from torch import Tensor

from uavkernels.data.frames import Frame
from uavkernels.models.deploy.torch_runner import to_inputs
from uavkernels.models.networks.base import DetectionModel, pad
from uavkernels.nn import MultiScaleDeformableAttention
from uavkernels.runtime.card import InferenceSettings
from uavkernels.runtime.scanning import Level, cut_frame
from uavkernels.runtime.tiles import Cover, Tile

CELL = 4  # Input pixels.
BLUR = 1.5  # Cells.
# An image with less heat than this is not stretched to the full range, so empty sky stays cold.
FAINTEST_PEAK = 0.02
OPACITY = 0.5
# A coarse pass's heat is blurred, so it is shown only for objects well above the least that the
# pass reports. A finer pass shows the others.
LEAST_SIDE_FACTOR = 2


def draw_heatmap(model: DetectionModel, frame: Frame, settings: InferenceSettings) -> Image.Image:
    """Return a copy of the frame, coloured by how much the decoder samples each place."""
    passes = cut_frame(frame, settings)
    heat = _heat_of_pass(model, passes[0])
    for coarse in passes[1:]:
        small = Image.fromarray(_heat_of_pass(model, coarse))
        shown = 0, 0, heat.shape[1] / coarse.factor, heat.shape[0] / coarse.factor
        large = small.resize((heat.shape[1], heat.shape[0]), Image.Resampling.BILINEAR, shown)
        heat = np.maximum(heat, np.asarray(large))
    # The root keeps a weak object visible beside a strong one.
    levels = np.sqrt(heat / max(heat.max(), FAINTEST_PEAK))
    return colour_frame(frame, levels, passes[0].cover)


def colour_frame(frame: Frame, levels: np.ndarray, cover: Cover) -> Image.Image:
    """Return a copy of the frame, coloured by a level from 0 to 1 for each cell of a pass."""
    width, height = cover.frame.size
    shown = 0, 0, width / CELL, height / CELL
    colours = Image.fromarray((255 * levels).astype(np.uint8))
    colours = colours.resize(frame.size, Image.Resampling.BILINEAR, shown)
    colours.putpalette(matplotlib.colormaps["turbo"](np.arange(256), bytes=True)[:, :3].tobytes())
    return Image.blend(frame.read(), colours.convert("RGB"), OPACITY)


def input_of(tile: Tile, model: DetectionModel) -> Tensor:
    """Return a tile as a batch of one image, on the model's device and in its precision."""
    weight = next(model.parameters())
    pixels = np.empty((1, *tile.size, 3), np.uint8)
    tile.write(pixels[0])
    return to_inputs(pixels, weight.device).to(weight.dtype)


def _heat_of_pass(model: DetectionModel, level: Level) -> np.ndarray:
    """Return the heat in each cell of one pass's picture."""
    columns, rows = (math.ceil(side / CELL) for side in level.cover.frame.size)
    heat = np.zeros((rows, columns), dtype=np.float32)
    for tile in level.cover.tiles:
        left, top = (place // CELL for place in tile.window[:2])
        own = _heat(model, tile, LEAST_SIDE_FACTOR * level.least_side)[
            : rows - top, : columns - left
        ]
        window = heat[top : top + own.shape[0], left : left + own.shape[1]]
        np.maximum(window, own, out=window)  # Not a sum, as tiles overlap.
    return heat


@torch.no_grad()
def _heat(model: DetectionModel, tile: Tile, least_side: float) -> np.ndarray:
    """Count each sample of each layer by its attention weight and its query's squared score.

    Queries whose boxes are shorter than `least_side` do not count.
    """
    inputs = input_of(tile, model)
    samples: list[tuple[Tensor, Tensor]] = []

    def note(attention: MultiScaleDeformableAttention, arguments: tuple) -> None:
        samples.append(attention.sampling_points(*arguments[:2]))

    with ExitStack() as hooks:
        for module in model.decoder.modules():
            if isinstance(module, MultiScaleDeformableAttention):
                hooks.enter_context(module.register_forward_pre_hook(note))
        logits, boxes = (tensor.float().cpu() for tensor in model(inputs))
    locations, weights = (torch.cat(part).float().cpu() for part in zip(*samples, strict=True))
    is_reported = (boxes[..., 2:] * torch.tensor(tile.size[::-1])).amax(-1) >= least_side
    weights *= (is_reported * logits.sigmoid().amax(-1).square())[..., None, None]
    x, y = locations.reshape(-1, 2).T.numpy()
    cells = [side // CELL for side in pad(inputs).images.shape[2:]]
    heat, _, _ = np.histogram2d(y, x, cells, [(0, 1)] * 2, weights=weights.flatten().numpy())
    return gaussian_filter(heat / (len(weights) * weights.shape[2]), BLUR)
