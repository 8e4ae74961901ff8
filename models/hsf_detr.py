"""HSF-DETR, and with its switches off, its RT-DETR baseline."""

from collections.abc import Sequence
from typing import Self, overload

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from uavkernels.models.backbones.hpfnet import HPFNet
from uavkernels.models.backbones.resnet import ResNet18
from uavkernels.models.config import HSFDETRConfig
from uavkernels.models.decoders.denoising import make_denoising
from uavkernels.models.decoders.rtdetr import RTDETRDecoder
from uavkernels.models.layers.conv import fold_all
from uavkernels.models.losses.criterion import detection_losses
from uavkernels.models.necks.pacst import PACST
from uavkernels.models.necks.pyramid import Pyramid
from uavkernels.models.structures import Predictions, Target

STRIDE = 32


class HSFDETR(nn.Module):
    def __init__(self, config: HSFDETRConfig) -> None:
        super().__init__()
        self.config = config
        self.fused = False
        self.backbone = HPFNet(config) if config.hpfnet else ResNet18()
        self.pyramid = Pyramid(config, self.backbone.widths)
        self.pacst = PACST(config.width) if config.pacst else nn.Identity()
        deep_width = config.width // 2 if config.pacst else config.width
        self.decoder = RTDETRDecoder(config, (config.width, config.width, deep_width))
        for module in self.modules():
            if isinstance(module, nn.BatchNorm2d):
                module.eps, module.momentum = config.norm_eps, config.norm_momentum
            elif isinstance(module, nn.Conv2d):
                module.weight.data = module.weight.data.to(memory_format=torch.channels_last)

    @overload
    def forward(self, images: Tensor) -> Predictions: ...
    @overload
    def forward(self, images: Tensor, targets: Sequence[Target]) -> dict[str, Tensor]: ...

    def forward(
        self, images: Tensor, targets: Sequence[Target] | None = None
    ) -> Predictions | dict[str, Tensor]:
        """Predicts for RGB images (B, 3, H, W) in [0, 1] or, given targets, returns the losses."""
        if images.dim() != 4 or images.shape[1] != 3 or not images.is_floating_point():
            found = f"{images.dtype} {tuple(images.shape)}"
            raise ValueError(f"images must be floats of shape (B, 3, H, W), not {found}")
        height, width = images.shape[2:]
        padded = F.pad(images, (0, -width % STRIDE, 0, -height % STRIDE))
        padded = padded.contiguous(memory_format=torch.channels_last)
        maps = self.pacst(self.pyramid(self.backbone(padded)))

        # The decoder's boxes are normalised to the padded input, the caller's to the real one.
        extent = torch.tensor(
            [padded.shape[3] / width, padded.shape[2] / height],
            dtype=torch.promote_types(images.dtype, torch.float32),
            device=images.device,
        )
        if targets is not None:
            return self._losses(maps, targets, extent)
        logits, boxes = self.decoder(maps).layers
        return Predictions(logits[-1], boxes[-1] * extent.repeat(2))

    def _losses(
        self, maps: list[Tensor], targets: Sequence[Target], extent: Tensor
    ) -> dict[str, Tensor]:
        if self.fused:
            raise RuntimeError("a fused model has lost its training parts; train an unfused one")
        if len(targets) != len(maps[0]):
            raise ValueError(f"there are {len(targets)} targets for {len(maps[0])} images")
        targets = [Target(labels, boxes.to(extent.dtype)) for labels, boxes in targets]
        on_padded = [Target(labels, boxes / extent.repeat(2)) for labels, boxes in targets]
        denoising = make_denoising(on_padded, self.config)
        output = self.decoder(maps, denoising, dense=self.config.dense_matches > 0)
        return detection_losses(output, denoising, targets, extent, self.config)

    @torch.no_grad()
    def fuse(self) -> Self:
        """Folds BatchNorm and parallel branches and drops training-only parts, in place."""
        if not self.fused:
            fold_all(self)
            self.fused = True
        return self.eval()
