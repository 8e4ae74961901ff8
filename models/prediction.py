"""Predicts for files, and leaves the detections and annotated pictures in a folder."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path

from uavkernels.data.images import list_images, read_image
from uavkernels.errors import InputError
from uavkernels.models.detector import Detector, Result

DETECTIONS_FILE = "detections.jsonl"
# Added to the whole file name, so that a.png and a.jpg get a picture each and neither is replaced.
PICTURE_SUFFIX = ".boxes.jpg"


def list_inputs(source: Path) -> list[Path]:
    """The images of a file or folder, less the pictures that an earlier prediction left there."""
    paths = [
        path
        for path in list_images(source)
        if path == source or not path.name.endswith(PICTURE_SUFFIX)
    ]
    if not paths:
        raise InputError(f"{source} holds only the pictures of an earlier prediction")
    return paths


def predict_to_folder(
    detector: Detector, paths: Sequence[Path], root: Path, out: Path, threshold: float | None
) -> Iterator[Result | InputError]:
    """Yields each file's result once it is written, or the reason that the file was unreadable.

    Pictures keep their place relative to `root`.
    """
    threshold = detector.checked_threshold(threshold)
    out.mkdir(parents=True, exist_ok=True)
    with (out / DETECTIONS_FILE).open("w", encoding="utf-8") as log:
        for path in paths:
            try:
                image = read_image(path)
            except InputError as error:
                yield error
                continue
            result = detector.detect(image, str(path), threshold)
            print(json.dumps(asdict(result)), file=log, flush=True)
            picture = out / f"{path.relative_to(root)}{PICTURE_SUFFIX}"
            picture.parent.mkdir(parents=True, exist_ok=True)
            detector.draw(image, result).save(picture, quality=92, subsampling=0)
            yield result
