"""Recognises a data set's label format, and finds its splits."""

import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

from uavkernels.data.formats import coco, dota, mot, visdrone, voc, yolo
from uavkernels.data.formats.labels import Part
from uavkernels.errors import DataWarning, InputError

Finder = Callable[[Path], list[Part]]

_FINDERS: dict[str, Finder] = {
    "coco": coco.find,
    "visdrone": visdrone.find,
    "voc": voc.find,
    "yolo": yolo.find,
    "dota": dota.find,
    "mot": mot.find,
}
# Layouts with no mark of their own, tried in turn when nothing else is found.
_LAST_RESORTS: dict[str, Finder] = {
    "yolo": yolo.find_without_index,
    "voc": voc.find_beside_images,
    "visdrone": visdrone.find_bare,
}
_BY_NAME = _FINDERS | {f"dota-{v}": partial(dota.find, version=v) for v in ("1.0", "1.5")}


def recognise(data: Path, format: str | None = None) -> tuple[str, list[Part]]:
    """The format and the splits of a data set's folder or index file."""
    if format is not None and format not in _BY_NAME:
        raise InputError(f"format must be one of {', '.join(_BY_NAME)}, not {format!r}")
    if not data.exists():
        raise InputError(f"{data}: there is no such file or folder")
    if format in (None, "coco") and (parts := coco.find(data)):
        if format is None:
            _warn_of_others(data)
        return "coco", parts
    finders = {format: _BY_NAME[format]} if format else _FINDERS
    found = {name: parts for name, find in finders.items() if (parts := find(data))}
    if len(found) > 1:
        raise InputError(f"{data} has labels in {' and '.join(found)} format; choose with --format")
    if found:
        return found.popitem()
    for name, find in _LAST_RESORTS.items():
        if format in (None, name) and (parts := find(data)):
            return name, parts
    raise InputError(
        f"{data} holds no labels in a layout of {format or ', '.join(_FINDERS)}; give the data "
        "set's own folder, or its index file, such as data.yaml or a COCO JSON file"
    )


def _warn_of_others(data: Path) -> None:
    """Converters leave their output beside a COCO original, so that is no reason to stop."""
    for name, find in _FINDERS.items():
        try:
            is_other = name != "coco" and bool(find(data))
        except InputError:
            continue
        if is_other:
            message = f"{data}: reading its coco labels; for its {name} ones, give --format {name}"
            warnings.warn(message, DataWarning, stacklevel=3)
