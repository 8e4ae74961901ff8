"""Predicts from an exported ONNX file, without importing torch."""

from uavkernels.errors import DETECT_ADVICE

try:
    from uavkernels.data.frames import Frame
    from uavkernels.runtime.card import InferenceSettings, ModelCard
    from uavkernels.runtime.detector import Detector
    from uavkernels.runtime.geo.survey import MapObject, Survey
    from uavkernels.runtime.results import Detection, Result
    from uavkernels.runtime.runner import Runner
    from uavkernels.runtime.tracking.results import TrackedDetection, TrackedResult, TrackEvent
    from uavkernels.runtime.tracking.tracker import Tracker
    from uavkernels.runtime.writers.base import Writer
except ModuleNotFoundError as error:
    error.add_note(DETECT_ADVICE)
    raise

__all__ = [
    "Detection",
    "Detector",
    "Frame",
    "InferenceSettings",
    "MapObject",
    "ModelCard",
    "Result",
    "Runner",
    "Survey",
    "TrackEvent",
    "TrackedDetection",
    "TrackedResult",
    "Tracker",
    "Writer",
]
