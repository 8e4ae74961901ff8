"""Ultralytics' data.yaml and Darknet's obj.data, whose paths are often another machine's."""

import os
import warnings
from collections import defaultdict
from contextlib import suppress
from functools import lru_cache
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import yaml
from pydantic import BaseModel, TypeAdapter, ValidationError

from uavkernels.data.formats.finding import ImageFinder
from uavkernels.data.formats.index import FileIndex, telling_names
from uavkernels.data.formats.lists import Listing, read_list
from uavkernels.data.formats.split_names import Certainty, is_plain_split, mention_along, split_kind
from uavkernels.data.formats.text import bad_line, read_head, read_lines, read_text
from uavkernels.errors import DataWarning, InputError
from uavkernels.settings import first_problem

INDEX_SUFFIXES = (".yaml", ".yml", ".data")
_ABSENT = ("", "~", "null", "None")
_PLACES = TypeAdapter(dict[str, str | list[str]])


class _Settings(BaseModel):
    names: list[str] | dict[int, str] | str | None = None  # Darknet gives a file.
    nc: int | None = None
    path: str = ""
    kpt_shape: list[int] | None = None


class IndexFile(NamedTuple):
    """What a data.yaml or obj.data states."""

    file: Path
    base: str  # The folder that its paths start from.
    splits: dict[str, list[str]]  # Each key's folders or lists of images.
    names: dict[int, str]
    names_file: Path | None
    has_points: bool


def find_index_files(index: FileIndex, given: Path | None, labels: list[Path]) -> list[IndexFile]:
    """Return the given index file, or the root's, or else one for each folder of `labels`."""
    if given is not None and given.suffix.lower() in INDEX_SUFFIXES:
        if (own := _read_index(given, index)) is None:
            raise InputError(f"{given} describes no data set, as it has no names")
        return [own]
    by_folder = defaultdict(list)
    for suffix in INDEX_SUFFIXES:
        for file in index.texts[suffix]:
            by_folder[file.parent].append(file)
    around_labels = {index.root} | {
        top for own in {f.parent for f in labels} for top in own.parents
    }
    around_labels |= {file.parent for file in labels}

    found: dict[Path, IndexFile] = {}
    for folder in sorted(around_labels & by_folder.keys(), key=lambda folder: len(folder.parts)):
        if found.keys().isdisjoint(folder.parents) and (own := _only(by_folder[folder], index)):
            found[folder] = own
    return [found[folder] for folder in sorted(found)]


def _only(files: list[Path], index: FileIndex) -> IndexFile | None:
    for file in files:
        if file.name.lower() in ("data.yaml", "data.yml") and (own := _read_index(file, index)):
            return own
    found = []
    for file in files:
        with suppress(InputError):  # Other programs' settings may lie beside a set.
            found.append(_read_index(file, index))
    described = list(filter(None, found))
    described = [own for own in described if own.file.suffix != ".data"] or described
    if len(described) > 1:
        names = " and ".join(own.file.name for own in described)
        raise InputError(f"{files[0].parent} holds {names}; give one of them")
    if not described and files and len(found) < len(files):
        for file in files:
            if "names" in read_head(file).text and "train" in read_head(file).text.lower():
                _read_index(file, index)  # It was meant as one, so its fault is reported.
    return described[0] if described else None


def _read_index(file: Path, index: FileIndex) -> IndexFile | None:
    """Return None for a file that describes no data set."""
    loaded = _read_darknet(file) if file.suffix.lower() == ".data" else _read_yaml(file)
    given = {key.lower(): value for key, value in loaded.items() if value not in _ABSENT}
    # CVAT makes a key of each subset's name, whatever that is.
    splits = {
        key: value
        for key, value in given.items()
        if is_plain_split(key) or (key not in ("names", "labels") and str(value).endswith(".txt"))
    }
    if "names" not in given and not (splits and given.keys() & {"nc", "classes"}):
        return None
    try:
        settings, places = _Settings.model_validate(given), _PLACES.validate_python(splits)
    except ValidationError as error:
        raise InputError(f"{file}: {first_problem(error)}") from None

    # Darknet is run from above its cfg folder, and the paths start there.
    base = ".." if (file.parent.name, file.suffix) == ("cfg", ".data") else settings.path
    names, names_file = settings.names or {}, None
    if isinstance(names, str):
        names_file = _locate(index, file.parent, names, base)
        if names_file is None or not names_file.is_file():
            raise InputError(f"{file}: names is {names!r}, which is neither a list nor a file")
        names = {}
    elif isinstance(names, list):
        names = dict(enumerate(names))
    if names and settings.nc not in (None, len(names)):
        raise InputError(f"{file}: nc is {settings.nc}, but there are {len(names)} names")
    listed = {key: [own] if isinstance(own, str) else own for key, own in places.items()}
    return IndexFile(file, base, listed, names, names_file, bool(settings.kpt_shape))


