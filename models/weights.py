"""The weights file: a model's tensors, with everything else that prediction needs."""

import os
from pathlib import Path
from typing import ClassVar, Self

import torch
from pydantic import Field, model_validator
from torch import Tensor

from uavkernels.data.dataset import Category
from uavkernels.errors import InputError
from uavkernels.models.catalog import build_model
from uavkernels.models.deploy.inference import InferenceSettings
from uavkernels.models.networks.base import DetectionModel
from uavkernels.models.networks.config import ModelConfig
from uavkernels.models.tensor_file import Header, read_tensors, write_tensors

STARTER = "starter"
_STARTER_FILE = Path(__file__).with_name("starter.safetensors")


def locate(weights: str | os.PathLike[str]) -> Path:
    """The file that a user's name for weights stands for."""
    return _STARTER_FILE if weights == STARTER else Path(weights)


class Description(Header):
    KEY: ClassVar[str] = "uavkernels"
    KIND: ClassVar[str] = "weights"
    VERSION: ClassVar[int] = 1

    config: ModelConfig = Field(discriminator="family")
    fused: bool
    classes: tuple[Category, ...]
    inference: InferenceSettings
    trained_on: tuple[str, ...] = ()  # As in data.division, where the set was divided.

    @model_validator(mode="after")
    def _check_classes(self) -> Self:
        if len(self.classes) != self.config.num_classes:
            raise ValueError(f"{len(self.classes)} names for {self.config.num_classes} classes")
        return self


def save_weights(
    path: Path,
    model: DetectionModel,
    classes: tuple[Category, ...],
    inference: InferenceSettings,
    trained_on: tuple[str, ...],
) -> None:
    model = model.deployable()
    header = Description(
        config=model.config,
        fused=model.fused,
        classes=classes,
        inference=inference,
        trained_on=trained_on,
    )
    write_tensors(path, model.state_dict(), header)


def load_weights(path: Path) -> tuple[DetectionModel, Description]:
    tensors, description = read_tensors(path, Description)
    with torch.random.fork_rng(devices=[]):
        # On the meta device, a config that the tensors do not back allocates nothing.
        with torch.device("meta"):
            _check_tensors(path, tensors, _build(path, description))
        model = _build(path, description)
    model.load_state_dict(tensors)
    return model.eval(), description


def _build(path: Path, description: Description) -> DetectionModel:
    try:
        model = build_model(description.config)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    return model.fuse() if description.fused else model


def _check_tensors(path: Path, tensors: dict[str, Tensor], model: DetectionModel) -> None:
    expected = {name: tensor.shape for name, tensor in model.state_dict().items()}
    found = {name: tensor.shape for name, tensor in tensors.items()}
    for name, _ in sorted(expected.items() ^ found.items()):
        raise InputError(f"{path}: tensor {name} is missing or does not fit the file's config")
    check_finite(path, tensors)


def check_finite(path: Path, tensors: dict[str, Tensor]) -> None:
    for name, tensor in tensors.items():
        if not tensor.isfinite().all():
            raise InputError(f"{path}: tensor {name} holds NaN or infinite values")
