"""Runs an exported model in ONNX Runtime."""

import os
from pathlib import Path

import numpy as np

from uavkernels.errors import InputError
from uavkernels.runtime.card import ModelCard
from uavkernels.runtime.passes import LEAST_SIDE, SIDE_STEP
from uavkernels.runtime.runner import Outputs, Runner, RunnerOptions

INPUT_NAME = "images"


def is_onnx(path: str | os.PathLike[str]) -> bool:
    """Return whether a file is read as ONNX, which its name decides."""
    return Path(path).suffix.lower() == ".onnx"


class OnnxRunner(Runner):
    """Runs an ONNX file that `export` wrote, in float32 on the CPU."""

    def __init__(self, path: Path, options: RunnerOptions, content: bytes | None = None) -> None:
        """Open the file at `path`, or the `content` that is yet to be written there."""
        import onnxruntime

        if content is None and not path.is_file():
            raise InputError(f"{path}: there is no such ONNX file")
        if (options.device or "cpu").partition(":")[0] != "cpu":
            raise InputError(f"{path} runs on the CPU; for {options.device}, give the weights file")
        if options.precision not in (None, "float32") or options.cuda_graph:
            raise InputError(f"{path} runs as it was exported: in float32, with no replay")
        session = onnxruntime.SessionOptions()
        session.log_severity_level = 4
        # Users limit PyTorch's threads with this variable, so it limits these too.
        if (threads := os.environ.get("OMP_NUM_THREADS", "")).isdecimal():
            session.intra_op_num_threads = int(threads)
        # Idle threads that spin would take the cores from decoding and drawing.
        session.add_session_config_entry("session.force_spinning_stop", "1")
        try:
            self._session = onnxruntime.InferenceSession(
                content or path.read_bytes(), session, ["CPUExecutionProvider"]
            )
        except Exception as error:  # Its errors share no narrower base.
            reason = str(error).rpartition(" : ")[2].strip()
            raise InputError(f"{path} is cut off, or is not an ONNX model ({reason})") from None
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
