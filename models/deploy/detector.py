"""A detector that holds its PyTorch model, so that it can also be saved and looked into."""

import copy
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Self

import torch
from PIL import Image

from uavkernels import runtime
from uavkernels.data.dataset import Category
from uavkernels.data.frames import Frame, ImageFrame
from uavkernels.data.sources import Source, is_single_image, read_frames
from uavkernels.errors import InputError
from uavkernels.models.deploy.alterations import find_alteration, fuses_to
from uavkernels.models.deploy.devices import choose_device
from uavkernels.models.deploy.heatmap import draw_heatmap
from uavkernels.models.deploy.plan.runner import PlanRunner, why_no_plan
from uavkernels.models.deploy.torch_runner import TorchRunner
from uavkernels.models.networks.base import DetectionModel
from uavkernels.models.weights import (
    STARTER,
    check_finite,
    describe,
    inference_for,
    load_weights,
    locate,
    save_weights,
)
from uavkernels.runtime.card import InferenceSettings, ModelCard
from uavkernels.runtime.onnx_runner import is_onnx
from uavkernels.runtime.runner import Runner, RunnerOptions, choose_runner

# The runners of fused PyTorch models, fastest first.
RUNNERS: dict[str, Callable[[DetectionModel, ModelCard, RunnerOptions], Runner]] = {
    "plan": PlanRunner,
    "torch": TorchRunner,
}


