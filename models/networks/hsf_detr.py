"""HSF-DETR, and with its switches off, its RT-DETR baseline."""

from collections.abc import Callable

from torch import Tensor, nn

from uavkernels.errors import InputError
from uavkernels.models.networks.backbones.cswin import CSWin
from uavkernels.models.networks.backbones.hpfnet import HPFNet
from uavkernels.models.networks.backbones.irmb import IRMB
from uavkernels.models.networks.backbones.lsknet import LSKNet
from uavkernels.models.networks.backbones.resnet import ResNet18
from uavkernels.models.networks.backbones.timm_backbone import TimmBackbone
from uavkernels.models.networks.base import DetectionModel, configure_layers
from uavkernels.models.networks.config import HSFDETRConfig
from uavkernels.models.networks.decoders.rtdetr import RTDETRDecoder
from uavkernels.models.networks.layers.conv import ConvNorm
from uavkernels.models.networks.layers.transformer import AIFI
from uavkernels.models.networks.layers.windows import window_side
from uavkernels.models.networks.necks.mkcd import ResidualPair
from uavkernels.models.networks.necks.multiscalenet import MultiScaleNet
from uavkernels.models.networks.necks.pacst import PACST
from uavkernels.models.networks.necks.pyramid import Pyramid

Backbone = HPFNet | ResNet18 | LSKNet | CSWin | TimmBackbone
# The backbones of the paper's Table 4 that timm does not have.
RIVAL_BACKBONES: dict[str, Callable[[HSFDETRConfig], Backbone]] = {
    "darknet_c2f": lambda config: HPFNet(config, ResidualPair),
    "resnet18_irmb": lambda config: ResNet18(config.resnet_widths, IRMB),
    "cswin_t": lambda _: CSWin(),
    "lsknet_t": lambda _: LSKNet(),
}


def _build_backbone(config: HSFDETRConfig, pretrained: bool) -> Backbone:
    name = config.backbone
    if name is not None and name not in RIVAL_BACKBONES:
        return TimmBackbone(name, pretrained, strides=(4, 8, 16, 32))
    if pretrained:
        raise InputError(
            "HSF-DETR's own backbones have no pretrained weights; set backbone to a model of timm's"
        )
    if name is not None:
        return RIVAL_BACKBONES[name](config)
    return HPFNet(config) if config.hpfnet else ResNet18(config.resnet_widths)


class HSFDETR(DetectionModel):
    backbone: Backbone

    def __init__(self, config: HSFDETRConfig, pretrained: bool = False) -> None:
        super().__init__()
        self.config, self.pretrained = config, pretrained
        width = config.width
        self.backbone = _build_backbone(config, pretrained)
        p2_width, p3_width, p4_width, p5_width = self.backbone.widths
        fine_window, coarse_window = window_side(config, 8), window_side(config, 32)

        def project(inputs: int) -> nn.Module:
            return ConvNorm(inputs, width, activation=nn.Identity)

        self.lateral3 = nn.Identity() if config.multiscalenet else project(p3_width)
        self.lateral4 = project(p4_width)
        self.lateral5 = nn.Sequential(
            project(p5_width), AIFI(width, config.heads, config.feedforward_width, coarse_window)
        )
        multiscalenet = (
            MultiScaleNet(p2_width, p3_width, width // 2, fine_window)
            if config.multiscalenet
            else None
        )
        self.pyramid = Pyramid(width, config.neck_depth, multiscalenet)
        self.pacst = PACST(width, coarse_window) if config.pacst else nn.Identity()
        self.decoder = RTDETRDecoder(config, (width, width, width // 2 if config.pacst else width))
        for part in self.children():
            configure_layers(part, None if isinstance(part, TimmBackbone) else config)

    def encode(self, images: Tensor) -> list[Tensor]:
        p2, p3, p4, p5 = self.backbone(images)
        levels = self.lateral3(p3), self.lateral4(p4), self.lateral5(p5)
        return self.pacst(self.pyramid(levels, p2))
