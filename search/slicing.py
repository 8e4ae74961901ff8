"""Runs or copies a smaller network on slices of a larger one's tensors."""

from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor, nn
from torch.func import functional_call

from uavkernels.models.networks.autouavformer import AutoUAVFormer
from uavkernels.models.networks.config import AutoUAVFormerConfig

# The neck splits and joins its maps in halves and quarters of its width. A narrower neck has the
# leading channels of each quarter, so that a channel meets the same weights at every width.
NECK_PARTS = 4
_ENCODER_ENDS = {
    ("encoder.enter.weight", 1),
    ("encoder.leave.weight", 0),
    ("encoder.leave.bias", 0),
}
# Each part before the decoder, and which of the options that a search varies decide its shape.
_DECIDED_BY = {
    "backbone": ("backbone_widths", "backbone_depths"),
    "projections": ("backbone_widths", "neck_width"),
    "encoder": ("architecture", "neck_width"),
    "neck": ("architecture", "neck_width", "neck_depth", "mkcd_kernels"),
}
MOST_OUTLINES = 1024

Maps = Sequence[Tensor]


def slices_for(small: AutoUAVFormer, large: AutoUAVFormer) -> dict[str, Tensor]:
    """Return the part of the large network's tensor that stands for each of the small one's.

    Gradients reach the large network through them. Of the small one, only the shapes count.
    """
    part, whole_part = small.neck_width // NECK_PARTS, large.neck_width // NECK_PARTS
    shared, slices = large.state_dict(keep_vars=True), {}
    for name, wanted in small.state_dict(keep_vars=True).items():
        tensor = shared[name]
        for axis, side in enumerate(wanted.shape):
            if side == tensor.shape[axis]:
                continue
            if part != whole_part and _has_the_necks_channels(name, axis):
                tensor = tensor.unflatten(axis, (-1, whole_part)).narrow(axis + 1, 0, part)
                tensor = tensor.flatten(axis, axis + 1)
            if side != tensor.shape[axis]:
                tensor = tensor.narrow(axis, 0, side)
        slices[name] = tensor
    return slices


def _has_the_necks_channels(name: str, axis: int) -> bool:
    if name.startswith("neck."):
        return not (".gate." in name and axis == 0)  # A gate has a row for each stream.
    return (name, axis) in _ENCODER_ENDS or (name.startswith("projections.") and axis == 0)


def encode_on_slices(
    large: AutoUAVFormer, config: AutoUAVFormerConfig, images: Tensor
) -> tuple[Maps, Maps]:
    """Return the maps of a smaller config's backbone and neck, on the large network's weights."""
    trunk = _Trunk(config, large.config).train(large.training)
    return functional_call(trunk, slices_for(trunk, large), (images,), tie_weights=False)


class _Trunk(AutoUAVFormer):
    """The layers before the decoder, with shapes but no values."""

    def __init__(self, config: AutoUAVFormerConfig, largest: AutoUAVFormerConfig) -> None:
        # Building layers anew would take a tenth of a step, so the parts are made once and kept.
        nn.Module.__init__(self)
        self.config = config
        for part, names in _DECIDED_BY.items():
            own = largest.replace(**{name: getattr(config, name) for name in names})
            self.add_module(part, _outline(own, part))

    def forward(self, images: Tensor) -> tuple[Maps, Maps]:  # type: ignore[override]
        maps = self.backbone(images)
        return maps, self.mix(self.project(maps), self.config.architecture)


@lru_cache(maxsize=MOST_OUTLINES)
def _outline(config: AutoUAVFormerConfig, part: str) -> nn.Module:
    with torch.random.fork_rng(devices=[]):
        return AutoUAVFormer(config).get_submodule(part).to("meta")
