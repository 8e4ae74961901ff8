"""HPFNet: partial convolutions in the shallow stages, single-head attention in the deep ones."""

from collections.abc import Callable, Mapping
from functools import partial

import torch.nn.functional as F
from torch import Tensor, nn

from uavkernels import ops
from uavkernels.models.networks.backbones.stages import run_stages
from uavkernels.models.networks.config import HSFDETRConfig
from uavkernels.models.networks.layers.conv import C2f, ConvNorm, DepthwiseNorm, concatenate
from uavkernels.models.networks.layers.reshaping import to_map, to_tokens
from uavkernels.models.networks.layers.windows import in_windows, window_side

Block = Callable[[int], nn.Module]


def _step_width(channels: int, step: int) -> int:
    """Return how many of a cascade's channels reach one of its steps, counted from 1."""
    return max(1, channels >> (step - 1))


class Cascade(nn.Module):
    """A dense 3x3, then ever wider depthwise kernels on an ever smaller half of the channels."""

    def __init__(self, channels: int, steps: int) -> None:
        super().__init__()
        self.dense = ConvNorm(channels, channels, 3)
        self.widths = [_step_width(channels, step) for step in range(2, steps + 1)]
        self.steps = nn.ModuleList(
            DepthwiseNorm(width, 5 + 2 * step) for step, width in enumerate(self.widths)
        )

    def forward(self, x: Tensor, before: Mapping[int, Callable[[Tensor], Tensor]] = {}) -> Tensor:
        """`before` holds layers to run ahead of some steps, which are numbered from 1."""
        x = self.dense(before[1](x) if 1 in before else x)
        set_aside: list[Tensor] = []
        for number, (step, width) in enumerate(zip(self.steps, self.widths, strict=True), 2):
            x, rest = x.split([width, x.shape[1] - width], dim=1)
            set_aside.insert(0, rest)
            x = step(before[number](x) if number in before else x)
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
    def __init__(self, channels: int, key_width: int) -> None:
        super().__init__()
        self.widths = [key_width, key_width, channels]
        self.norm = nn.GroupNorm(1, channels)
        self.qkv = ConvNorm(channels, sum(self.widths), activation=nn.Identity)

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = to_tokens(self.qkv(self.norm(x)))[:, :, None].split(self.widths, dim=-1)
        return to_map(ops.multi_head_attention(query, key, value).flatten(2), x)


class MSPAF(nn.Module):
    """A cascade with attention in it, on a third of the channels, between two residual branches."""

    def __init__(
        self, channels: int, steps: int, attention_step: int = 1, window: int | None = None
    ) -> None:
        super().__init__()
        self.attention_step, self.window = attention_step, window
        third = channels // 3
        self.widths = [third, channels - third]
        self.local = DepthwiseNorm(channels, 3, activation=nn.Identity)
        self.attention = SingleHeadAttention(
            _step_width(third, attention_step), key_width=max(8, third // 4)
        )
        self.cascade = Cascade(third, steps)
        self.mix = ConvNorm(channels, channels, activation=nn.Identity)
        self.expand = ConvNorm(channels, 2 * channels)
        self.contract = ConvNorm(2 * channels, channels, activation=nn.Identity)
        for branch_end in (self.local, self.mix, self.contract):
            nn.init.zeros_(branch_end.get_parameter("norm.weight"))

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.local(x)
        attended, passed = x.split(self.widths, dim=1)
        attend = partial(in_windows, self.attention, side=self.window)
        attended = self.cascade(attended, {self.attention_step: attend})
        x = x + self.mix(F.silu(concatenate(attended, passed)))
        return x + self.contract(self.expand(x))


def _blocks(config: HSFDETRConfig) -> list[Block]:
    """Return what builds each stage's blocks, for their number of channels."""
    mpc = partial(MPC, steps=config.mpc_steps)
    if config.attention_step == 0:
        return [mpc] * 4
    mspaf = partial(MSPAF, steps=config.mpc_steps, attention_step=config.attention_step)
    return [mpc, mpc, *(partial(mspaf, window=window_side(config, stride)) for stride in (16, 32))]


class HPFNet(nn.Module):
    """With `block`, all stages are built of those in place of MPC and MSPAF."""

    def __init__(self, config: HSFDETRConfig, block: Block | None = None) -> None:
        super().__init__()
        self.widths = config.stage_widths
        self.stem = ConvNorm(3, config.stem_width, 3, 2)
        blocks = _blocks(config) if block is None else [block] * 4
        self.stages = nn.ModuleList(
            nn.Sequential(ConvNorm(inputs, width, 3, 2), C2f(width, width, depth, own))
            for inputs, width, depth, own in zip(
                (config.stem_width, *self.widths[:-1]),
                self.widths,
                config.stage_depths,
                blocks,
                strict=True,
            )
        )

    def forward(self, images: Tensor) -> list[Tensor]:
        return run_stages(self.stages, self.stem(images))
