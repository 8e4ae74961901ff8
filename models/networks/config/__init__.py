"""What a model is built from. The config travels in its weights file."""

from uavkernels.models.networks.config.autouavformer import AutoUAVFormerConfig
from uavkernels.models.networks.config.hsf_detr import HSFDETRConfig
from uavkernels.models.networks.config.shared import WINDOW, DetectorConfig

ModelConfig = HSFDETRConfig | AutoUAVFormerConfig

__all__ = ["WINDOW", "AutoUAVFormerConfig", "DetectorConfig", "HSFDETRConfig", "ModelConfig"]