class Detector(runtime.Detector):
    """Finds objects with a fused copy of a PyTorch model. `Detector.load` makes one from a file.

    Args:
        model: The network, on the device where it is to run. It is left as it is.
        classes: A name, or an id and a name, for each of its classes.
        inference: The input size, tiling and threshold. By default a `local` model gets tiles
            that are fitted to the picture, and any other gets it stretched to 640x640. Unless it
            states a `duplicate_iou`, the model's config decides that.
        runner: What runs the network, "plan" or "torch". By default it is the fastest that can.
        precision: "float32", "bfloat16" or "float16". By default it is the model's own.
        cuda_graph: Whether a GPU replays the network for shapes that recur. By default it does.
        compile: Whether the network runs through `torch.compile`, in the "torch" runner.
        batch_size: The images or tiles in a batch. By default it suits the device.
        trained_on: Digests of the images that `evaluate` is to leave out.
        also_trained_on: Digests of its other training images, which fine-tuning never holds out.
    """

    # The model as it was given, and its fused copy. A detector from an ONNX file has neither.
    _networks: tuple[DetectionModel, DetectionModel] | None = None

    def __init__(
        self,
        model: DetectionModel,
        classes: Sequence[str | Category],
        inference: InferenceSettings | None = None,
        *,
        runner: str | None = None,
        precision: str | None = None,
        cuda_graph: bool | None = None,
        compile: bool = False,
        batch_size: int | None = None,
        trained_on: Sequence[str] = (),
        also_trained_on: Sequence[str] = (),
    ) -> None:
        if runner is None and (compile or why_no_plan(model, precision) is not None):
            runner = "torch"
        make_runner = choose_runner(RUNNERS, runner, "a PyTorch model")
        if isinstance(classes, Mapping):
            raise InputError("classes must list the names in the model's order, and not be a dict")
        categories = [
            Category(index, item) if isinstance(item, str) else item
            for index, item in enumerate(classes)
        ]
        card = describe(
            model, categories, inference_for(model.config, inference), trained_on, also_trained_on
        )
        fused = _fused_copy(model)
        options = RunnerOptions(None, precision, cuda_graph is not False, compile)
        super().__init__(make_runner(fused, card, options), batch_size=batch_size)
        self._networks = model, fused

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str] = STARTER,
        device: str | torch.device | None = None,
        *,
        runner: str | None = None,
        precision: str | None = None,
        cuda_graph: bool | None = None,
        compile: bool = False,
        batch_size: int | None = None,
        scale: float | None = None,
        tile: int | None = None,
    ) -> Self:
        """Open a trained model.

        Args:
            path: A weights file, a run's folder, an exported ONNX file, or the name of bundled
                weights, which `uavkernels models` lists.
            device: Where it runs. By default that is a CUDA GPU if there is one, else the CPU.
                An ONNX file runs on the CPU, unless this is "cuda" or "tensorrt".
            runner: "plan" or "torch" for weights, or "onnxruntime" for ONNX. By default it is the
                fastest, which for float32 on a CPU is "plan".
            precision: "float32", which is the default, or for weights "bfloat16" or "float16".
            cuda_graph: Whether a GPU replays the network for shapes that recur. By default it
                does, unless the file is ONNX.
            compile: Whether weights run through `torch.compile`, in the "torch" runner.
            batch_size: The images or tiles in a batch.
            scale: The factor by which pictures are scaled for the finest pass, up to 4. By default
                it is the one that the model was trained with.
            tile: The side of the finest pass's square tiles, for a model that would fit them.

        Returns:
            A detector with the classes and settings that the file holds.
        """
        file = locate(path)
        if is_onnx(file):
            if compile:
                raise InputError(f"compiling needs the weights that {file} was exported from")
            return super().load(
                file,
                None if device is None else str(device),
                runner=runner,
                precision=precision,
                cuda_graph=bool(cuda_graph),
                batch_size=batch_size,
                scale=scale,
                tile=tile,
            )
        model, card = load_weights(file)
        return cls(
            model.to(choose_device(device)),
            card.classes,
            card.inference.with_scan(scale, tile),
            runner=runner,
            precision=precision,
            cuda_graph=cuda_graph,
            compile=compile,
            batch_size=batch_size,
            trained_on=card.trained_on,
            also_trained_on=card.also_trained_on,
        )

    @property
    def model(self) -> DetectionModel:
        """Return the PyTorch model. To use changes to it, make a new Detector of it."""
        return self._networks_for("a PyTorch model")[0]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a weights file that predicts what this detector predicts.

        Args:
            path: The file. One that exists is replaced only once the new one is whole.

        Raises:
            InputError: The model has changed since the detector was made, or has modules that
                its config does not build, so the file would predict something else.
        """
        model, _ = self._networks_for("saving")
        if is_onnx(path):
            raise InputError(f"{path} was not written: save writes weights, and export writes ONNX")
        if (alteration := find_alteration(model)) is not None:
            raise InputError(
                f"{path} was not written, as it would load as another network: {alteration}"
            )
        check_finite(f"{path} was not written", model.deployable().state_dict())
        self.check_unchanged()
        seen = self.trained_on, self.runner.card.also_trained_on
        save_weights(Path(path), model, self.classes, self.inference, *seen)

    def heatmap(self, image: Source) -> Image.Image | list[Image.Image]:
        """Colour a picture by where the model looks.

        Args:
            image: Whatever `predict` takes.

        Returns:
            An RGB picture for a single image, and a list of them for a video, folder, batch,
            list or iterator.
        """
        pictures = [self.heatmap_of(frame) for frame in read_frames(image)]
        return pictures[0] if is_single_image(image) else pictures

    def heatmap_of(self, frame: Frame) -> Image.Image:
        """Colour one frame by where the model looks.

        Args:
            frame: The frame.

        Returns:
            An RGB picture of the frame's size.
        """
        whole = ImageFrame(frame.read())  # A raster over the limit is refused before the work.
        return draw_heatmap(self.fused_model("a heatmap"), whole, self.inference)

    def fused_model(self, purpose: str) -> DetectionModel:
        """Give the network that predicts, which must not be changed.

        Args:
            purpose: What it is needed for, which the error for an ONNX file names.

        Returns:
            The fused copy of the model.
        """
        return self._networks_for(purpose)[1]

    def check_unchanged(self) -> None:
        """Refuse a model that no longer is the one that this detector predicts with."""
        if not fuses_to(*self._networks_for("this")):
            raise InputError(
                "the model was changed after this detector was made, and the detector predicts "
                "as before; to keep the change, use "
                "Detector(detector.model, detector.classes, detector.inference)"
            )

    def _networks_for(self, purpose: str) -> tuple[DetectionModel, DetectionModel]:
        if self._networks is None:
            raise InputError(f"{purpose} needs the weights that the ONNX file was exported from")
        return self._networks


def _fused_copy(model: DetectionModel) -> DetectionModel:
    try:
        return copy.deepcopy(model.deployable()).fuse()
    except (AssertionError, AttributeError, TypeError) as error:
        # Folding counts on the modules that the config builds.
        if (alteration := find_alteration(model)) is None:
            raise
        raise InputError(f"the model cannot be fused: {alteration}") from error
