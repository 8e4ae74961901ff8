"""AutoUAVFormer: a backbone, a searchable encoder, MKCD-FPN and D-FINE's decoder."""

from collections.abc import Sequence
from typing import Self

from torch import Tensor, nn

from uavkernels.errors import InputError
from uavkernels.models.networks.architecture import Architecture
from uavkernels.models.networks.backbones.plain import PLAIN_NAME, PlainBackbone
from uavkernels.models.networks.backbones.timm_backbone import FINE_STRIDES, STRIDES, TimmBackbone
from uavkernels.models.networks.base import STRIDE, DetectionModel, TrainingOutput, configure_layers
from uavkernels.models.networks.config import AutoUAVFormerConfig
from uavkernels.models.networks.decoders.denoising import NoisyQueries
from uavkernels.models.networks.decoders.dfine import DFINEDecoder
from uavkernels.models.networks.layers.conv import ConvNorm, Foldable
from uavkernels.models.networks.layers.windows import in_windows, window_side
from uavkernels.models.networks.losses.criterion import Losses
from uavkernels.models.networks.losses.super_resolution import SuperResolutionLoss
from uavkernels.models.networks.necks.gelan import GelanPyramid
from uavkernels.models.networks.necks.mkcd import MKCDFPN
from uavkernels.models.networks.necks.pyramid import Pyramid
from uavkernels.models.networks.necks.searchable_encoder import SearchableEncoder
from uavkernels.ops.torch_internals import shallow_copy


def _build_backbone(config: AutoUAVFormerConfig, pretrained: bool) -> TimmBackbone | PlainBackbone:
    if config.backbone != PLAIN_NAME:
        if config.backbone_widths or config.backbone_depths:
            raise InputError(
                f"backbone_widths and backbone_depths are for {PLAIN_NAME}, not {config.backbone}"
            )
        strides = FINE_STRIDES if config.fine_maps else STRIDES
        return TimmBackbone(config.backbone, pretrained, config.zero_pad_stem, strides)
    if config.fine_maps:
        raise InputError(f"fine_maps is for timm's backbones, not {PLAIN_NAME}")
    if pretrained:
        raise InputError(f"the backbone {PLAIN_NAME} has no pretrained weights")
    if config.zero_pad_stem:
        raise InputError(f"zero_pad_stem is for HGNetv2 backbones, not {PLAIN_NAME}")
    return PlainBackbone(config.backbone_widths, config.backbone_depths)


class AutoUAVFormer(DetectionModel, Foldable):
    """Its weights have the size of the config's architecture, and serve any that fits in it."""

    config: AutoUAVFormerConfig
    backbone: TimmBackbone | PlainBackbone

    def __init__(
        self,
        config: AutoUAVFormerConfig,
        pretrained: bool = False,
        stage_counts: Sequence[int] = (),
    ) -> None:
        super().__init__()
        self.config, self.pretrained = config, pretrained
        self.backbone = _build_backbone(config, pretrained)
        widths = self.backbone.widths
        self.projections = nn.ModuleList(
            ConvNorm(inputs, self.neck_width, activation=nn.Identity) for inputs in widths
        )
        self.encoder = SearchableEncoder(self.neck_width, config.architecture, config.position_grid)
        self.neck = (
            MKCDFPN(config, stage_counts or [config.architecture.stages])
            if config.mkcd
            else (GelanPyramid if config.gelan else Pyramid)(config.width, config.neck_depth)
        )
        self.decoder = DFINEDecoder(config)
        self.sr: SuperResolutionLoss | None = None
        if config.sr_weight:
            self.sr = SuperResolutionLoss(widths[0], widths[2], config.sr_width, config.sr_blocks)
        for part in self.children():
            configure_layers(part, None if isinstance(part, TimmBackbone) else config)

    @property
    def neck_width(self) -> int:
        """Return the channels of the maps that enter the encoder and the neck."""
        return self.config.neck_width or self.config.width

    def project(self, maps: Sequence[Tensor]) -> list[Tensor]:
        """Bring the backbone's maps to the neck's width."""
        return [project(level) for project, level in zip(self.projections, maps, strict=True)]

    def mix(self, levels: Sequence[Tensor], architecture: Architecture) -> list[Tensor]:
        """Run the encoder and the neck at the size of one architecture."""
        side = window_side(self.config, STRIDE)
        levels = [*levels[:2], in_windows(lambda x: self.encoder(x, architecture), levels[2], side)]
        return self.neck(levels, architecture.stages) if self.config.mkcd else self.neck(levels)

    def encode(self, images: Tensor) -> list[Tensor]:
        return self.mix(self.project(self.backbone(images)), self.config.architecture)

    def training_output(self, images: Tensor, noisy: NoisyQueries | None) -> TrainingOutput:
        maps = self.backbone(images)
        mixed = self.mix(self.project(maps), self.config.architecture)
        decoded = self.decoder(mixed, noisy, supervised=True)
        return TrainingOutput(decoded, self.own_losses(maps, mixed, images))

    def own_losses(self, maps: Sequence[Tensor], mixed: Sequence[Tensor], images: Tensor) -> Losses:
        """Return the losses that need no objects, from the backbone's and the neck's maps."""
        return self.sr_losses(maps, images)

    def sr_losses(self, maps: Sequence[Tensor], images: Tensor) -> Losses:
        """Return the super-resolution loss on the backbone's maps, if the model has that branch."""
        if self.sr is None:
            return {}
        return {"sr": self.config.sr_weight * self.sr(maps[0], maps[2], images)}

    def deployable(self) -> Self:
        """Return a shallow copy without the super-resolution branch, which only training uses."""
        bare = shallow_copy(self)
        bare.fold()
        return bare

    def fold(self) -> None:
        self.sr, self.config = None, self.config.replace(sr_weight=0)
