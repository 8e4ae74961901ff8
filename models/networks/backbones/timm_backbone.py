"""Any backbone of timm's by name, and a narrow HGNetv2 of our own sizes."""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from uavkernels.errors import InputError
from uavkernels.models.networks.layers.conv import Foldable, fold_norm
from uavkernels.models.networks.layers.trained import convolve, normalise
from uavkernels.nn.convolution import fuse_activation
from uavkernels.nn.patching import patch

STRIDES, FINE_STRIDES = (8, 16, 32), (4, 8, 16)
# With one of these, ViT, EVA, Swin and their kin take inputs of any size.
_FREE_SIZE_OPTIONS = ({"dynamic_img_size": True}, {"strict_img_size": False})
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


def _outline(name: str) -> tuple[Any, dict[str, Any]]:
    """Return a model on the meta device, and the options that free it of its one input size."""
    import timm

    def build(**options: Any) -> Any:
        with torch.device("meta"):
            return timm.create_model(name, features_only=True, **options)

    if timm.get_pretrained_cfg_value(name.partition(".")[0], "fixed_input_size"):
        # Only building it tells whether a model takes such an option.
        for options in _FREE_SIZE_OPTIONS:
            with suppress(TypeError):
                return build(**options), options
    return build(), {}


def _choose_maps(features: Any, wanted: Sequence[int]) -> list[int]:
    """Return the index of the map that serves each wanted stride, from timm's `feature_info`."""
    strides = features.reduction()
    if len(set(strides)) == 1:  # A plain transformer, whose early blocks keep the most detail.
        blocks = len(features.info)
        return [math.ceil(blocks * (n + 1) / len(wanted)) - 1 for n in range(len(wanted))]
    last_first = range(len(strides) - 1, -1, -1)
    nearest = (min(last_first, key=lambda i: abs(math.log(strides[i] / own))) for own in wanted)
    return [features.out_indices[place] % len(features.info) for place in nearest]


class _Network(NamedTuple):
    module: Any
    places: list[int]  # For each wanted stride, which of the module's maps serves.
    input_side: int | None = None  # Where it takes square inputs of only this side.


def _create(name: str, pretrained: bool, wanted: Sequence[int]) -> _Network:
    import timm  # Here, as it takes seconds to import and HSF-DETR does without it.

    if name == NANO_NAME:
        if pretrained:
            raise InputError(f"the backbone {name} has no pretrained weights")
        network = timm.models.hgnet.HighPerfGpuNet(_NANO_SIZES, num_classes=0)
        stages = tuple((4, 8, 16, 32).index(stride) for stride in wanted)
        module: Any = timm.models.FeatureListNet(network, stages, flatten_sequential=True)
        return _Network(module, list(range(len(wanted))))
    if not timm.is_model(name):
        raise InputError(f"timm has no backbone {name!r}")
    try:
        outline, options = _outline(name)
        chosen = _choose_maps(outline.feature_info, wanted)
    except (RuntimeError, AttributeError) as error:
        raise InputError(f"{name} cannot be a backbone: {error}") from None
    indices = sorted(set(chosen))
    try:
        module = timm.create_model(
            name, pretrained, features_only=True, out_indices=indices, **options
        )
    except Exception as error:  # The hub's client raises many kinds.
        if not pretrained:
            raise
        raise InputError(f"the pretrained weights of {name} could not be had: {error}") from error
    settings = outline.pretrained_cfg
    is_fixed = settings.get("fixed_input_size") and not options
    places = [indices.index(index) for index in chosen]
    return _Network(module, places, settings["input_size"][-1] if is_fixed else None)


def _resized(x: Tensor, size: tuple[int, int]) -> Tensor:
    return x if x.shape[2:] == size else F.interpolate(x, size, mode="bilinear")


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
        self.strides = strides
        self.network, self._places, self._input_side = _create(name, pretrained, strides)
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
        channels = self.network.feature_info.channels()
        self.widths: list[int] = [channels[place] for place in self._places]
        # Patches of 14 pixels, say, tile an input once that is scaled by 14/16.
        finest = self.network.feature_info.reduction()[0]
        self._input_scale = finest / 2 ** math.ceil(math.log2(finest))
        self._channels_come_last = getattr(self.network, "output_fmt", None) == "NHWC"
        # Buffers, so that the weights file keeps the scaling that pretrained weights expect.
        settings = (
            self.network.pretrained_cfg if pretrained else {"mean": [0.0] * 3, "std": [1.0] * 3}
        )
        for key in ("mean", "std"):
            self.register_buffer(key, torch.tensor(settings[key], dtype=torch.float32))
        patch(self.network)

    def forward(self, images: Tensor) -> list[Tensor]:
        images = (images - self.mean[:, None, None]) / self.std[:, None, None]
        if self._input_side is not None:
            return self._maps_by_windows(images, self._input_side)
        height, width = images.shape[2:]
        if self._input_scale != 1:
            scaled = round(height * self._input_scale), round(width * self._input_scale)
            images = _resized(images, scaled)
        return self._maps(images, height, width)

    def _maps(self, images: Tensor, height: int, width: int) -> list[Tensor]:
        """Return maps of the sizes that our strides give on an input of this height and width."""
        maps = self.network(images)
        if self._channels_come_last:
            maps = [level.permute(0, 3, 1, 2) for level in maps]
        return [
            _resized(maps[place], (height // stride, width // stride))
            for place, stride in zip(self._places, self.strides, strict=True)
        ]

    def _maps_by_windows(self, images: Tensor, input_side: int) -> list[Tensor]:
        """Run a network that takes one size on each window of that size, and join its maps."""
        batch, _, height, width = images.shape
        side = self.strides[-1] * math.ceil(input_side / self.strides[-1])
        padded = F.pad(images, (0, -width % side, 0, -height % side))
        grid = padded.unflatten(3, (-1, side)).unflatten(2, (-1, side)).permute(0, 2, 4, 1, 3, 5)
        windows = _resized(grid.flatten(0, 2), (input_side, input_side))
        joined = []
        for level, stride in zip(self._maps(windows, side, side), self.strides, strict=True):
            parts = level.unflatten(0, (batch, *grid.shape[1:3])).permute(0, 3, 1, 4, 2, 5)
            joined.append(
                parts.flatten(4).flatten(2, 3)[..., : height // stride, : width // stride]
            )
        return joined

    def fold(self) -> None:
        from timm.models.hgnet import StemV2

        for stem in self.network.children():
            if type(stem) is not StemV2:
                continue
            for name, pool in list(stem.named_modules()):
                if type(pool) is nn.MaxPool2d and (pool.kernel_size, pool.stride) == (2, 1):
                    stem.set_submodule(name, _SlidingMaximum(2, 1, ceil_mode=pool.ceil_mode))
