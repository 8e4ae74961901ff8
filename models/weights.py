"""The weights file: safetensors, with everything else that prediction needs in its header."""

from pathlib import Path
from typing import Literal, Self

import safetensors.torch
import torch
from pydantic import Field, ValidationError, model_validator
from safetensors import SafetensorError, safe_open
from torch import Tensor

from uavkernels.data.augmentation import InputSize
from uavkernels.data.dataset import Category
from uavkernels.errors import InputError
from uavkernels.files import write_atomically
from uavkernels.models.config import HSFDETRConfig
from uavkernels.models.hsf_detr import HSFDETR
from uavkernels.settings import Settings, first_problem

FORMAT_VERSION = 1
VERSION_KEY, DESCRIPTION_KEY = "format_version", "uavkernels"


class Inference(Settings):
    """How an image becomes the model's input, and the model's output becomes detections."""

    size: InputSize = (640, 640)
    tiled: bool = False  # Else the whole image is stretched to `size`.
    scale: float = Field(default=1.0, gt=0, le=1)  # Applied before tiling.
    tile_overlap: float = Field(default=0.25, ge=0, le=0.75)
    pixels: Literal["upright-rgb"] = "upright-rgb"  # The rule of data.images.to_rgb.
    duplicate_iou: float | None = Field(default=None, gt=0, le=1)  # For models trained one-to-many.
    threshold: float = Field(default=0.5, ge=0, le=1)


class Description(Settings):
    architecture: Literal["hsf-detr"] = "hsf-detr"
    config: HSFDETRConfig
    fused: bool
    classes: tuple[Category, ...]
    inference: Inference

    @model_validator(mode="after")
    def _check_classes(self) -> Self:
        if len(self.classes) != self.config.num_classes:
            raise ValueError(f"{len(self.classes)} names for {self.config.num_classes} classes")
        return self


def save_weights(path: Path, model: HSFDETR, description: Description) -> None:
    tensors = {name: tensor.cpu().contiguous() for name, tensor in model.state_dict().items()}
    header = {VERSION_KEY: str(FORMAT_VERSION), DESCRIPTION_KEY: description.model_dump_json()}
    write_atomically(path, safetensors.torch.save(tensors, header))


def load_weights(path: Path) -> tuple[HSFDETR, Description]:
    if not path.is_file():
        raise InputError(f"{path}: there is no such weights file")
    try:
        with safe_open(path, "pt") as file:
            description = _read_description(path, file.metadata() or {})
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise InputError(f"{path} is cut off, or is not a safetensors file ({error})") from None

    # On the meta device, a config that the tensors do not back allocates nothing.
    with torch.device("meta"):
        _check_tensors(path, tensors, _build(description))
    with torch.random.fork_rng(devices=[]):
        model = _build(description)
    model.load_state_dict(tensors)
    return model.eval(), description


def _build(description: Description) -> HSFDETR:
    model = HSFDETR(description.config)
    return model.fuse() if description.fused else model


def _read_description(path: Path, header: dict[str, str]) -> Description:
    if DESCRIPTION_KEY not in header:
        raise InputError(f"{path} is a safetensors file, but uavkernels did not write it")
    if header.get(VERSION_KEY) != str(FORMAT_VERSION):
        raise InputError(
            f"{path} has format version {header.get(VERSION_KEY)}, and this release reads "
            f"version {FORMAT_VERSION}; upgrade uavkernels"
        )
    try:
        return Description.model_validate_json(header[DESCRIPTION_KEY])
    except ValidationError as error:
        raise InputError(f"{path} has a damaged header: {first_problem(error)}") from None


def _check_tensors(path: Path, tensors: dict[str, Tensor], model: HSFDETR) -> None:
    expected = {name: tensor.shape for name, tensor in model.state_dict().items()}
    found = {name: tensor.shape for name, tensor in tensors.items()}
    for name, _ in sorted(expected.items() ^ found.items()):
        raise InputError(f"{path}: tensor {name} is missing or does not fit the file's config")
    for name, tensor in tensors.items():
        if not tensor.isfinite().all():
            raise InputError(f"{path}: tensor {name} holds NaN or infinite values")
