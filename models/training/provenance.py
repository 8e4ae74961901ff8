"""Notes what a run was made from, for its `run.json`. No weights file holds any of it."""

import hashlib
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import uavkernels
from uavkernels.data.dataset import Split
from uavkernels.data.division import digests
from uavkernels.errors import InputError
from uavkernels.experiments.run_file import FORMAT_VERSION, RUN_FILE, Environment, Record, RunFile
from uavkernels.models.networks.base import DetectionModel
from uavkernels.models.training.arguments import Request
from uavkernels.models.training.finetuning.initial_weights import InitialWeights
from uavkernels.models.training.folder import CHECKPOINT_FILE
from uavkernels.models.training.job import Job
from uavkernels.models.weights import BUNDLED


@dataclass
class Provenance:
    arguments: dict[str, Any]
    record: Record
    began_in: Environment  # The file keeps it, wherever the run is resumed.

    def complete(self, settings: Mapping[str, Any], **progress: Any) -> dict[str, Any]:
        """Return the file's content, from a run's settings and its record's latest fields."""
        record = self.record.replace(environment=self.began_in, steps=settings["steps"], **progress)
        # The arguments come first, and their path of the weights replaces the settings' name.
        return {**self.arguments, **settings, **self.arguments, "record": record.model_dump()}


def describe_run(
    request: Request,
    model: str,
    job: Job,
    network: DetectionModel,
    start: InitialWeights | None,
    folder: Path,
) -> Provenance:
    """All ranks must call it, as they share the reading of the images."""
    arguments = {
        "format_version": FORMAT_VERSION,
        "data": list(map(os.path.abspath, request.data)),
        "format": request.format,
        "class_map": dict(request.class_map or {}),
        "loose": list(map(os.path.abspath, request.loose)),
        "backgrounds": list(map(os.path.abspath, request.backgrounds)),
        "weights": _place_of(request.weights),
        "compile": bool(request.compile),
    }
    if request.minutes is not None:
        arguments["epochs"] = None
    images, labels = _checksums_of_data(job)
    environment = Environment(
        version=uavkernels.__version__,
        source=source_checksum(),
        torch=str(torch.__version__),
        device=job.device.type,
        threads=torch.get_num_threads(),
    )
    record = Record(
        environment=environment,
        folder=os.path.abspath(folder),
        model=model,
        seed=job.seed,
        minutes=request.minutes,
        parameters=sum(parameter.numel() for parameter in network.deployable().parameters()),
        images=images,
        labels=labels,
        weights=checksum_of_tensors(start.tensors) if start else None,
    )
    return Provenance(arguments, record, _environment_so_far(folder) or environment)


def _environment_so_far(folder: Path) -> Environment | None:
    """Return that of the steps which a folder holds. A run can go on without its file."""
    if (folder / CHECKPOINT_FILE).exists():
        with suppress(InputError, FileNotFoundError):
            record = RunFile.read(folder / RUN_FILE).record
            return record.environment if record else None
    return None


@cache
def source_checksum() -> str:
    """Return a checksum of the package's Python files. A checkout keeps `models` beside it."""
    package, models = Path(uavkernels.__file__).parent, Path(__file__).parents[1]
    installed_inside = ("models", "search")
    own = [
        file
        for file in sorted(package.rglob("*.py"))
        if file.relative_to(package).parts[0] not in installed_inside
    ]
    return _checksum(file.read_bytes() for file in [*own, *sorted(models.rglob("*.py"))])


def _place_of(weights: str | os.PathLike[str] | None) -> str | None:
    """A bundled name and a name on the hub stay as they are."""
    if weights is None:
        return None
    is_a_name = weights in BUNDLED or not os.path.exists(weights)
    return os.fspath(weights) if is_a_name else os.path.abspath(weights)


def _checksums_of_data(job: Job) -> tuple[str, str]:
    """Return one of the images, and one of the images with their labels."""
    images, labelled = [], []
    for split in (job.training, job.validation):
        for index, content in enumerate(digests(split, job.ranks.share)):
            images.append(content.encode())
            labelled.append(_checksum([content.encode(), *_labels_of(split, index)]).encode())
    classes = ascii([tuple(category) for category in job.training.classes]).encode()
    return _checksum(sorted(images)), _checksum([classes, *sorted(labelled)])


def _labels_of(split: Split, index: int) -> Sequence[bytes]:
    rows = split.rows(index)
    arrays = split.boxes[rows], split.labels[rows], split.crowd[rows], split.regions_of(index)
    return [array.tobytes() for array in arrays]


def checksum_of_tensors(tensors: Mapping[str, Tensor]) -> str:
    """Return a checksum of weights. Their file's varies with the order of its header's keys."""
    return _checksum(tensors[name].float().numpy().tobytes() for name in sorted(tensors))


def _checksum(parts: Iterable[bytes]) -> str:
    checksum = hashlib.sha256()
    for part in parts:
        checksum.update(part)
    return checksum.hexdigest()[:16]
