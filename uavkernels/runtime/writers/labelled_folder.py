"""What the COCO and YOLO folders share: their images, and care for labels that a user corrected."""

import hashlib
import io
import json
import os
import warnings
from abc import abstractmethod
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from uavkernels.data import images
from uavkernels.data.dataset import Category, pair_classes
from uavkernels.data.frames import Frame
from uavkernels.data.own_files import PREDICTIONS_MARK, holds_predictions
from uavkernels.data.sources import is_video
from uavkernels.errors import DataWarning, InputError
from uavkernels.files import append_whole, write_atomically
from uavkernels.runtime.results import Result
from uavkernels.runtime.writers.base import Destination, Writer
from uavkernels.runtime.writers.pictures import encode_jpeg, for_this_source_alone

IMAGES_FOLDER = "images"
# Each line has an image's name, and digests of what we have put there as it and as its labels.
_LOG_FILE = ".written.jsonl"
_CLASSES_FILE = ".classes.json"  # The id that each class got, by the name that its model has.
_ABSENT = ""


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def _digest_labels(labels: Any) -> str:
    return _ABSENT if labels is None else _digest(json.dumps(labels, sort_keys=True).encode())


def _log_line(name: str, digests: set[str]) -> bytes:
    """Start with the line end, so that half a line from a crash spoils no other."""
    return b"\n" + json.dumps([name, sorted(digests)]).encode()


class LabelledFolderWriter(Writer):
    """Writes a data set with copies of the images, so that no tool can touch the originals.

    An image and its labels are replaced only while both are as we wrote them, and only by
    those of the same picture. Another file at a known path is added under another name.
    """

    NAME: str

    def __init__(self, destination: Destination) -> None:
        super().__init__(destination)
        self.folder = destination.folder / self.NAME
        is_ours = holds_predictions(self.folder)
        if not is_ours and self.folder.exists() and any(self.folder.iterdir()):
            raise InputError(f"{self.folder} was not written by predict; choose another folder")
        inside = os.path.join(self.folder.resolve(), "")
        for source in destination.sources:
            if destination.index[source].file.startswith(inside):
                raise InputError(f"{source} lies in {self.folder}; choose another folder")
        self._ours = self._read_log()
        self._class_ids = self._read_class_ids()
        self._corrected: list[str] = []

    @abstractmethod
    def labels_for(self, result: Result) -> Any:
        """Return a result's labels, as values that JSON can hold."""

    @abstractmethod
    def stored_labels(self, name: str) -> Any:
        """Return an image's labels as `labels_for` gives them, or None if it has none."""

    @abstractmethod
    def store(self, name: str, size: tuple[int, int], labels: Any) -> None:
        """Set an image's labels."""

    def known_ids(self, declared: list[Category]) -> list[int | None]:
        """Return each class's id among those that the folder declares, or None if it is new.

        A class that the user has renamed there is known by the id that it got.
        """
        classes = self.destination.classes
        by_name = [declared[i].id if i >= 0 else None for i in pair_classes(classes, declared)]
        renamed = {category.id for category in declared} - set(by_name)
        ids = []
        for category, found in zip(classes, by_name, strict=True):
            earlier = self._class_ids.get(category.name)
            ids.append(earlier if found is None and earlier in renamed else found)
        return ids

    def remember_ids(self, ids: list[int]) -> None:
        """Store each class's id in the folder."""
        for category, own in zip(self.destination.classes, ids, strict=True):
            self._class_ids[category.name] = own
        write_atomically(self.folder / _CLASSES_FILE, json.dumps(self._class_ids).encode())

    def __enter__(self) -> Self:
        self.folder.mkdir(exist_ok=True)
        (self.folder / PREDICTIONS_MARK).touch()
        (self.folder / IMAGES_FOLDER).mkdir(exist_ok=True)
        return self

    def __exit__(self, *_: object) -> None:
        lines = (_log_line(name, digests) for name, digests in self._ours.items())
        write_atomically(self.folder / _LOG_FILE, b"".join(lines))
        if self._corrected:
            warnings.warn(
                f"kept the labels of {len(self._corrected)} images in {self.folder}, as they have "
                f"been changed since they were predicted; the first is {self._corrected[0]}",
                DataWarning,
                stacklevel=2,
            )

    def write(self, frame: Frame, result: Result) -> None:
        ending, image = _image_file(frame)
        name = self._name_for(frame, ending, image)
        before = self._digests(name)
        if before != {_ABSENT} and not before <= self._ours.get(name, set()):
            self._corrected.append(name)
            return
        labels = self.labels_for(result)
        after = {_digest(image), _digest_labels(labels)}
        # Logged first, so that whichever state a crash leaves is known to be ours.
        self._ours[name] = before | after
        append_whole(self.folder / _LOG_FILE, _log_line(name, before | after))
        # The labels come before the image, which without them would be taught as background.
        self.store(name, frame.size, labels)
        if _digest(image) not in before:
            write_atomically(self.folder / IMAGES_FOLDER / name, image)
        self._ours[name] = after

    def finish(self, source: Path, replaces: bool) -> None:
        """Do nothing, as each frame is complete once it is written."""

    def _name_for(self, frame: Frame, ending: str, image: bytes) -> str:
        """Name an image. One that a cut-off video shares with the whole one is there only once."""
        entry, content = self.destination.index[frame.path], _digest(image)
        for stem in entry.stems.values():
            if content in self._ours.get(stem + ending, ()):
                return stem + ending
        return entry.stems[entry.content] + ending

    def _digests(self, name: str) -> set[str]:
        file = self.folder / IMAGES_FOLDER / name
        image = _digest(file.read_bytes()) if file.exists() else _ABSENT
        return {image, _digest_labels(self.stored_labels(name))}

    def _read_class_ids(self) -> dict[str, int]:
        try:
            return dict(json.loads((self.folder / _CLASSES_FILE).read_bytes()))
        except (FileNotFoundError, ValueError, TypeError):
            return {}  # Classes are then known by their names alone.

    def _read_log(self) -> dict[str, set[str]]:
        log, ours = self.folder / _LOG_FILE, dict[str, set[str]]()
        for line in log.read_bytes().splitlines() if log.exists() else ():
            with suppress(ValueError, TypeError):  # Without its line, an image is just kept.
                name, digests = json.loads(line)
                ours.setdefault(os.path.basename(name), set()).update(digests)
        return ours


def _image_file(frame: Frame) -> tuple[str, bytes]:
    """Return how a frame's image's name ends, and its content. A photo keeps its own bytes."""
    assert frame.path is not None
    with for_this_source_alone(frame.path, "labels in coco or yolo"):
        images.check_limit(frame.size)  # No data set could open it.
    if frame.is_whole_file and frame.path.suffix.lower() in images.SUFFIXES:
        return frame.path.suffix, frame.path.read_bytes()
    numbered = f"-frame{frame.number:06}"
    if is_video(frame.path):
        return f"{numbered}.jpg", encode_jpeg(frame.read(), 95)
    content = io.BytesIO()
    frame.read().save(content, "PNG")
    return f"{numbered}.png", content.getvalue()
