"""Arguments that several commands take."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from uavkernels.data.bands import checked_bands
from uavkernels.errors import InputError

WEIGHTS_HELP = "A weights or ONNX file, a run's folder, or a bundled name from `uavkernels models`."

Bands = Annotated[
    str | None, Option(help="A TIFF's band for grey, or its three for RGB, as in 4,2,1.")
]
BatchSize = Annotated[
    int | None, Option(help="Images or tiles at a time. By default it suits the device.")
]
Data = Annotated[Path, Argument(help="A data set's folder, or its index file.")]
Format = Annotated[
    str | None, Option(help="coco, yolo, voc, visdrone, dota, mot or geojson, if it is unclear.")
]
AsJson = Annotated[bool, Option("--json", help="Print one JSON object.")]
Out = Annotated[Path | None, Option(help="By default a new folder under runs/.")]
Minutes = Annotated[float | None, Option(help="Fit the whole run into about this time.")]
Resume = Annotated[bool, Option("--resume", help="Go on with the run in --out.")]
Pretrained = Annotated[
    bool, Option("--pretrained", help="Start a timm backbone from its pretrained weights.")
]
Device = Annotated[str | None, Option(help="cpu, cuda, cuda:1, ... By default a GPU if any.")]
Precision = Annotated[str, Option(help="float32, or on a GPU the faster bfloat16 or float16.")]
Scale = Annotated[
    float | None, Option(help="Scale pictures by this, up to 4, for the finest pass.")
]
Tile = Annotated[int | None, Option(help="Use square tiles of this side in the finest pass.")]
Workers = Annotated[int | None, Option(help="Processes that load data.")]
Assignments = Annotated[
    list[str] | None,
    Option(
        "--set",
        metavar="NAME=VALUE",
        help="Change an option, as in num_queries=600 or size=512,640.",
    ),
]


def parse_options(assignments: list[str] | None, function: Callable[..., object]) -> dict[str, Any]:
    """The options for `function`. Their values stay text, which the settings convert."""
    options: dict[str, Any] = {}
    for assignment in assignments or []:
        name, equals, value = assignment.partition("=")
        name = name.replace("-", "_")
        if not equals:
            raise InputError(f"--set takes NAME=VALUE, not {assignment!r}")
        if name in inspect.signature(function).parameters:
            raise InputError(f"{name} is an argument of the command, not one for --set")
        options[name] = value.split(",") if "," in value and name != "architecture" else value
    return options


def parse_map(pairs: list[str]) -> dict[str, str]:
    """Each option holds one pair, or several that are parted by commas."""
    class_map: dict[str, str] = {}
    for option in pairs:
        for pair in option.split(",") if option.count("=") > 1 else [option]:
            old, _, new = map(str.strip, pair.partition("="))
            if not (old and new):
                raise InputError(f"--map takes two names, as in UAV=drone, not {pair!r}")
            if class_map.setdefault(old, new) != new:
                raise InputError(f"--map gives {old!r} two names, {class_map[old]!r} and {new!r}")
    return class_map


def split_names(names: str) -> list[str]:
    """Split a list at its commas."""
    return [name.strip() for name in names.split(",")]


def split_bands(text: str | None) -> tuple[int, ...] | None:
    """Read the numbers of --bands."""
    try:
        return None if text is None else checked_bands(list(map(int, split_names(text))))
    except ValueError:
        raise InputError(f"--bands takes one or three numbers from 1 on, not {text!r}") from None


def split_class_names(text: str, known: list[str]) -> list[str]:
    """Split a list at its commas, but not at those inside the name of a class."""
    parts, names = text.split(","), []
    while parts:
        lengths = range(len(parts), 1, -1)
        length = next((n for n in lengths if ",".join(parts[:n]).strip() in known), 1)
        names.append(",".join(parts[:length]).strip())
        parts = parts[length:]
    return names
