"""The detectors, and training, evaluation and prediction around them."""

from uavkernels.errors import DETECT_ADVICE

try:
    from uavkernels.models.catalog import create_model
    from uavkernels.models.deploy.detector import Detector
    from uavkernels.models.deploy.exporting import export
    from uavkernels.models.deploy.feature_maps import feature_maps
    from uavkernels.models.networks.config import AutoUAVFormerConfig, HSFDETRConfig
    from uavkernels.models.networks.structures import Target
    from uavkernels.models.training.callbacks import Callback, TrainingState
    from uavkernels.models.training.evaluation import evaluate
    from uavkernels.models.training.recipe import Recipe
    from uavkernels.models.training.run import train
    from uavkernels.runtime import Detection, InferenceSettings, Result
except ModuleNotFoundError as error:
    error.add_note(DETECT_ADVICE)
    raise

__all__ = [
    "AutoUAVFormerConfig",
    "Callback",
    "Detection",
    "Detector",
    "HSFDETRConfig",
    "InferenceSettings",
    "Recipe",
    "Result",
    "Target",
    "TrainingState",
    "create_model",
    "evaluate",
    "export",
    "feature_maps",
    "train",
]
