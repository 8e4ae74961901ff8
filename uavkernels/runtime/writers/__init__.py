"""The formats that `predict --save` and `track --save` write."""

from collections.abc import Callable

from uavkernels.runtime.writers.base import Destination, Writer
from uavkernels.runtime.writers.coco import CocoWriter
from uavkernels.runtime.writers.events import EventWriter
from uavkernels.runtime.writers.geojson import GeoJsonWriter
from uavkernels.runtime.writers.jsonl import JsonlWriter
from uavkernels.runtime.writers.mot import MotWriter
from uavkernels.runtime.writers.pictures import PictureWriter
from uavkernels.runtime.writers.tables import CsvWriter
from uavkernels.runtime.writers.trails import TrailWriter
from uavkernels.runtime.writers.yolo import YoloWriter

WRITERS: dict[str, Callable[[Destination], Writer]] = {
    "jsonl": JsonlWriter,
    "pictures": PictureWriter,
    "csv": CsvWriter,
    "coco": CocoWriter,
    "yolo": YoloWriter,
    "geojson": GeoJsonWriter,
}
TRACK_WRITERS: dict[str, Callable[[Destination], Writer]] = {
    "jsonl": JsonlWriter,
    "pictures": TrailWriter,
    "mot": MotWriter,
    "events": EventWriter,
}
