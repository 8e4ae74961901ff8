"""Builds the network that a config describes."""

from uavkernels.models.networks.autouavformer import AutoUAVFormer
from uavkernels.models.networks.base import DetectionModel
from uavkernels.models.networks.config import AutoUAVFormerConfig, ModelConfig
from uavkernels.models.networks.hsf_detr import HSFDETR


def build_model(config: ModelConfig, pretrained: bool = False) -> DetectionModel:
    """Return a network with random weights or, if `pretrained`, with timm's in its backbone."""
    if isinstance(config, AutoUAVFormerConfig):
        return AutoUAVFormer(config, pretrained)
    return HSFDETR(config, pretrained)
