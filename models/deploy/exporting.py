"""Writes a detector as ONNX, having checked that ONNX Runtime gives the same output."""

import copy
import json
import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from uavkernels.data.synthetic import draw_scene
from uavkernels.errors import DriftError, InputError
from uavkernels.files import write_atomically
from uavkernels.models.deploy.detector import Detector
from uavkernels.models.deploy.torch_runner import TorchRunner
from uavkernels.models.networks.base import DetectionModel
from uavkernels.models.networks.structures import Predictions
from uavkernels.models.weights import load_weights, locate
from uavkernels.runtime.card import InferenceSettings, ModelCard
from uavkernels.runtime.onnx_runner import INPUT_NAME, OnnxRunner, is_onnx
from uavkernels.runtime.passes import LEAST_SIDE, SIDE_STEP
from uavkernels.runtime.runner import Outputs, Runner, RunnerOptions

OPSET = 18
MOST_DRIFT = 1e-3  # Of a score, or of a box's normalised numbers.
CHECKED_BATCHES = (1, 3)
CHECKED_SIZES = ((512, 640), (192, 288))  # One for each batch, if the file takes any size.
TRACED_SIZE = (416, 608)  # Its sides differ, and hold several windows and a part of one.
TRIES = 3


@dataclass(frozen=True)
class Export:
    """Describes a finished export.

    Attributes:
        path: The ONNX file.
        drift: The largest difference from PyTorch, in a score or a box, that the check saw.
    """

    path: Path
    drift: float


def export(weights: str | os.PathLike[str] | Detector, out: str | os.PathLike[str]) -> Export:
    """Write a detector as ONNX, for batches of any length.

    The inputs have the trained size, or for a model with fitted tiles any size.

    Args:
        weights: A weights file, a run's folder, a bundled name, or a Detector.
        out: The file to write, whose name ends in .onnx.

    Returns:
        The file, and how far ONNX Runtime's outputs lie from PyTorch's.

    Raises:
        DriftError: They differ by more than 0.001. Nothing is written then.
    """
    path = Path(out)
    if not is_onnx(path):
        raise InputError(f"{path} must end in .onnx")
    model, card = _fused_model(weights)
    model.to("cpu", torch.float32)
    if (tile := card.inference.tile) is not None:  # That is the way to ask for fixed sides.
        card = card.replace(inference=card.inference.replace(size=tile, any_size=False, tile=None))
    if card.inference.any_size and not model.config.local:
        raise InputError(f"{path} was not written: only a local model can be exported for any_size")
    program = _trace(model.requires_grad_(False), card.inference)
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # They hold stack traces, with this machine's paths.
    program.model.metadata_props.update(_metadata(card))
    content = program.model_proto.SerializeToString()

    ours = TorchRunner(model, card, RunnerOptions())
    theirs = OnnxRunner(path, RunnerOptions(), content)
    sizes = CHECKED_SIZES if card.inference.any_size else [card.inference.size] * 2
    drift = max(map(partial(_drift, ours, theirs), CHECKED_BATCHES, sizes))
    if not drift <= MOST_DRIFT:
        raise DriftError(
            f"ONNX Runtime differs from PyTorch by {drift:.2g}, over the limit of {MOST_DRIFT:g}; "
            f"{path} was not written"
        )
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, content)
    return Export(path, drift)


class _Unpadded(nn.Module):
    """Runs a network on images whose sides need no padding, so that a trace leaves them free."""

    def __init__(self, model: DetectionModel) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> Predictions:
        maps = self.model.encode(images.contiguous(memory_format=torch.channels_last))
        return self.model.decode(maps, torch.ones(2))


def _trace(model: DetectionModel, settings: InferenceSettings) -> "torch.onnx.ONNXProgram":
    """Return the network's graph, whose batch is free, and with `any_size` its sides too."""
    network: nn.Module = model
    size = settings.size
    free: dict[int, object] = {0: "batch"}
    if settings.any_size:
        network, size = _Unpadded(model).eval(), TRACED_SIZE
        for axis, name in ((2, "rows"), (3, "columns")):
            free[axis] = SIDE_STEP * torch.export.Dim(name, min=LEAST_SIDE // SIDE_STEP)
    with _quietly():
        program = torch.onnx.export(
            network,
            (torch.zeros(2, 3, *size),),  # Tracing would fix a batch of 1.
            input_names=[INPUT_NAME],
            output_names=list(Outputs._fields),
            opset_version=OPSET,
            dynamic_shapes=(free,),
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    return program


def _fused_model(weights: str | os.PathLike[str] | Detector) -> tuple[DetectionModel, ModelCard]:
    """Return a fused network that nobody else holds, and its card."""
    if isinstance(weights, Detector):
        fused = weights.fused_model("export")
        weights.check_unchanged()
        return copy.deepcopy(fused), weights.runner.card
    model, card = load_weights(locate(weights))
    return model.fuse(), card


@contextmanager
def _quietly() -> Iterator[None]:
    """Silence the exporter's reports on its own insides, which no user can act on."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)


def _metadata(card: ModelCard) -> dict[str, str]:
    """Return the model card's entries, and the same in words for other programs."""
    inference = card.inference
    height, width = inference.size
    tiles = f"{width}x{height} tiles"
    if inference.any_size:
        tiles = f"tiles whose sides are multiples of {SIDE_STEP}, from {LEAST_SIDE} on"
    fitted = (
        f"scaled by {inference.scale:g} and cut into {tiles}"
        if inference.tiled
        else f"stretched to {width}x{height}"
    )
    return card.to_metadata(exclude={"config", "fused"}) | {
        "class_names": json.dumps([category.name for category in card.classes]),
        "preprocessing": f"upright RGB, {fitted}, over 255, as float32 (batch, 3, height, width)",
        "postprocessing": "score = sigmoid(logits); boxes are cx, cy, w, h as shares of the input",
    }


def _drift(ours: Runner, theirs: Runner, batch: int, size: tuple[int, int]) -> float:
    """Return the largest difference between two runners, on synthetic scenes.

    Rounding may choose another of two equally good queries, so a few scenes are tried. A fault
    would show in all of them. Each place in the batch must agree in one.
    """
    random, least = np.random.default_rng(batch), torch.full((batch,), torch.inf)
    for _ in range(TRIES):
        pixels = np.stack([np.asarray(draw_scene(size[::-1], random)[0]) for _ in range(batch)])
        expected, found = _scores_and_boxes(ours(pixels)), _scores_and_boxes(theirs(pixels))
        # Equally good queries may also come in another order.
        distances = torch.cdist(expected, found, p=torch.inf)
        worst = torch.maximum(distances.amin(1), distances.amin(2)).amax(1)
        least = least.fmin(worst.where(found.isfinite().all(2).all(1), torch.inf))
        if least.max() <= MOST_DRIFT:
            break
    return float(least.max())


def _scores_and_boxes(outputs: Outputs) -> torch.Tensor:
    logits, boxes = map(torch.from_numpy, outputs)
    return torch.cat([logits.sigmoid(), boxes], dim=-1)
