"""Writes the folder `coco`: the images, and one JSON file of their labels."""

import itertools
import json
from typing import Any

from uavkernels.data.dataset import Category
from uavkernels.errors import InputError
from uavkernels.files import write_atomically
from uavkernels.runtime.results import Result
from uavkernels.runtime.writers.base import Destination
from uavkernels.runtime.writers.labelled_folder import LabelledFolderWriter

LABELS_FILE = "annotations/instances.json"

Row = dict[str, Any]


def _next_id(rows: list[Row]) -> int:
    return 1 + max((row["id"] for row in rows if isinstance(row.get("id"), int)), default=0)


class CocoWriter(LabelledFolderWriter):
    """Adds to the file that is there, and keeps whatever a labelling tool has put in it.

    The file is read again at the end, as it may have been corrected during the run.
    """

    NAME = "coco"

    def __init__(self, destination: Destination) -> None:
        super().__init__(destination)
        self._file = self.folder / LABELS_FILE
        self._new: dict[str, tuple[tuple[int, int], list[Row]]] = {}  # Sizes and labels, by name.
        self._read()

    def _read(self) -> None:
        self._content: Row = {"images": [], "annotations": [], "categories": []}
        try:
            if self._file.exists():
                self._content = json.loads(self._file.read_bytes())
            self._index_content()
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise InputError(
                f"{self._file} is no longer a COCO file ({error!r}); choose another folder"
            ) from None

    def _index_content(self) -> None:
        images, annotations = self._content["images"], self._content["annotations"]
        self._images: dict[object, Row] = {image["id"]: image for image in images}
        # A tool may have put a folder before the name.
        self._image_ids = {
            i["file_name"].replace("\\", "/").split("/")[-1]: i["id"] for i in images
        }
        self._annotations: dict[object, list[Row]] = {}
        for annotation in annotations:
            self._annotations.setdefault(annotation["image_id"], []).append(annotation)
        self._new_image_ids = itertools.count(_next_id(images))
        self._new_annotation_ids = itertools.count(_next_id(annotations))
        self._category_ids = self._declare_classes(self._content["categories"])

    def _declare_classes(self, categories: list[Row]) -> list[int]:
        """Return each class's id in the file. A new class keeps the model's id, if that is free."""
        declared = [Category(row["id"], str(row["name"])) for row in categories]
        classes, ids = self.destination.classes, []
        taken = {category.id for category in declared}
        spare = itertools.count(1 + max(category.id for category in (*declared, *classes)))
        for category, known in zip(classes, self.known_ids(declared), strict=True):
            if known is not None:
                ids.append(known)
            else:
                ids.append(next(spare) if category.id in taken else category.id)
                categories.append({"id": ids[-1], "name": category.name})
        return ids

    def __exit__(self, *error: object) -> None:
        at_start, ids = {name: self.stored_labels(name) for name in self._new}, self._category_ids
        self._read()
        new_ids = dict(zip(ids, self._category_ids, strict=True))
        for name, (size, labels) in self._new.items():
            if self.stored_labels(name) != at_start[name]:
                self._corrected.append(name)
                continue
            for row in labels:
                row["category_id"] = new_ids[row["category_id"]]
            self._put(name, size, labels)
        self._content["images"] = list(self._images.values())
        self._content["annotations"] = [row for own in self._annotations.values() for row in own]
        self._file.parent.mkdir(exist_ok=True)
        write_atomically(self._file, json.dumps(self._content).encode())
        self.remember_ids(self._category_ids)
        super().__exit__(*error)

    def labels_for(self, result: Result) -> list[Row]:
        rows = []
        for found in result.detections:
            x0, y0, x1, y1 = found.box
            rows.append(
                {
                    "category_id": self._category_ids[found.class_index],
                    "bbox": [round(value, 2) for value in (x0, y0, x1 - x0, y1 - y0)],
                    "area": round((x1 - x0) * (y1 - y0), 2),
                    "iscrowd": 0,
                    "score": round(found.score, 6),
                }
            )
        return rows

    def stored_labels(self, name: str) -> list[Row] | None:
        if name not in self._image_ids:
            return None
        return [
            {key: value for key, value in row.items() if key not in ("id", "image_id")}
            for row in self._annotations.get(self._image_ids[name], [])
        ]

    def store(self, name: str, size: tuple[int, int], labels: list[Row]) -> None:
        self._new[name] = size, labels

    def _put(self, name: str, size: tuple[int, int], labels: list[Row]) -> None:
        if name not in self._image_ids:
            self._image_ids[name] = next(self._new_image_ids)
        image_id = self._image_ids[name]
        image = self._images.setdefault(image_id, {"id": image_id, "file_name": name})
        image["width"], image["height"] = size
        self._annotations[image_id] = [
            {"id": next(self._new_annotation_ids), "image_id": image_id, **row} for row in labels
        ]
