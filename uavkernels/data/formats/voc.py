"""Pascal VOC, as DUT Anti-UAV, Det-Fly and labelImg use it: an XML file for each image."""

import re
from pathlib import Path
from typing import NoReturn
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

import numpy as np

from uavkernels.data.boxes import around_rotated
from uavkernels.data.formats import per_image
from uavkernels.data.formats.labels import ImageLabels, Kind, Labels, number_names
from uavkernels.data.formats.layout import Candidates, Layout
from uavkernels.data.formats.text import Head, bad_line, checked_file, to_number
from uavkernels.errors import InputError

_FLAGS = {"": False, "0": False, "false": False, "unspecified": False, "1": True, "true": True}
_ROOT = re.compile(r"(?i)<annotation[\s/>]")


def recognises(file: Path, head: Head) -> bool:
    """Return whether an XML file has VOC's root element."""
    return _ROOT.search(head.text) is not None


def lay_out(candidates: Candidates) -> Layout:
    """Find the splits, by the lists in ImageSets/Main or else by folders."""
    return per_image.lay_out(candidates, read)


def read(pairs: list[tuple[Path, Path | None]]) -> Labels:
    """Read the images of one split."""
    names: dict[str, int] = {}
    images = [
        _read_image(file, image, names) if file else ImageLabels.empty(image)
        for image, file in pairs
    ]
    return Labels(images, list(names))


def _parse(file: Path) -> Element:
    """Return the tree with tags in lower case, and each element's line as its only attribute."""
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


def _read_image(file: Path, image: Path, met: dict[str, int]) -> ImageLabels:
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

    def rotation(item: Element) -> float:
        """CVAT states it among an object's attributes, in degrees about the box's centre."""
        for attribute in item.iterfind("attributes/attribute"):
            if attribute.findtext("name", "").strip() == "rotation":
                return to_number(file, *field(attribute, "value"))
        return 0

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
        file,
        np.array(list(map(line, objects)), dtype=int),
        around_rotated(np.array(corners).reshape(-1, 4), np.array([*map(rotation, objects)])),
        number_names([field(item, "name")[1] for item in objects], met),
        np.where(list(map(is_difficult, objects)), Kind.DIFFICULT, Kind.OBJECT),
        (width, height),
    )
