"""Pascal VOC, as DUT Anti-UAV and Det-Fly use it: an XML file for each image."""

from functools import partial
from pathlib import Path
from typing import NoReturn
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

import numpy as np

from uavkernels.data.formats.folders import (
    SPLIT_WORD,
    FilesByStem,
    child,
    entries,
    folders_near,
    holds,
    note_unlabelled,
    pair_with_images,
    split_name,
)
from uavkernels.data.formats.labels import ImageLabels, Kind, Labels, Part, number_names
from uavkernels.data.formats.text import bad_line, checked_file, read_lines, to_number
from uavkernels.data.images import SUFFIXES
from uavkernels.errors import InputError

_FLAGS = {"": False, "0": False, "false": False, "unspecified": False, "1": True, "true": True}


def find(data: Path, given: Path | None = None) -> list[Part]:
    """A list that is `given` is a split, whatever its name."""
    if data.is_file():
        is_list = data.absolute().parent.name.lower() == "main"
        return find(data.absolute().parents[2], data.absolute()) if is_list else []
    parts = []
    for folder in folders_near(data):
        labels, images = child(folder, "Annotations", "xml"), child(folder, "JPEGImages", "img")
        if labels and holds(labels, ".xml"):
            images = images or child(folder, "images") or folder
            lists = entries(child(child(folder, "ImageSets"), "Main"))
            parts += [
                Part(file.stem, file, partial(read, labels, images, file))
                for file in lists
                if file == given
                or (SPLIT_WORD.fullmatch(file.stem.lower()) and any(read_lines(file)))
            ] or [Part(split_name(folder, data), labels, partial(read, labels, images))]
    return parts


def find_beside_images(data: Path) -> list[Part]:
    """As labelImg and Roboflow save it. Other formats' images may have XML side files too."""

    def is_labelled(folder: Path) -> bool:
        return any(file.suffix.lower() == ".xml" for file in entries(folder))

    folders = [data] if is_labelled(data) else filter(is_labelled, entries(data))
    return [Part(split_name(f, data), f, partial(read, f, f)) for f in folders]


def read(labels: Path, images: Path, listing: Path | None = None) -> Labels:
    index = FilesByStem(labels, {".xml"})
    files = index.paths if listing is None else _listed(listing, index)
    pairs, unlabelled = pair_with_images(files, labels, images)
    names: dict[str, int] = {}
    by_image = [_read_image(*pair, names) for pair in pairs]
    return Labels(by_image, list(names), notes=[] if listing else note_unlabelled(unlabelled))


def _listed(listing: Path, index: FilesByStem) -> list[Path]:
    files = {}
    for line, text in read_lines(listing):
        stem = text.strip('",;').replace("\\", "/")
        if Path(stem).suffix.lower() in {*SUFFIXES, ".xml"}:
            stem = stem.rpartition(".")[0]
        if (file := index.find(stem)) is None:
            raise bad_line(listing, line, f"{index.folder} holds no {stem[:80]}.xml")
        files[file] = line
    return list(files)


def _parse(file: Path) -> Element:
    """With tags in lower case, and each element's line as its only attribute."""
    builder, parser = TreeBuilder(), expat.ParserCreate()

    def start(tag: str, _: object) -> None:
        builder.start(tag.lower(), {"line": str(parser.CurrentLineNumber)})

    def refuse_entity(*_: object) -> NoReturn:
        raise bad_line(file, parser.CurrentLineNumber, "XML entities are not allowed")

    parser.StartElementHandler, parser.CharacterDataHandler = start, builder.data
    parser.EndElementHandler = lambda tag: builder.end(tag.lower())
    parser.EntityDeclHandler = parser.SkippedEntityHandler = refuse_entity
    try:
        parser.Parse(checked_file(file).read_bytes().lstrip(), True)
    except InputError:
        raise
    except (expat.ExpatError, ValueError, LookupError) as error:
        raise InputError(f"{file} is not well-formed XML in a known encoding: {error}") from None
    return builder.close()


def _read_image(file: Path, image: Path, stem: str, met: dict[str, int]) -> ImageLabels:
    def line(element: Element) -> int:
        return int(element.attrib["line"])

    def field(parent: Element, path: str) -> tuple[int, str]:
        found = parent.findall(path)
        if len(found) != 1 or not (text := (found[0].text or "").strip()):
            raise bad_line(file, line(parent), f"the {parent.tag} needs one {path} with a value")
        return line(found[0]), text

    def is_difficult(item: Element) -> bool:
        if (flag := item.findtext("difficult", "").strip().lower()) not in _FLAGS:
            raise bad_line(file, line(item), f"difficult is {flag[:20]!r}, not 0 or 1")
        return _FLAGS[flag]

    root = _parse(file)
    if root.tag != "annotation":
        raise InputError(f"{file} is not Pascal VOC: its root is <{root.tag}>, not <annotation>")
    width, height = (
        round(to_number(file, *field(root, path))) if root.findtext(path, "").strip() else 0
        for path in ("size/width", "size/height")
    )
    objects = list(root.iter("object"))
    corners = [
        to_number(file, *field(item, f"bndbox/{side}"))
        for item in objects
        for side in ("xmin", "ymin", "xmax", "ymax")
    ]
    return ImageLabels(
        image,
        stem,
        file,
        np.array(list(map(line, objects)), dtype=int),
        np.array(corners).reshape(-1, 4),
        number_names([field(item, "name")[1] for item in objects], met),
        np.where(list(map(is_difficult, objects)), Kind.DIFFICULT, Kind.OBJECT),
        (width, height),
    )
