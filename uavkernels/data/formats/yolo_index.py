"""YOLO's data.yaml, whose paths are often those of another machine."""

import warnings
from collections.abc import Iterator
from functools import reduce
from pathlib import Path, PurePosixPath

import yaml
from pydantic import BaseModel, TypeAdapter, ValidationError

from uavkernels.data.formats.folders import SPLIT_WORD, child, entries
from uavkernels.data.formats.text import bad_line, checked_file
from uavkernels.errors import DataWarning, InputError
from uavkernels.settings import first_problem

SPLIT_KEYS = ("train", "val", "valid", "test")
_ABSENT = ("", "~", "null", "None")
_ENTRIES = TypeAdapter(dict[str, str | list[str]])


class Index(BaseModel):
    names: list[str] | dict[int, str] | None = None
    nc: int | None = None
    path: str = ""
    kpt_shape: list[int] | None = None
    splits: dict[str, str | list[str]]


def read_index(file: Path) -> Index | None:
    """None for a YAML file that describes no data set."""
    content = checked_file(file).read_bytes()
    try:
        for event in yaml.parse(content, yaml.BaseLoader):
            if getattr(event, "tag", None):
                raise bad_line(file, event.start_mark.line + 1, "YAML tags are not allowed")
        # This loader builds only text, lists and maps, so that a class may be named "no" or 010.
        loaded = yaml.load(content, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{file} is not valid YAML: {' '.join(str(error).split())}") from None
    if not isinstance(loaded, dict):
        return None
    given = {key.lower(): value for key, value in loaded.items() if value not in _ABSENT}
    if not given.keys() & {"names", "nc"}:
        return None
    try:
        splits = _ENTRIES.validate_python({key: given[key] for key in SPLIT_KEYS if key in given})
        return Index.model_validate(given | {"splits": splits})
    except ValidationError as error:
        raise InputError(f"{file}: {first_problem(error)}") from None


def locate_splits(file: Path, index: Index) -> dict[str, list[Path]]:
    """Each split's folders or lists of images. One that repeats another is left out."""
    splits: dict[str, list[Path]] = {}
    for name, listed in index.splits.items():
        stated = [listed] if isinstance(listed, str) else listed
        found = [locate(file.parent, entry, index.path) for entry in stated]
        if None in found:
            problem = f"{file}: the {name} images are not at {stated[found.index(None)]}"
            if name == "train" or any(found):
                raise InputError(f"{problem}, nor at the end of that path below this file")
            warnings.warn(f"{problem}, so that split is left out", DataWarning, stacklevel=2)
        elif found and found not in splits.values():
            splits[name] = list(filter(None, found))
    return splits


def locate(folder: Path, entry: str, base: str = "") -> Path | None:
    return next(filter(None, _candidates(folder, entry, base)), None)


def _candidates(folder: Path, entry: str, base: str) -> Iterator[Path | None]:
    def below(parts: tuple[str, ...]) -> Path | None:
        return reduce(child, parts, folder)  # type: ignore[arg-type]

    stated = PurePosixPath(base.replace("\\", "/"), entry.replace("\\", "/"))
    if not base and stated.parts[:1] == ("..",):  # Roboflow's means the file's own folder.
        yield below(stated.parts[1:])
    yield folder / stated if (folder / stated).exists() else None
    names = tuple(name for name in stated.parts if name not in ("/", ".."))
    # A bare "images" would be every split's.
    is_vague = len(names) > 1 and any(name.lower() in SPLIT_KEYS for name in names[-2:-1])
    for start in range(len(names) - is_vague):
        place = below(names[start:])
        holds_splits = any(SPLIT_WORD.fullmatch(path.name.lower()) for path in entries(place))
        yield None if start and holds_splits else place
