"""HPFNet: partial convolutions in the shallow stages, single-head attention in the deep ones."""

from collections.abc import Callable
from functools import partial

import torch.nn.functional as F
from torch import Tensor, nn

from uavkernels import ops
from uavkernels.models.networks.config import HSFDETRConfig
from uavkernels.models.networks.layers.conv import C2f, ConvNorm, DepthwiseNorm, concatenate
from uavkernels.models.networks.layers.reshaping import to_map, to_tokens
from uavkernels.models.networks.layers.windows import in_windows, window_side


class Cascade(nn.Module):
    """A dense 3x3, then ever wider depthwise kernels on an ever smaller half of the channels."""

    def __init__(self, channels: int, steps: int) -> None:
        super().__init__()
        self.dense = ConvNorm(channels, channels, 3)
        self.widths = [max(1, channels >> step) for step in range(1, steps)]
        self.steps = nn.ModuleList(
            DepthwiseNorm(width, 5 + 2 * step) for step, width in enumerate(self.widths)
        )

    def forward(self, x: Tensor) -> Tensor:
        x = self.dense(x)
        set_aside: list[Tensor] = []
        for step, width in zip(self.steps, self.widths, strict=True):
            x, rest = x.split([width, x.shape[1] - width], dim=1)
            set_aside.insert(0, rest)
            x = step(x)
        return concatenate(x, *set_aside)


class MPC(nn.Module):
    """Multi-scale partial convolution."""

    def __init__(self, channels: int, steps: int) -> None:
        super().__init__()
        self.cascade = Cascade(channels, steps)
        self.mix = ConvNorm(channels, channels)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.mix(self.cascade(x))


class SingleHeadAttention(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        key_width = max(8, channels // 4)
        self.widths = [key_width, key_width, channels]
        self.norm = nn.GroupNorm(1, channels)
        self.qkv = ConvNorm(channels, sum(self.widths), activation=nn.Identity)

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = to_tokens(self.qkv(self.norm(x)))[:, :, None].split(self.widths, dim=-1)
        return to_map(ops.multi_head_attention(query, key, value).flatten(2), x)


class MSPAF(nn.Module):
    """Attention and then a cascade on a third of the channels, between two residual branches."""

    def __init__(self, channels: int, steps: int, window: int | None = None) -> None:
        super().__init__()
        self.window = window
        self.widths = [channels // 3, channels - channels // 3]
        self.local = DepthwiseNorm(channels, 3, activation=nn.Identity)
        self.attention = SingleHeadAttention(self.widths[0])
        self.cascade = Cascade(self.widths[0], steps)
        self.mix = ConvNorm(channels, channels, activation=nn.Identity)
        self.expand = ConvNorm(channels, 2 * channels)
        self.contract = ConvNorm(2 * channels, channels, activation=nn.Identity)
        for branch_end in (self.local, self.mix, self.contract):
            nn.init.zeros_(branch_end.get_parameter("norm.weight"))

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.local(x)
        attended, passed = x.split(self.widths, dim=1)
        attended = in_windows(self.attention, attended, self.window)
        x = x + self.mix(F.silu(concatenate(self.cascade(attended), passed)))
        return x + self.contract(self.expand(x))


class HPFNet(nn.Module):
    def __init__(self, config: HSFDETRConfig) -> None:
        super().__init__()
        self.widths = config.stage_widths
        self.stem = ConvNorm(3, config.stem_width, 3, 2)
        blocks: list[Callable[..., nn.Module]] = [MPC, MPC]
        blocks += [partial(MSPAF, window=window_side(config, stride)) for stride in (16, 32)]
        self.stages = nn.ModuleList(
            nn.Sequential(
                ConvNorm(inputs, width, 3, 2),
                C2f(width, width, depth, partial(block, steps=config.mpc_steps)),
            )
            for inputs, width, depth, block in zip(
                (config.stem_width, *self.widths[:-1]),
                self.widths,
                config.stage_depths,
                blocks,
                strict=True,
            )
        )

    def forward(self, images: Tensor) -> list[Tensor]:
        maps = [self.stem(images)]
        for stage in self.stages:
            maps.append(stage(maps[-1]))
        return maps[1:]
