"""The detectors, and training, evaluation and prediction around them."""

try:
    from uavkernels.models.catalog import create_model
    from uavkernels.models.config import AutoUAVFormerConfig, HSFDETRConfig
    from uavkernels.models.detector import Detection, Detector, Result
    from uavkernels.models.evaluation import evaluate
    from uavkernels.models.structures import Target
    from uavkernels.models.training.recipe import Recipe
    from uavkernels.models.training.run import train
except ModuleNotFoundError as error:
    error.add_note('The detectors need the "detect" extra: pip install ".[detect]"')
    raise

__all__ = [
    "AutoUAVFormerConfig",
    "Detection",
    "Detector",
    "HSFDETRConfig",
    "Recipe",
    "Result",
    "Target",
    "create_model",
    "evaluate",
    "train",
]
