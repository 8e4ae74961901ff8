"""The weights file: a model's tensors, with its model card."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated

import torch
from pydantic import Field, TypeAdapter, ValidationError
from torch import Tensor

from uavkernels.data.dataset import Category
from uavkernels.errors import InputError
from uavkernels.models.networks.base import DetectionModel
from uavkernels.models.networks.building import build_model
from uavkernels.models.networks.config import WINDOW, ModelConfig
from uavkernels.models.tensor_file import read_tensors, write_tensors
from uavkernels.released import implied_by_backbone
from uavkernels.runtime.card import InferenceSettings, ModelCard
from uavkernels.runtime.header import explain
from uavkernels.runtime.onnx_runner import is_onnx

STARTER = "starter"
# What each set of bundled weights is for. Its file is NAME.safetensors, beside this one.
BUNDLED = {
    STARTER: "Drones, birds and aircraft in sky and clutter.",
    "aerial-thermal": "People, cars and bicycles in thermal pictures from above.",
}
WEIGHTS_FILE = "best.safetensors"  # In a run's folder.
DUPLICATE_IOU = 0.55
OBJECT_SHARE = 2 / 3  # Of a training crop's side: the largest object that a local model knows.

_CONFIG: TypeAdapter[ModelConfig] = TypeAdapter(
    Annotated[ModelConfig, Field(discriminator="family")]
)


def locate(weights: str | os.PathLike[str]) -> Path:
    """Return the file that a bundled name or a run's folder stands for, and any other as it is."""
    if isinstance(weights, str) and weights in BUNDLED:
        return Path(__file__).with_name(f"{weights}.safetensors")
    in_run = Path(weights, WEIGHTS_FILE)
    return in_run if in_run.is_file() else Path(weights)


def bundled_names() -> str:
    """Return the end of an error about a name, which lists the names of the bundled weights."""
    return f"the bundled weights are named {', '.join(BUNDLED)}"


def inference_for(config: ModelConfig, given: InferenceSettings | None = None) -> InferenceSettings:
    """Return the settings, with what suits a model in place of each field that they do not state.

    A model proposes each object several times if it learns with several matches for each, or if it
    is local, as its queries then know nothing of each other. A local model gets fitted tiles,
    unless the settings state a size to stretch pictures to.
    """
    settings = given or InferenceSettings()
    stated = settings.model_fields_set
    suited: dict[str, object] = {}
    if config.matches_per_object > 1 or config.local:
        suited["duplicate_iou"] = DUPLICATE_IOU
    if config.local and (settings.tiled or not stated & {"size", "tiled"}):
        crop = min(settings.size) if "size" in stated else WINDOW
        object_side = round(OBJECT_SHARE * crop)
        suited |= {"size": WINDOW, "tiled": True, "any_size": True, "object_side": object_side}
    changes = {name: value for name, value in suited.items() if name not in stated}
    return settings.replace(**changes) if changes else settings


def describe(
    model: DetectionModel,
    classes: Sequence[Category],
    inference: InferenceSettings,
    trained_on: Sequence[str] = (),
    also_trained_on: Sequence[str] = (),
) -> ModelCard:
    """Return the card of a model as it is stored, which is without its training-only branches."""
    if len(classes) != model.config.num_classes:
        raise InputError(f"{len(classes)} class names for {model.config.num_classes} classes")
    return ModelCard(
        config=model.deployable().config.model_dump(mode="json"),
        fused=model.fused,
        classes=tuple(classes),
        inference=inference,
        trained_on=tuple(trained_on),
        also_trained_on=tuple(also_trained_on),
    )


def save_weights(
    path: Path,
    model: DetectionModel,
    classes: Sequence[Category],
    inference: InferenceSettings,
    trained_on: Sequence[str] = (),
    also_trained_on: Sequence[str] = (),
) -> None:
    """Write a model and its card, whole or not at all."""
    card = describe(model, classes, inference, trained_on, also_trained_on)
    write_tensors(path, model.deployable().state_dict(), card)


def load_weights(path: Path) -> tuple[DetectionModel, ModelCard]:
    """Return a weights file's model, on the CPU and in evaluation mode, and its card."""
    if path.is_dir():
        raise InputError(f"{path} is a folder, but no run's: it holds no {WEIGHTS_FILE}")
    if is_onnx(path):
        raise InputError(f"{path} can only predict; give the weights that it was exported from")
    if len(path.parts) == 1 and not path.exists():
        raise InputError(f"{path}: there is no such weights file; {bundled_names()}")
    tensors, card = read_tensors(path, ModelCard)
    stored = card.config or {}
    try:
        config = _CONFIG.validate_python(implied_by_backbone(stored) | stored)
    except ValidationError as error:
        raise explain(path, error) from None
    if len(card.classes) != config.num_classes:
        raise InputError(
            f"{path} has a damaged header: {len(card.classes)} names for "
            f"{config.num_classes} classes"
        )
    try:
        _check_shapes(tensors, build_outline(config, card.fused))
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    check_finite(path, tensors)
    with torch.random.fork_rng(devices=[]):
        model = _build(config, card.fused)
    model.load_state_dict(tensors)
    return model.eval(), card


def build_outline(config: ModelConfig, fused: bool) -> DetectionModel:
    """Return the network that loading would build, on the meta device, where it takes no memory."""
    with torch.random.fork_rng(devices=[]), torch.device("meta"):
        return _build(config, fused)


def _build(config: ModelConfig, fused: bool) -> DetectionModel:
    model = build_model(config)
    return model.fuse() if fused else model


def misfit_tensor(tensors: Mapping[str, Tensor], model: DetectionModel) -> str | None:
    """Return the name of a tensor that only one side has, or that has another shape there."""
    expected = {name: tensor.shape for name, tensor in model.state_dict().items()}
    found = {name: tensor.shape for name, tensor in tensors.items()}
    return min((name for name, _ in expected.items() ^ found.items()), default=None)


def _check_shapes(tensors: Mapping[str, Tensor], model: DetectionModel) -> None:
    if (name := misfit_tensor(tensors, model)) is not None:
        raise InputError(f"tensor {name} is missing or does not fit the file's config")


def check_finite(source: object, tensors: Mapping[str, Tensor]) -> None:
    """Refuse tensors that hold NaN or infinite values, naming their source."""
    for name, tensor in tensors.items():
        if not tensor.isfinite().all():
            raise InputError(f"{source}: tensor {name} holds NaN or infinite values")
