"""Opens the weights that a run starts from."""

import os
import re
from pathlib import Path
from typing import Any

from uavkernels.errors import InputError
from uavkernels.models.catalog import PRESETS, Preset, preset
from uavkernels.models.training.finetuning import transformers_format
from uavkernels.models.training.finetuning.initial_weights import InitialWeights
from uavkernels.models.weights import load_weights, locate
from uavkernels.runtime.card import InferenceSettings


def open_initial_weights(weights: str | os.PathLike[str], model: str | None) -> InitialWeights:
    """With no `model`, the one that suits the weights."""
    path = locate(weights)
    if _names_a_hub_model(path):
        return transformers_format.from_hub(str(path), model)
    if path.is_dir() or (path.name == transformers_format.TENSORS_FILE and _has_config(path)):
        return transformers_format.from_folder(path if path.is_dir() else path.parent, model)
    return _from_our_file(path, model)


def _has_config(file: Path) -> bool:
    return file.with_name(transformers_format.CONFIG_FILE).is_file()


def _names_a_hub_model(path: Path) -> bool:
    """Only owner/name does, and not where that looks like a mistyped path on this machine."""
    is_shaped_so = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", str(path)) is not None
    is_a_file = path.suffix.lower() in (".safetensors", ".onnx", ".pt", ".pth", ".bin")
    return is_shaped_so and not (is_a_file or path.parent.exists() or path.parts[0] == "runs")


def _from_our_file(path: Path, model: str | None) -> InitialWeights:
    """The file decides the network and its input, and the model's name only the recipe."""
    network, saved = load_weights(path)
    if saved.fused:
        raise InputError(f"{path} is fused, and has lost its training parts; give unfused weights")
    stated = network.config.model_dump().items()
    model = model or max(
        PRESETS, key=lambda name: len(stated & PRESETS[name].config.model_dump().items())
    )
    config, recipe, _ = preset(model)
    if config.family != network.config.family:
        raise InputError(f"{path} holds an {network.config.family}, not an {model}")
    recipe = recipe.replace(**_input_options(saved.inference))
    return InitialWeights(
        str(path),
        model,
        Preset(network.config, recipe),
        network.state_dict(),
        saved.classes,
        trained_on=(*saved.trained_on, *saved.also_trained_on),
        inference=saved.inference,
    )


def _input_options(inference: InferenceSettings) -> dict[str, Any]:
    """Those that it came from. Only a grid of scene tiles sets an overlap of its own."""
    if not inference.tiled or inference.tile_overlap == InferenceSettings().tile_overlap:
        return {"size": inference.size, "tiled": inference.tiled}
    tile = round(max(inference.size) / inference.scale)
    grid = {"scene_tile": tile, "scene_overlap": round(inference.tile_overlap * tile)}
    return {"size": inference.size, "tiled": False, **grid}
