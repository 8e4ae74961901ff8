"""Safetensors files with a versioned header. Reading one runs no code."""

from collections.abc import Mapping
from pathlib import Path
from typing import TypeVar

import safetensors.torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from uavkernels.errors import InputError
from uavkernels.files import write_atomically
from uavkernels.runtime.header import Header

AnyHeader = TypeVar("AnyHeader", bound=Header)


def write_tensors(path: Path, tensors: Mapping[str, Tensor], header: Header) -> None:
    """Write a file whole or not at all."""
    dense = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
    write_atomically(path, safetensors.torch.save(dense, header.to_metadata()))


def read_tensors(path: Path, kind: type[AnyHeader]) -> tuple[dict[str, Tensor], AnyHeader]:
    """Return a file's tensors by name, and its header, which must be of this kind."""
    if not path.is_file():
        raise InputError(f"{path}: there is no such {kind.KIND} file")
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            if kind.KEY not in metadata:
                raise InputError(
                    f"{path} is a safetensors file, but not a uavkernels {kind.KIND} file"
                )
            header = kind.from_metadata(path, metadata)
            return {name: file.get_tensor(name) for name in file.keys()}, header  # noqa: SIM118
    except SafetensorError as error:
        raise InputError(f"{path} is cut off, or is not a safetensors file ({error})") from None


def under(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the tensors whose names start with `prefix`, less that prefix."""
    return {name.removeprefix(prefix): t for name, t in tensors.items() if name.startswith(prefix)}
