"""Any backbone of timm's by name, and a narrow HGNetv2 of our own sizes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from uavkernels.errors import InputError
from uavkernels.models.networks.layers.conv import Foldable, fold_norm
from uavkernels.models.networks.layers.trained import convolve, normalise
from uavkernels.nn.convolution import fuse_activation
from uavkernels.nn.patching import patch

STRIDES = (8, 16, 32)
NANO_NAME = "hgnetv2_nano"
# Each stage: inputs, inner and output widths, blocks, downsampling, light blocks, kernel, layers.
_NANO_SIZES = {
    "stem_type": "v2",
    "stem_chs": [16, 16],
    "stage1": [16, 16, 32, 1, False, False, 3, 1],
    "stage2": [32, 32, 64, 1, True, False, 3, 2],
    "stage3": [64, 48, 96, 1, True, True, 5, 2],
    "stage4": [96, 64, 128, 1, True, True, 5, 2],
}


def _indices(strides: Sequence[int], wanted: Sequence[int]) -> list[int]:
    """Return the place of the last map at each wanted stride."""
    return [len(strides) - 1 - strides[::-1].index(stride) for stride in wanted]


def _create(name: str, pretrained: bool, wanted: Sequence[int]) -> Any:
    import timm  # Here, as it takes seconds to import and HSF-DETR does without it.

    if name == NANO_NAME:
        if pretrained:
            raise InputError(f"the backbone {name} has no pretrained weights")
        network = timm.models.hgnet.HighPerfGpuNet(_NANO_SIZES, num_classes=0)
        return timm.models.FeatureListNet(
            network, _indices((4, *STRIDES), wanted), flatten_sequential=True
        )
    if not timm.is_model(name):
        raise InputError(f"timm has no backbone {name!r}")
    try:
        with torch.device("meta"):
            outline: Any = timm.create_model(name, features_only=True)
        strides = outline.feature_info.reduction()
    except (RuntimeError, AttributeError) as error:
        raise InputError(f"{name} cannot be a backbone: {error}") from None
    if not set(wanted) <= set(strides):
        raise InputError(f"the backbone {name} has maps at strides {strides}, not at {wanted}")
    if outline.pretrained_cfg.get("fixed_input_size"):
        raise InputError(f"the backbone {name} takes inputs of one size only; choose another")
    indices = _indices(strides, wanted)
    try:
        return timm.create_model(name, pretrained, features_only=True, out_indices=indices)
    except Exception as error:  # The hub's client raises many kinds.
        if not pretrained:
            raise
        raise InputError(f"the pretrained weights of {name} could not be had: {error}") from error


class _SlidingMaximum(nn.MaxPool2d):
    """HGNetv2's 2x2 pool of stride 1, without the indices that torch's CPU kernel also writes."""

    def forward(self, x: Tensor) -> Tensor:
        if not x.is_cpu or torch.compiler.is_compiling():
            return super().forward(x)
        rows = torch.maximum(x[:, :, :-1], x[:, :, 1:])
        return torch.maximum(rows[..., :-1], rows[..., 1:])


class _AffineInPlace(nn.Module):
    """HGNetv2's scale and shift of a map that nothing else holds."""

    def __init__(self, block: Any) -> None:
        super().__init__()
        self.scale, self.bias = block.scale, block.bias

    def forward(self, x: Tensor) -> Tensor:
        scaled = x * self.scale if torch.is_grad_enabled() else x.mul_(self.scale)
        return scaled.add_(self.bias)


class _HGNetBlock(Foldable):
    """Takes over the layers of timm's convolution, BatchNorm, activation, and scale and shift."""

    def __init__(self, block: Any) -> None:
        super().__init__()
        self.conv, self.bn, self.act, self.lab = block.conv, block.bn, block.act, block.lab

    def forward(self, x: Tensor) -> Tensor:
        return normalise(self.bn, convolve(self.conv, x), self.act, self.lab)

    def fold(self) -> None:
        self.conv.weight, self.conv.bias = fold_norm(self.bn, self.conv.weight)
        self.bn = nn.Identity()
        self.conv, self.act = fuse_activation(self.conv, self.act)
        if type(self.lab) is not nn.Identity:
            self.lab = _AffineInPlace(self.lab)


class TimmBackbone(Foldable):
    mean: Tensor
    std: Tensor

    def __init__(
        self,
        name: str,
        pretrained: bool,
        zero_pad_stem: bool = False,
        strides: Sequence[int] = STRIDES,
    ) -> None:
        from timm.models.hgnet import ConvBNAct

        super().__init__()
        self.network = _create(name, pretrained, strides)
        # Only in HGNet's blocks do we know that nothing else uses a BatchNorm's input.
        for path, block in list(self.network.named_modules()):
            if type(block) is ConvBNAct:
                self.network.set_submodule(path, _HGNetBlock(block))
        if zero_pad_stem:
            if not name.startswith("hgnetv2"):
                raise InputError(f"zero_pad_stem is for HGNetv2 backbones, not {name}")
            # timm pads the pooled map with -inf, but D-FINE's weights have learned with zeros.
            cut_and_pad = nn.ZeroPad2d((0, -1, 0, -1)), nn.ZeroPad2d((0, 1, 0, 1))
            self.network.stem.pool = nn.Sequential(*cut_and_pad, self.network.stem.pool)
        self.widths: list[int] = self.network.feature_info.channels()
        self._channels_come_last = getattr(self.network, "output_fmt", None) == "NHWC"
        # Buffers, so that the weights file keeps the scaling that pretrained weights expect.
        settings = (
            self.network.pretrained_cfg if pretrained else {"mean": [0.0] * 3, "std": [1.0] * 3}
        )
        for key in ("mean", "std"):
            self.register_buffer(key, torch.tensor(settings[key], dtype=torch.float32))
        patch(self.network)

    def forward(self, images: Tensor) -> list[Tensor]:
        maps = self.network((images - self.mean[:, None, None]) / self.std[:, None, None])
        return [level.permute(0, 3, 1, 2) for level in maps] if self._channels_come_last else maps

    def fold(self) -> None:
        from timm.models.hgnet import StemV2

        for stem in self.network.children():
            if type(stem) is not StemV2:
                continue
            for name, pool in list(stem.named_modules()):
                if type(pool) is nn.MaxPool2d and (pool.kernel_size, pool.stride) == (2, 1):
                    stem.set_submodule(name, _SlidingMaximum(2, 1, ceil_mode=pool.ceil_mode))
