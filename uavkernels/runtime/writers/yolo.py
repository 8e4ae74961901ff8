"""Writes the folder `yolo`: the images, a text file of labels for each, and `data.yaml`."""

from pathlib import Path
from typing import Any, Self

import yaml

from uavkernels.data.dataset import Category
from uavkernels.errors import InputError
from uavkernels.files import write_atomically
from uavkernels.runtime.results import Result
from uavkernels.runtime.writers.base import Destination
from uavkernels.runtime.writers.labelled_folder import IMAGES_FOLDER, LabelledFolderWriter

INDEX_FILE, LABELS_FOLDER = "data.yaml", "labels"


class YoloWriter(LabelledFolderWriter):
    """Keeps the class numbers that the folder has, and gives another model's classes new ones."""

    NAME = "yolo"

    def __init__(self, destination: Destination) -> None:
        super().__init__(destination)
        self._index: dict[str, Any] = {"train": IMAGES_FOLDER}
        self._names: dict[int, str] = {}
        if (self.folder / INDEX_FILE).exists():
            self._read_index(self.folder / INDEX_FILE)
        declared = [Category(*pair) for pair in self._names.items()]
        self._numbers = []  # By class index.
        next_number = 1 + max(self._names, default=-1)
        for category, known in zip(destination.classes, self.known_ids(declared), strict=True):
            if known is not None:
                self._numbers.append(known)
            else:
                self._numbers.append(next_number)
                self._names[next_number] = category.name
                next_number += 1
        self._has_new_classes = len(self._names) > len(declared)

    def _read_index(self, file: Path) -> None:
        try:
            self._index = yaml.safe_load(file.read_bytes())
            # This loader builds only text, so that a class may be named "no" or 010.
            names = yaml.load(file.read_bytes(), yaml.BaseLoader)["names"]
            pairs = enumerate(names) if isinstance(names, list) else names.items()
            self._names = {int(number): str(name) for number, name in pairs}
        except (yaml.YAMLError, ValueError, KeyError, TypeError, AttributeError):
            raise InputError(f"{file} no longer lists the classes; choose another folder") from None

    def __enter__(self) -> Self:
        super().__enter__()
        (self.folder / LABELS_FOLDER).mkdir(exist_ok=True)
        self.remember_ids(self._numbers)
        if self._has_new_classes:
            index = self._index | {"nc": len(self._names), "names": self._names}
            text = yaml.safe_dump(index, allow_unicode=True, sort_keys=False)
            write_atomically(self.folder / INDEX_FILE, text.encode())
        return self

    def labels_for(self, result: Result) -> str:
        lines = []
        for found in result.detections:
            x0, x1 = (x / result.width for x in found.box[0::2])
            y0, y1 = (y / result.height for y in found.box[1::2])
            shares = f"{(x0 + x1) / 2:.7f} {(y0 + y1) / 2:.7f} {x1 - x0:.7f} {y1 - y0:.7f}"
            lines.append(f"{self._numbers[found.class_index]} {shares}\n")
        return "".join(lines)

    def stored_labels(self, name: str) -> str | None:
        file = self._label_file(name)
        return file.read_bytes().decode(errors="replace") if file.exists() else None

    def store(self, name: str, size: tuple[int, int], labels: str) -> None:
        write_atomically(self._label_file(name), labels.encode())

    def _label_file(self, name: str) -> Path:
        return self.folder / LABELS_FOLDER / Path(name).with_suffix(".txt")
