"""Writes a detector as ONNX, having checked that ONNX Runtime gives the same output."""

import copy
import json
import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from uavkernels.data.synthetic import draw_scene
from uavkernels.errors import DriftError, InputError
from uavkernels.files import write_atomically
from uavkernels.models.deploy.detector import Detector
from uavkernels.models.deploy.inference import to_inputs
from uavkernels.models.deploy.onnx_file import INPUT_NAME, OnnxDescription, OnnxNetwork, is_onnx
from uavkernels.models.networks.structures import Predictions
from uavkernels.models.tensor_file import to_metadata

OPSET = 18
MOST_DRIFT = 1e-3  # Of a score, or of a box's normalised numbers.
CHECKED_BATCHES = (1, 3)
TRIES = 3


@dataclass(frozen=True)
class Export:
    path: Path
    drift: float  # The largest difference from PyTorch that the check saw.


def export(weights: str | os.PathLike[str] | Detector, out: str | os.PathLike[str]) -> Export:
    """For any batch of inputs of the trained size. If the outputs drift, nothing is written."""
    path = Path(out)
    if not is_onnx(path):
        raise InputError(f"{path} must end in .onnx")
    source = weights if isinstance(weights, Detector) else Detector.load(weights, "cpu")
    model = copy.deepcopy(source.pytorch_model("export").deployable()).to("cpu", torch.float32)
    detector = Detector(model.fuse(), source.classes, source.inference)
    with _quietly():
        program = torch.onnx.export(
            model.requires_grad_(False),
            (torch.zeros(2, 3, *source.inference.size),),  # Tracing would fix a batch of 1.
            input_names=[INPUT_NAME],
            output_names=list(Predictions._fields),
            opset_version=OPSET,
            dynamic_shapes=({0: "batch"},),
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # They hold stack traces, with this machine's paths.
    program.model.metadata_props.update(_metadata(source))
    content = program.model_proto.SerializeToString()

    network = OnnxNetwork(path, content=content)
    drift = max(_drift(detector, network, batch) for batch in CHECKED_BATCHES)
    if not drift <= MOST_DRIFT:
        raise DriftError(
            f"ONNX Runtime differs from PyTorch by {drift:.2g}, over the limit of {MOST_DRIFT:g}; "
            f"{path} was not written"
        )
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, content)
    return Export(path, drift)


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporter reports on its own insides, which no user can act on."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)


def _metadata(detector: Detector) -> dict[str, str]:
    """Our own header, and the same in words for other programs."""
    inference = detector.inference
    height, width = inference.size
    fitted = (
        f"scaled by {inference.scale:g} and cut into {width}x{height} tiles"
        if inference.tiled
        else f"stretched to {width}x{height}"
    )
    return to_metadata(
        OnnxDescription(
            classes=detector.classes, inference=inference, trained_on=detector.trained_on
        )
    ) | {
        "class_names": json.dumps(detector.class_names),
        "preprocessing": f"upright RGB, {fitted}, over 255, as float32 (batch, 3, height, width)",
        "postprocessing": "score = sigmoid(logits); boxes are cx, cy, w, h as shares of the input",
    }


@torch.no_grad()
def _drift(detector: Detector, network: OnnxNetwork, batch: int) -> float:
    """Rounding may choose another of two equally good queries, so a few scenes are tried.

    A fault would show in all of them. Each place in the batch must agree in one.
    """
    random, least = np.random.default_rng(batch), torch.full((batch,), torch.inf)
    for _ in range(TRIES):
        scenes = [draw_scene(detector.inference.size[::-1], random)[0] for _ in range(batch)]
        inputs = to_inputs(list(map(np.asarray, scenes)))
        ours, theirs = (
            torch.cat([logits.sigmoid(), boxes], dim=-1)
            for logits, boxes in (detector.run(inputs), network(inputs))
        )
        # Equally good queries may also come in another order.
        distances = torch.cdist(ours, theirs, p=torch.inf)
        worst = torch.maximum(distances.amin(1), distances.amin(2)).amax(1)
        least = least.fmin(worst.where(theirs.isfinite().all(2).all(1), torch.inf))
        if least.max() <= MOST_DRIFT:
            break
    return float(least.max())
