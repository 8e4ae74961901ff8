"""Runs an exported model in ONNX Runtime."""

import os
import re
from pathlib import Path
from typing import Any

import numpy as np

from uavkernels.errors import InputError
from uavkernels.runtime.card import ModelCard
from uavkernels.runtime.passes import LEAST_SIDE, SIDE_STEP
from uavkernels.runtime.runner import Outputs, Runner, RunnerOptions

INPUT_NAME = "images"
CPU, CUDA, TENSORRT = (f"{name}ExecutionProvider" for name in ("CPU", "CUDA", "Tensorrt"))
GPU_PIXELS = 2**21  # ONNX Runtime does not tell the GPU's memory, so this suits a small one.


def is_onnx(path: str | os.PathLike[str]) -> bool:
    """Return whether a file is read as ONNX, which its name decides."""
    return Path(path).suffix.lower() == ".onnx"


def _gpu_providers(path: Path, device: str, installed: list[str]) -> list[tuple[str, Any]]:
    """Return the providers that a device asks for, with their options. The CPU asks for none."""
    if device.partition(":")[0] == "cpu":
        return []
    match = re.fullmatch(r"(cuda|tensorrt)(?::([0-9]{1,3}))?", device)
    if match is None:
        raise InputError(f"{path} runs on cpu, cuda, cuda:N, tensorrt or tensorrt:N, not {device}")
    # CUDA takes the nodes that TensorRT leaves.
    names = [CUDA] if match[1] == "cuda" else [TENSORRT, CUDA]
    if names[0] not in installed:
        raise InputError(
            f"{path} cannot run on {device}, as this ONNX Runtime has no {names[0]}; "
            "install onnxruntime-gpu in its place, or give the weights file"
        )
    return [(name, {"device_id": int(match[2] or 0)}) for name in names if name in installed]


class OnnxRunner(Runner):
    """Runs an ONNX file that `export` wrote, in float32. It takes a GPU only if it is asked to."""

    def __init__(self, path: Path, options: RunnerOptions, content: bytes | None = None) -> None:
        """Open the file at `path`, or the `content` that is yet to be written there."""
        import onnxruntime

        if content is None and not path.is_file():
            raise InputError(f"{path}: there is no such ONNX file")
        device = options.device or "cpu"
        providers = _gpu_providers(path, device, onnxruntime.get_available_providers())
        if options.precision not in (None, "float32") or options.cuda_graph:
            raise InputError(f"{path} runs as it was exported: in float32, with no replay")
        session = onnxruntime.SessionOptions()
        session.log_severity_level = 4
        # Users limit PyTorch's threads with this variable, so it limits these too.
        if (threads := os.environ.get("OMP_NUM_THREADS", "")).isdecimal():
            session.intra_op_num_threads = int(threads)
        # Idle threads that spin would take the cores from decoding and drawing.
        session.add_session_config_entry("session.force_spinning_stop", "1")
        if providers:
            onnxruntime.preload_dlls()  # It finds the CUDA libraries that pip has installed.
            self.gpu_pixels = GPU_PIXELS
        try:
            self._session = onnxruntime.InferenceSession(
                content or path.read_bytes(), session, [*providers, CPU], enable_fallback=0
            )
        except Exception as error:  # Its errors share no narrower base.
            reason = str(error).rpartition(" : ")[2].strip()
            if providers:
                raise InputError(f"{path} cannot be opened on {device} ({reason})") from None
            raise InputError(f"{path} is cut off, or is not an ONNX model ({reason})") from None
        # It passes over a provider whose libraries are missing, and would run on the CPU.
        if providers and providers[0][0] not in self._session.get_providers():
            raise InputError(
                f"{path} cannot run on {device}, as ONNX Runtime could not start its "
                f"{providers[0][0]}; install the NVIDIA libraries that it was built for"
            )
        metadata = self._session.get_modelmeta().custom_metadata_map
        if ModelCard.KEY not in metadata:
            raise InputError(f"{path} is an ONNX file, but not a uavkernels ONNX file")
        self.card = ModelCard.from_metadata(path, metadata)
        self._path, self._takes_any_size = path, self.card.inference.any_size
        self._check_shapes(path)

    def _check_shapes(self, path: Path) -> None:
        """Refuse a graph that another tool has changed, so that its card no longer fits."""
        ends = [*self._session.get_inputs(), *self._session.get_outputs()]
        shapes = {end.name: end.shape for end in ends}
        # A free side has a name in place of its length.
        taken = [n if isinstance(n, int) else None for n in shapes.get(INPUT_NAME, [])[1:]]
        sides = (None, None) if self.card.inference.any_size else self.card.inference.size
        if not (
            taken == [3, *sides]
            and shapes.get("logits", [])[2:] == [len(self.card.classes)]
            and shapes.get("boxes", [])[2:] == [4]
        ):
            raise InputError(f"{path}: its inputs and outputs, {shapes}, do not fit its metadata")

    def run(self, pixels: np.ndarray) -> Outputs:
        count, height, width, _ = pixels.shape
        padded = height, width
        if self._takes_any_size:  # Such a graph leaves the network's own padding to us.
            padded = height + -height % SIDE_STEP, width + -width % SIDE_STEP
            if min(padded) < LEAST_SIDE:
                raise InputError(
                    f"{self._path} takes tiles from {LEAST_SIDE}x{LEAST_SIDE} on, not "
                    f"{width}x{height}; for smaller ones, give the weights file"
                )
        images = np.zeros((count, 3, *padded), np.float32)
        np.divide(pixels.transpose(0, 3, 1, 2), np.float32(255), out=images[..., :height, :width])
        logits, boxes = self._session.run(Outputs._fields, {INPUT_NAME: images})
        return Outputs(logits, boxes * np.array([padded[1] / width, padded[0] / height] * 2, "f4"))
