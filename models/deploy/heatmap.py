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
from uavkernels.runtime.scanning import Scan

CELL = 4  # Input pixels.
BLUR = 1.5  # Cells.
# An image with less heat than this is not stretched to the full range, so empty sky stays cold.
FAINTEST_PEAK = 0.02
OPACITY = 0.5


def draw_heatmap(model: DetectionModel, frame: Frame, settings: InferenceSettings) -> Image.Image:
    """Return a copy of the frame, coloured by how much the decoder samples each place."""
    scan = Scan(frame, settings)
    width, height = scan.scaled.size
    rows, columns = math.ceil(height / CELL), math.ceil(width / CELL)
    heat = np.zeros((rows, columns), dtype=np.float32)
    for (left, top), tile in zip(scan.grid.origins // CELL, scan.tiles(), strict=True):
        own = _heat(model, tile)[: rows - top, : columns - left]
        window = heat[top : top + own.shape[0], left : left + own.shape[1]]
        np.maximum(window, own, out=window)  # Not a sum, as tiles overlap.
    # The root keeps a weak object visible beside a strong one.
    levels = Image.fromarray(
        (255 * np.sqrt(heat / max(heat.max(), FAINTEST_PEAK))).astype(np.uint8)
    )
    shown = 0, 0, width / CELL, height / CELL
    levels = levels.resize(frame.size, Image.Resampling.BILINEAR, shown)
    levels.putpalette(matplotlib.colormaps["turbo"](np.arange(256), bytes=True)[:, :3].tobytes())
    return Image.blend(frame.read(), levels.convert("RGB"), OPACITY)


@torch.no_grad()
def _heat(model: DetectionModel, tile: np.ndarray) -> np.ndarray:
    """Count each sample of each layer by its attention weight and its query's squared score."""
    weight = next(model.parameters())
    inputs = to_inputs(tile[None], weight.device).to(weight.dtype)
    samples: list[tuple[Tensor, Tensor]] = []

    def note(attention: MultiScaleDeformableAttention, arguments: tuple) -> None:
        samples.append(attention.sampling_points(*arguments[:2]))

    with ExitStack() as hooks:
        for module in model.decoder.modules():
            if isinstance(module, MultiScaleDeformableAttention):
                hooks.enter_context(module.register_forward_pre_hook(note))
        logits = model(inputs).logits
    locations, weights = (torch.cat(part).float().cpu() for part in zip(*samples, strict=True))
    weights *= logits.float().sigmoid().amax(-1).square().cpu()[..., None, None]
    x, y = locations.reshape(-1, 2).T.numpy()
    cells = [side // CELL for side in pad(inputs).images.shape[2:]]
    heat, _, _ = np.histogram2d(y, x, cells, [(0, 1)] * 2, weights=weights.flatten().numpy())
    return gaussian_filter(heat / (len(weights) * weights.shape[2]), BLUR)
