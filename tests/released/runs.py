"""The runs that left the files in this folder, which release 0.1.0 wrote and which never change.

With that release installed, `python runs.py FOLDER` writes them. The tests repeat the same calls.
"""

import json
import lzma
import pkgutil
import shutil
import sys
import tempfile
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from unittest import mock

import numpy as np
from PIL import Image

from uavkernels.models import Detector, export, train
from uavkernels.search import search

SMALL = {"size": 64, "batch_size": 2, "feedforward_width": 8, "num_queries": 4, "mosaic": 0}
SMALL |= {"decoder_layers": 1, "progress": False, "device": "cpu"}
TRAINING = {"epochs": 2, "width": 16, "heads": 2, "stem_width": 8, "stage_widths": (8, 8, 8, 8)}
TRAINING |= {"mpc_steps": 2, "multiscalenet": False, "pacst": False, "points": (1, 1, 1)}
SEARCH = {"supernet_epochs": 1, "finetune_epochs": 1, "population": 2, "parents": 2, "width": 32}
SEARCH |= {"generations": 1, "fitness_share": 0.3, "calibration_inputs": 2, "position_grid": 2}


def write_data(folder):
    """Five images with one split, so that a run divides them. BMP's bytes never vary."""
    (folder / "images").mkdir(parents=True)
    (folder / "annotations").mkdir()
    images, annotations = [], []
    for n in range(5):
        pixels = np.tensordot([1, 2, 30 + n], np.indices((64, 96, 3)), 1).astype(np.uint8)
        pixels[8 * n : 8 * n + 16, 12 * n : 12 * n + 20] = 255
        Image.fromarray(pixels).save(folder / "images" / f"{n}.bmp")
        images.append({"id": n, "file_name": f"{n}.bmp", "width": 96, "height": 64})
        annotations.append(
            {"id": n, "image_id": n, "category_id": 7, "bbox": [12 * n, 8 * n, 20, 16]}
        )
    content = {
        "images": images,
        "annotations": annotations,
        "categories": [{"id": 7, "name": "vélo"}],
    }
    (folder / "annotations" / "instances_train.json").write_text(json.dumps(content))
    return folder


def run_training(data, out, **options):
    return train(data, "hsf-detr-nano", out, **SMALL, **TRAINING, **options)


def run_search(data, out, **options):
    return search(data, "autouavformer-nano", out, **SMALL, **SEARCH, **options)


def stopping_after(target, calls):
    """Stands for a Ctrl-C that comes when a method has returned so many times."""
    usual, results = pkgutil.resolve_name(target), []

    def counted(*arguments):
        if len(results) == calls:
            raise KeyboardInterrupt
        results.append(usual(*arguments))
        return results[-1]

    return mock.patch(target, counted)


def main(folder, work):
    data = write_data(work / "data")
    with (
        stopping_after("uavkernels.models.training.stepper.Stepper.step", 2),
        suppress(KeyboardInterrupt),
    ):
        run_training(data, work / "run")
    with stopping_after("uavkernels.search.stages.Stages._record", 1), suppress(KeyboardInterrupt):
        run_search(data, work / "search")
    shutil.copy(work / "run" / "division.json", folder)
    shutil.copy(work / "search" / "search.json", folder)
    onnx = export(work / "run" / "best.safetensors", work / "model.onnx").path
    for file in (work / "run" / "checkpoint.safetensors", onnx):
        (folder / f"{file.name}.xz").write_bytes(lzma.compress(file.read_bytes(), preset=9))

    (result,) = Detector.load(onnx).predict(data / "images" / "0.bmp", 0)
    resumed = run_training(data, work / "run", resume=True)
    log = (work / "run" / "metrics.jsonl").read_text().splitlines()
    expected = {
        "detections": asdict(result)["detections"],
        "steps": resumed.steps,
        "log": [json.loads(line) for line in log],
    }
    (folder / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as work:
        main(Path(sys.argv[1]), Path(work))
