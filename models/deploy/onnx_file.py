"""An exported model: its metadata, and running it in ONNX Runtime."""

from pathlib import Path
from typing import ClassVar

import torch
from torch import Tensor

from uavkernels.data.dataset import Category
from uavkernels.errors import InputError
from uavkernels.models.deploy.inference import InferenceSettings
from uavkernels.models.networks.structures import Predictions
from uavkernels.models.tensor_file import Header, parse_header

INPUT_NAME = "images"


class OnnxDescription(Header):
    KEY: ClassVar[str] = "uavkernels"
    KIND: ClassVar[str] = "ONNX"
    VERSION: ClassVar[int] = 1

    classes: tuple[Category, ...]
    inference: InferenceSettings
    trained_on: tuple[str, ...] = ()


def is_onnx(path: Path) -> bool:
    return path.suffix.lower() == ".onnx"


class OnnxNetwork:
    def __init__(
        self, path: Path, device: str | torch.device | None = None, content: bytes | None = None
    ) -> None:
        """`content` stands in for a file that is yet to be written."""
        import onnxruntime

        if content is None and not path.is_file():
            raise InputError(f"{path}: there is no such ONNX file")
        if str(device or "cpu").partition(":")[0] != "cpu":
            raise InputError(f"{path} runs on the CPU; for {device}, give the weights file")
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
        # Idle threads that spin would take the cores from decoding and drawing.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        try:
            self._session = onnxruntime.InferenceSession(
                content or path.read_bytes(), options, ["CPUExecutionProvider"]
            )
        except Exception as error:  # Its errors share no narrower base.
            reason = str(error).rpartition(" : ")[2].strip()
            raise InputError(f"{path} is cut off, or is not an ONNX model ({reason})") from None
        metadata = self._session.get_modelmeta().custom_metadata_map
        self.path, self.description = path, parse_header(path, metadata, OnnxDescription, "an ONNX")

    def __call__(self, images: Tensor) -> Predictions:
        outputs = self._session.run(Predictions._fields, {INPUT_NAME: images.contiguous().numpy()})
        return Predictions(*map(torch.from_numpy, outputs))
