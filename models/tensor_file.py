"""Versioned safetensors files with a typed header. Reading one runs no code."""

from collections.abc import Mapping
from pathlib import Path
from typing import ClassVar, TypeVar

import safetensors.torch
from pydantic import ValidationError
from safetensors import SafetensorError, safe_open
from torch import Tensor

from uavkernels.errors import InputError
from uavkernels.files import write_atomically
from uavkernels.settings import Settings, first_problem

VERSION_KEY = "format_version"


class Header(Settings):
    KEY: ClassVar[str]  # Its entry in the file's metadata.
    KIND: ClassVar[str]
    VERSION: ClassVar[int]


AnyHeader = TypeVar("AnyHeader", bound=Header)


def check_version(path: Path, found: object, known: int) -> None:
    if str(found) != str(known):
        raise InputError(
            f"{path} has format version {found}, and this release reads version {known}; "
            "upgrade uavkernels"
        )


def to_metadata(header: Header) -> dict[str, str]:
    return {VERSION_KEY: str(header.VERSION), header.KEY: header.model_dump_json()}


def parse_header(
    path: Path, metadata: Mapping[str, str], kind: type[AnyHeader], container: str
) -> AnyHeader:
    if kind.KEY not in metadata:
        raise InputError(f"{path} is {container} file, but not a uavkernels {kind.KIND} file")
    check_version(path, metadata.get(VERSION_KEY), kind.VERSION)
    try:
        return kind.model_validate_json(metadata[kind.KEY])
    except ValidationError as error:
        raise InputError(f"{path} has a damaged header: {first_problem(error)}") from None


def write_tensors(path: Path, tensors: Mapping[str, Tensor], header: Header) -> None:
    dense = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
    write_atomically(path, safetensors.torch.save(dense, to_metadata(header)))


def read_tensors(path: Path, kind: type[AnyHeader]) -> tuple[dict[str, Tensor], AnyHeader]:
    if not path.is_file():
        raise InputError(f"{path}: there is no such {kind.KIND} file")
    try:
        with safe_open(path, "pt") as file:
            header = parse_header(path, file.metadata() or {}, kind, "a safetensors")
            return {name: file.get_tensor(name) for name in file.keys()}, header  # noqa: SIM118
    except SafetensorError as error:
        raise InputError(f"{path} is cut off, or is not a safetensors file ({error})") from None


def under(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The tensors whose names start with `prefix`, less that prefix."""
    return {name.removeprefix(prefix): t for name, t in tensors.items() if name.startswith(prefix)}
