"""Tells each file's label format from what it begins with."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from uavkernels.data.formats.index import FileIndex
from uavkernels.data.formats.layout import Candidates, Layout
from uavkernels.data.formats.text import Head, read_head


class Format(NamedTuple):
    """A label format. One with no `lay_out` is only recognised, so that a refusal can name it."""

    name: str
    suffix: str
    recognises: Callable[[Path, Head], bool]
    lay_out: Callable[[Candidates], Layout] | None = None
    is_per_image: bool = False  # Whether each file is named as its image.
    advice: str = "convert the labels to COCO or YOLO"  # For a format that is not read.


def _holds(pattern: str) -> Callable[[Path, Head], bool]:
    return lambda _, head: re.search(pattern, head.text) is not None


def _is_uavdt(file: Path, head: Head) -> bool:
    return re.fullmatch(r"[MS]\d{4}_gt(_whole|_ignore)?", file.stem) is not None


def _has_rows_of_tracks(file: Path, head: Head) -> bool:
    # MOT keeps a detector's output in det/det.txt.
    return len(head.numbers) in (9, 10) and file.stem.lower() != "det"


_EXPORT = "in QGIS, export the layer as GeoJSON"
# These come first, as some of their files would pass for those of a format that we read.
UNREAD_FORMATS = (
    Format("UAVDT", ".txt", _is_uavdt),
    Format("Anti-UAV", ".json", _holds(r'"gt_rect"\s*:|^\s*\{\s*"exist"\s*:')),
    Format("LabelMe", ".json", _holds(r'"shapes"\s*:\s*\[')),
    Format("Label Studio's own JSON", ".json", _holds(r'(?s)^\s*\[.*"rectanglelabels"')),
    Format("Create ML", ".json", _holds(r'(?s)^\s*\[.*"coordinates"\s*:\s*\{')),
    Format("CVAT's own XML", ".xml", _holds(r"<annotations>\s*<version>")),
    Format(
        "GeoJSON in a .json file",
        ".json",
        _holds(r'"type"\s*:\s*"FeatureCollection"'),
        advice="rename it to end in .geojson",
    ),
    Format("GeoPackage", ".gpkg", _holds(""), advice=_EXPORT),
    Format("Shapefile", ".shp", _holds(""), advice=_EXPORT),
)
LOOSE_TRACKS = Format("MOT rows outside a sequence's gt/gt.txt", ".txt", _has_rows_of_tracks)


def sort_by_format(index: FileIndex, formats: Sequence[Format]) -> dict[Format, list[Path]]:
    """Return the files of each format that occurs. The first format that fits a file takes it."""
    found: dict[Format, list[Path]] = defaultdict(list)
    for suffix in dict.fromkeys(format.suffix for format in formats):
        fitting = [format for format in formats if format.suffix == suffix]
        by_folder: dict[Path, dict[Path, Format]] = defaultdict(dict)
        for file in index.texts[suffix]:
            head = read_head(file)
            if format := next((f for f in fitting if f.recognises(file, head)), None):
                by_folder[file.parent][file] = format
        for own in by_folder.values():
            # One damaged row must not make a second format. The reader will name it.
            usual = Counter(f for f in own.values() if f.lay_out).most_common(1)
            for file, format in own.items():
                found[usual[0][0] if format.lay_out else format].append(file)
    return {format: found[format] for format in formats if format in found}