def _read_darknet(file: Path) -> dict[str, Any]:
    pairs = (line.partition("=") for _, line in read_lines(file) if not line.startswith("#"))
    return {key.strip(): value.strip() for key, _, value in pairs}


def _read_yaml(file: Path) -> dict[str, Any]:
    text = read_text(file)
    try:
        for event in yaml.parse(text, yaml.BaseLoader):
            if getattr(event, "tag", None):
                raise bad_line(file, event.start_mark.line + 1, "YAML tags are not allowed")
        # This loader builds only text, lists and maps, so that a class may be named "no" or 010.
        loaded = yaml.load(text, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{file} is not valid YAML: {' '.join(str(error).split())}") from None
    return loaded if isinstance(loaded, dict) else {}


def locate_splits(own: IndexFile, finder: ImageFinder) -> list[Listing]:
    """Return each split's images, and add those that lie elsewhere to the index, with labels."""
    index, listings = finder.index, []
    for key, stated in own.splits.items():
        places = [_locate(index, own.file.parent, entry, own.base) for entry in stated]
        if None in places:
            problem = f"{own.file}: the {key} images are not at {stated[places.index(None)]}"
            if split_kind(key) == "train" or any(places):
                raise InputError(f"{problem}, nor at the end of that path below this file")
            warnings.warn(f"{problem}, so that split is left out", DataWarning, stacklevel=2)
            continue
        by_name: dict[str, list[Path]] = defaultdict(list)
        for place in filter(None, places):
            if place.is_dir():
                top = index.below(place, "images") or place
                for image in index.images_below(top):
                    by_name[_split_inside(top, image.parent) or key].append(image)
            else:
                by_name[key] += read_list(place, key, finder)
        if places and not any(by_name.values()) and split_kind(key) == "train":
            raise InputError(f"{own.file}: there are no {key} images at {places[0]}")
        for name, images in by_name.items():
            for folder, image in {image.parent: image for image in images}.items():
                if os.path.isfile(image):
                    index.include(folder)
                    index.include(_twin_of(folder, index))
            listings.append(Listing(own.file, name, images))
    return listings


@lru_cache(maxsize=1024)
def _split_inside(top: Path, folder: Path) -> str | None:
    """A key may name a folder that holds all the splits, as `train: images` does."""
    if any(map(is_plain_split, telling_names(top.parts[-2:])[-1:])):
        return None
    mention = mention_along(folder.relative_to(top).parts, Certainty.PLAIN)
    return mention.split if mention else None


def _twin_of(images: Path, index: FileIndex) -> Path:
    """Return the folder that has `labels` in place of the last `images`, if there is one."""
    parts = images.absolute().parts
    for depth in reversed(range(len(parts))):
        if parts[depth].lower() == "images":
            twin = index.below(Path(*parts[:depth]), "labels", *parts[depth + 1 :])
            return index.spelled(twin) if twin else images
    return images


def _locate(index: FileIndex, folder: Path, entry: str, base: str = "") -> Path | None:
    """Return what a path stands for: itself, or else the longest end of it below `folder`."""
    stated = PurePosixPath(base.replace("\\", "/"), entry.replace("\\", "/"))
    names = tuple(name for name in stated.parts if name not in ("/", ".."))
    # Roboflow's ../train means the file's own folder.
    if (
        not base
        and stated.parts[:1] == ("..",)
        and (place := index.below(folder, *stated.parts[1:]))
    ):
        return index.spelled(place)
    with suppress(OSError):  # The name may be too long.
        if (folder / stated).exists():
            return index.spelled(folder / stated)
    # A bare `images` would be every split's, and so would a folder that holds splits.
    is_vague = len(names) > 1 and is_plain_split(names[-2])
    for start in range(len(names) - 1 if is_vague else len(names)):
        place = index.below(folder, *names[start:])
        if place and not (start and any(map(is_plain_split, _subfolders(place, index)))):
            return place
    return None


def _subfolders(place: Path, index: FileIndex) -> list[str]:
    return [name for name, child in index.folder(place).children.items() if child in index.folders]
