"""PACST: adds context to the deepest level, and aligns the shallowest with it."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from uavkernels import ops
from uavkernels.models.networks.layers.conv import ConvNorm, DepthwiseNorm, Foldable, concatenate
from uavkernels.models.networks.layers.reshaping import to_map, to_tokens
from uavkernels.models.networks.layers.trained import Conv2d, resize
from uavkernels.models.networks.layers.windows import in_windows
from uavkernels.nn import DeformableGridSample, MultiKernelDepthwiseConv2d
from uavkernels.ops.constants import constant


def _zero_output_head(inputs: int, hidden: int, outputs: int, kernel: int) -> nn.Sequential:
    """Build a small convolutional head whose output starts at zero."""
    last = Conv2d(hidden, outputs, kernel, padding=kernel // 2, bias=False)
    nn.init.zeros_(last.weight)
    return nn.Sequential(ConvNorm(inputs, hidden, 3), last)


class MCCF(nn.Module):
    """Every pixel attends to a pyramid of pooled summaries of the map, or of its `window`."""

    GRID_ROWS = (6, 3, 2, 1)

    def __init__(self, inputs: int, outputs: int, window: int | None = None) -> None:
        super().__init__()
        self.window = window
        self.reduce = ConvNorm(inputs, outputs, 3)
        self.query = nn.Linear(outputs, outputs // 4)
        self.key = nn.Linear(outputs, outputs // 4)
        self.value = nn.Linear(outputs, outputs)
        self.gate = _zero_output_head(outputs, max(8, outputs // 8), outputs, 1)
        self.alpha, self.beta, self.gamma = (nn.Parameter(torch.ones(())) for _ in range(3))

    def forward(self, x: Tensor) -> Tensor:
        x = self.reduce(x)
        context = in_windows(self._context, x, self.window)
        gate = 1 + torch.tanh(self.gamma * self.gate(context))
        return self.alpha * x + self.beta * gate * context

    def _context(self, x: Tensor) -> Tensor:
        height, width = x.shape[2:]
        grids = [(rows, max(1, round(rows * width / height))) for rows in self.GRID_ROWS]
        summaries = torch.cat([to_tokens(F.adaptive_avg_pool2d(x, grid)) for grid in grids], dim=1)
        pixels, summaries = to_tokens(x)[:, :, None], summaries[:, :, None]
        query, key, value = self.query(pixels), self.key(summaries), self.value(summaries)
        return to_map(ops.multi_head_attention(query, key, value, scale=1.0).flatten(2), x)


class DRB(Foldable):
    """Dilated depthwise branches. Each has a BatchNorm, so they merge only once folded."""

    KERNELS = (13, 5, 7, 3, 3, 3)
    DILATIONS = (1, 1, 2, 3, 4, 5)

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.channels = channels
        self.branches = nn.ModuleList(
            DepthwiseNorm(channels, kernel, dilation, nn.Identity)
            for kernel, dilation in zip(self.KERNELS, self.DILATIONS, strict=True)
        )

    def forward(self, x: Tensor) -> Tensor:
        first, *others = (branch(x) for branch in self.branches)
        return sum(others, first)

    def fold(self) -> None:
        joint = MultiKernelDepthwiseConv2d(self.channels, [], dilations=self.DILATIONS)
        joint.weights = nn.ParameterList(b.get_parameter("conv.weights.0") for b in self.branches)
        joint.biases = nn.ParameterList(b.get_parameter("conv.biases.0") for b in self.branches)
        self.branches = nn.ModuleList([joint.merge()])


class DFAF(nn.Module):
    """Warps a shallow and a deep map onto each other, and adds them through learned gates."""

    def __init__(self, width: int, deep_width: int, local: bool = False) -> None:
        super().__init__()
        self.local = local  # Aligning the corners shifts each place by a share of the map's size.
        self.shallow = DRB(width)
        self.deep = nn.Sequential(ConvNorm(deep_width, width), DRB(width))
        self.steer = _zero_output_head(2 * width, max(8, width // 8), 10, 3)
        self.gamma = nn.Parameter(torch.ones(()))
        self.sample = DeformableGridSample()

    def forward(self, shallow: Tensor, deep: Tensor) -> Tensor:
        shallow = self.shallow(shallow)
        deep = resize(self.deep(deep), shallow, align_corners=not self.local)
        steering = self.steer(concatenate(shallow, deep))
        steering = steering.to(torch.promote_types(steering.dtype, torch.float32))
        offsets, gates = steering.split([8, 2], dim=1)
        # An offset of 1 is 1/W of a corner-aligned grid over [-1, 1]: about half a pixel.
        height, width = shallow.shape[2:]
        units = (
            (0.5, 0.5) if self.local else ((width - 1) / (2 * width), (height - 1) / (2 * height))
        )
        unit = constant(units * 4, offsets.dtype, offsets.device)
        shallow_offsets, deep_offsets = (offsets * unit[:, None, None]).chunk(2, dim=1)
        deep_gate, shallow_gate = (1 + torch.tanh(self.gamma * gates)).chunk(2, dim=1)
        aligned = self.sample(shallow, shallow_offsets, shallow_gate)
        return self.sample(deep, deep_offsets, deep_gate, add_to=aligned)


class PACST(nn.Module):
    def __init__(self, width: int, window: int | None = None) -> None:
        super().__init__()
        self.mccf = MCCF(width, width // 2, window)
        self.dfaf = DFAF(width, width // 2, local=window is not None)

    def forward(self, maps: Sequence[Tensor]) -> list[Tensor]:
        shallow, middle, deep = maps
        deep = self.mccf(deep)
        return [self.dfaf(shallow, deep), middle, deep]
