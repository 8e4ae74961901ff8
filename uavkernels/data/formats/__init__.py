"""Recognises a data set's label format, and finds its splits."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

from uavkernels.data.formats import coco_splits, dota, geojson, mot, visdrone, voc, yolo
from uavkernels.data.formats.index import LABEL_FOLDER, FileIndex
from uavkernels.data.formats.layout import Candidates, Layout, LeftOut
from uavkernels.data.formats.recognition import (
    LOOSE_TRACKS,
    UNREAD_FORMATS,
    Format,
    sort_by_format,
)
from uavkernels.data.formats.split_names import is_plain_split, split_kind
from uavkernels.data.formats.text import read_head
from uavkernels.data.formats.yolo_index import INDEX_SUFFIXES, find_index_files
from uavkernels.errors import InputError

# A file is in the first of these that recognises it.
FORMATS = {
    format.name: format
    for format in (
        Format("coco", ".json", coco_splits.recognises, coco_splits.lay_out),
        Format("voc", ".xml", voc.recognises, voc.lay_out, is_per_image=True),
        Format("mot", ".txt", mot.recognises, mot.lay_out),
        Format("yolo", ".txt", yolo.recognises, yolo.lay_out, is_per_image=True),
        Format("dota", ".txt", dota.recognises, dota.lay_out, is_per_image=True),
        Format("visdrone", ".txt", visdrone.recognises, visdrone.lay_out, is_per_image=True),
        Format("visdrone-vid", ".txt", visdrone.recognises_video, visdrone.lay_out_videos),
        Format("geojson", ".geojson", geojson.recognises, geojson.lay_out),
    )
}
_VERSIONS: dict[str, Callable[[Candidates], Layout]] = {
    f"dota-{version}": partial(dota.lay_out, version=version) for version in dota.VERSIONS
}


def recognise(data: Path, format: str | None = None) -> tuple[str, Layout]:
    """Return the name of a data set's format, and its splits.

    Args:
        data: the set's folder, or a label file, list or index file in it.
        format: the format to read. By default the files tell.
    """
    chosen, lay_out = (None, None) if format is None else _format_named(format)
    if not data.exists():
        raise InputError(f"{data}: there is no such file or folder")
    index = FileIndex(_root_of(data))
    given = index.spelled(data) if data.is_file() else None
    found = sort_by_format(index, [*UNREAD_FORMATS, *FORMATS.values(), LOOSE_TRACKS])
    chosen = chosen or _choose(data, given, index, found)

    recognised = {file for files in found.values() for file in files}
    others = {other: files for other, files in found.items() if other is not chosen}
    candidates = Candidates(
        index,
        given,
        files=found.get(chosen, []),
        unsure=[file for file in index.texts[chosen.suffix] if file not in recognised],
        others=[file for files in others.values() for file in files],
    )
    lay_out = lay_out or chosen.lay_out
    assert lay_out is not None
    layout = lay_out(candidates)
    if not layout.parts:
        raise _no_labels(data, index, others, chosen.name)

    for other, files in others.items():
        how = f", which --format {other.name} reads" if other.lay_out else ""
        layout.left_out.append(LeftOut(f"label files in another format, {other.name}{how}", files))
    layout.left_out.append(LeftOut("folders of our own predictions", index.our_folders))
    layout.left_out = [group for group in layout.left_out if group.files]
    return format or chosen.name, layout


def _format_named(name: str) -> tuple[Format, Callable[[Candidates], Layout] | None]:
    """Return the format that a user names, and its layout if the name also makes a choice."""
    if name in _VERSIONS:
        return FORMATS["dota"], _VERSIONS[name]
    if name.startswith("geojson:"):
        return FORMATS["geojson"], partial(geojson.lay_out, class_property=name.partition(":")[2])
    if name not in FORMATS:
        raise InputError(f"format must be one of {', '.join((*FORMATS, *_VERSIONS))}, not {name!r}")
    return FORMATS[name], None


def _root_of(data: Path) -> Path:
    """Return the folder that holds both the images and the labels."""
    folders = [name.lower() for name in Path(os.path.abspath(data)).parent.parts[1:]]
    folder, steps_up = data.parent, 0
    if data.is_dir():
        is_half = data.name.lower() == "annotations" and (data / ".." / "images").is_dir()
        folder, steps_up = data, int(is_half)
    elif folders[-1:] == ["cfg"] and data.suffix.lower() == ".data":
        steps_up = 1
    elif folders[-2:] == ["imagesets", "main"]:
        steps_up = 2
    elif folders and data.suffix.lower() not in INDEX_SUFFIXES:
        is_roboflows = data.name.lower() == coco_splits.ROBOFLOW_NAME and is_plain_split(
            folders[-1]
        )
        if is_roboflows or folders[-1] == "gt" or LABEL_FOLDER.fullmatch(folders[-1]):
            steps_up = 1
    return Path(os.path.normpath(folder.joinpath(*[".."] * steps_up))) if steps_up else folder


def _choose(
    data: Path, given: Path | None, index: FileIndex, found: dict[Format, list[Path]]
) -> Format:
    # A stray file of numbers, such as a camera's calibration, is named as no image is.
    stems = {image.stem.lower() for image in index.images}
    readable = [format for format in found if format.lay_out]
    in_use = [
        format
        for format in readable
        if not format.is_per_image or any(file.stem.lower() in stems for file in found[format])
    ]
    names = [format.name for format in in_use or readable]
    # Beside other labels, such a file more likely holds zones, a flight's path or our results.
    names = [name for name in names if name != "geojson"] or names
    if given is not None:
        suffix = given.suffix.lower()
        if suffix in geojson.RASTER_SUFFIXES and FORMATS["geojson"] in found:
            return FORMATS["geojson"]
        own = next((format for format, files in found.items() if given in files), None)
        if own is not None and own.lay_out is None:
            raise _no_labels(data, index, {own: [given]})
        if own is not None:
            return own
        if suffix in INDEX_SUFFIXES:
            return FORMATS["yolo"]
        if suffix in (".json", ".ini"):
            return FORMATS["coco" if suffix == ".json" else "mot"]
        if suffix != ".txt":
            raise _no_labels(data, index, {})
        names = [name for name in names if name != "coco"]  # A list sorts only the others' images.
        if "voc" in names and given.parent.name.lower() == "main":
            return FORMATS["voc"]

    # Converters leave their output beside the original, which is no reason to stop.
    if set(names) == {"coco", "mot"}:
        return FORMATS["mot"]
    if "coco" in names and len(names) > 1:
        if any(map(_is_cocos_own_training_file, found[FORMATS["coco"]])):
            return FORMATS["coco"]
        names.remove("coco")  # It may be a part that was converted for one tool.
    if "yolo" in names and len(names) == 2 and _is_a_conversion_to_yolo(index, found):
        names.remove("yolo")
    if len(names) > 1:
        examples = " and ".join(str(found[FORMATS[name]][0]) for name in names)
        raise InputError(
            f"{data} has labels in {' and '.join(names)} format; choose with --format "
            f"(such as {examples})"
        )
    if names:
        return FORMATS[names[0]]
    # The label files may lie elsewhere, or be damaged, which their reader then says.
    if find_index_files(index, None, []):
        return FORMATS["yolo"]
    if not found and any(map(coco_splits.is_named_as_labels, index.texts[".json"])):
        return FORMATS["coco"]
    raise _no_labels(data, index, found)


def _is_cocos_own_training_file(file: Path) -> bool:
    is_held_out = {split_kind(file.stem), split_kind(file.parent.name)} & {"val", "test"}
    return coco_splits.is_named_as_labels(file) and not is_held_out


def _is_a_conversion_to_yolo(index: FileIndex, found: dict[Format, list[Path]]) -> bool:
    """Return whether the YOLO files have no data.yaml, and each has a twin in another format."""
    converted = found[FORMATS["yolo"]]
    others = {file.stem for own in found.values() if own is not converted for file in own}
    is_covered = all(file.stem in others for file in converted)
    return is_covered and not find_index_files(index, None, converted)


def _no_labels(
    data: Path, index: FileIndex, found: dict[Format, list[Path]], wanted: str | None = None
) -> InputError:
    """Return an error that says what the folder holds in place of labels that we read."""
    problem = f"{data} holds no labels in {wanted or ', '.join(FORMATS)} format"
    if found:
        format, files = next(iter(found.items()))
        if format.lay_out:
            return InputError(f"{problem}; {files[0]} is in {format.name} format")
        return InputError(
            f"{files[0]} is in a format that uavkernels does not read, {format.name}; "
            f"{format.advice}"
        )
    stems = {image.stem for image in index.images}
    for file in (*index.texts[".txt"], *index.texts[".xml"], *index.texts[".json"]):
        if file.stem in stems and (start := read_head(file).text.strip()):
            return InputError(f"{problem}; {file} begins with {start.splitlines()[0][:60]!r}")
    return InputError(
        f"{problem}; give the data set's own folder, or its index file, such as data.yaml or a "
        "COCO JSON file"
    )
