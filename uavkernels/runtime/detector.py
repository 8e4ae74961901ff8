"""A trained model with its class names and preprocessing: pictures in, boxes out."""

import itertools
import os
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Self, TypeVar, overload

from PIL import Image

from uavkernels.data.bands import checked_bands
from uavkernels.data.clips import FPS, list_clips
from uavkernels.data.dataset import Category, DetectionArrays, pair_classes
from uavkernels.data.frames import Frame, ImageFrame, UnreadFrame
from uavkernels.data.sources import Source, list_frames, read_file, read_frames, walk_source
from uavkernels.errors import InputError
from uavkernels.runtime.card import InferenceSettings
from uavkernels.runtime.onnx_runner import OnnxRunner, is_onnx
from uavkernels.runtime.results import Detection, Result
from uavkernels.runtime.runner import Runner, RunnerOptions, choose_runner
from uavkernels.runtime.scanning import reads_ahead
from uavkernels.runtime.sections.finding import Found, find_in_parts
from uavkernels.runtime.sections.parts import Part, by_falling_score, concatenate, join_results
from uavkernels.runtime.tracking.results import TrackedResult
from uavkernels.runtime.tracking.tracker import SWEEP, Tracker

Other = TypeVar("Other")

# The runners of ONNX files, fastest first.
RUNNERS: dict[str, Callable[[Path, RunnerOptions], Runner]] = {"onnxruntime": OnnxRunner}


class Detector:
    """Finds objects in images and videos. `Detector.load` makes one from an ONNX file.

    Args:
        runner: What runs the network.
        batch_size: The images or tiles in a batch. By default it suits the device.

    Attributes:
        runner: Takes uint8 pixels (B, H, W, 3), and returns the network's logits and boxes.
    """

    def __init__(self, runner: Runner, *, batch_size: int | None = None) -> None:
        if batch_size is not None and batch_size < 1:
            raise InputError(f"batch_size must be at least 1, not {batch_size}")
        self.runner, self.batch_size = runner, batch_size

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        device: str | None = None,
        *,
        runner: str | None = None,
        precision: str | None = None,
        cuda_graph: bool = False,
        batch_size: int | None = None,
        scale: float | None = None,
        tile: int | None = None,
    ) -> Self:
        """Open an ONNX file that `uavkernels export` wrote.

        Args:
            path: The file.
            device: Where it runs: "cpu", which is the default, "cuda" or "tensorrt".
            runner: What runs it, which for ONNX is "onnxruntime".
            precision: What it computes in, which for ONNX is "float32".
            cuda_graph: Whether a GPU replays it, which for ONNX it does not.
            batch_size: The images or tiles in a batch.
            scale: The factor by which pictures are scaled for the finest pass, up to 4. By default
                it is the one that the model was trained with.
            tile: The side of square tiles, for a model that would fit its tiles to each picture.

        Returns:
            A detector with the classes and settings that the file holds.
        """
        if not is_onnx(path):
            raise InputError(
                f"{path} is not an .onnx file; export it, or open it with "
                "uavkernels.models.Detector, which needs torch"
            )
        open_runner = choose_runner(RUNNERS, runner, path)
        opened = open_runner(Path(path), RunnerOptions(device, precision, cuda_graph))
        inference = opened.card.inference.with_scan(scale, tile)
        opened.card = opened.card.replace(inference=inference)
        # A subclass's own constructor takes a PyTorch model, which an ONNX file does not hold.
        detector = cls.__new__(cls)
        Detector.__init__(detector, opened, batch_size=batch_size)
        return detector

    @property
    def classes(self) -> tuple[Category, ...]:
        """Return each class's id and name, by class index."""
        return self.runner.card.classes

    @property
    def class_names(self) -> list[str]:
        """Return each class's name, by class index."""
        return [category.name for category in self.classes]

    @property
    def inference(self) -> InferenceSettings:
        """Return the input size, the tiling and the default threshold."""
        return self.runner.card.inference

    @property
    def trained_on(self) -> tuple[str, ...]:
        """Return the digests of the images that `evaluate` leaves out, as they were trained on."""
        return self.runner.card.trained_on

    def predict(
        self, source: Source, threshold: float | None = None, *, bands: Sequence[int] | None = None
    ) -> list[Result]:
        """Find the objects in each frame of a source.

        Args:
            source: A file, folder or glob pattern; a Pillow image; an RGB array of uint8
                (H, W, 3), or a grey one (H, W); a tensor (3, H, W) of uint8, or of floats from 0
                to 1; a stacked batch of arrays or tensors; or a list or iterator of any of these.
            threshold: The lowest score kept. By default it is the one saved with the model.
            bands: The band of each TIFF for grey, or its three for red, green and blue, counted
                from 1. By default they are those that the model was trained on, or its colours.

        Returns:
            One result for each image, raster, page or video frame, in order.
        """
        return list(self.stream(source, threshold, bands=bands))

    def stream(
        self, source: Source, threshold: float | None = None, *, bands: Sequence[int] | None = None
    ) -> Iterator[Result]:
        """Predict one frame at a time, so that memory does not grow with a video's length.

        Args:
            source: As for `predict`.
            threshold: As for `predict`.
            bands: As for `predict`.

        Yields:
            The results of `predict`. Those before an unreadable frame come before its error.
        """
        frames_of = self.file_reader(bands)

        def frames_then_error() -> Iterator[Frame | UnreadFrame | Exception]:
            try:
                yield from walk_source(source, frames_of)
            except Exception as error:  # It waits for the frames of an unfinished batch.
                yield error

        places, parts = itertools.count(), []
        for item in self.predict_frames(frames_then_error(), self.checked_threshold(threshold)):
            if isinstance(item, Exception):
                raise item
            parts.append(item.result)
            if item.done == 1:
                result, parts = join_results(parts), []
                yield replace(result, place=next(places)) if item.frame.path is None else result

    def track(
        self,
        source: "Source | int",
        threshold: float | None = None,
        *,
        sweep: float = SWEEP,
        classes: Sequence[str] | None = None,
        fps: float = FPS,
        duration: float | None = None,
        reconnect: float | None = None,
    ) -> Iterator[TrackedResult]:
        """Follow the objects of a video or live source, and give each an identity.

        Args:
            source: An RTSP or HTTP URL; a camera, as "/dev/video0" or 0; or as for `predict`. Each
                video is tracked by itself, and so are the images of each folder.
            threshold: The score from which a single detection would be believed. A track starts
                and goes on with lower ones. By default it is the one saved with the model.
            sweep: The seconds within which every part of the picture is looked at. With 0, every
                frame is scanned whole.
            classes: The names of the classes to report. By default all are.
            fps: The frames a second of images and of pictures in memory, which have no times.
            duration: The seconds of each source to track. By default all of it is.
            reconnect: For how many seconds to wait for a live source after a break. By default
                there is no limit.

        Yields:
            A result for each frame, except those that a live source drops to keep up.
        """
        for clip in list_clips(source, fps, duration, reconnect):
            for _, result in Tracker(self, threshold, sweep=sweep, classes=classes).follow(clip):
                yield result

    @overload
    def draw(self, image: Source, result: Result) -> Image.Image: ...
    @overload
    def draw(self, image: Source, result: Iterable[Result]) -> list[Image.Image]: ...

    def draw(
        self, image: Source, result: Result | Iterable[Result]
    ) -> Image.Image | list[Image.Image]:
        """Draw boxes, with their names and scores.

        Args:
            image: The source that was given to `predict`.
            result: One of its results, or all of them, as a list or as `stream` yields them.

        Returns:
            An RGB copy of the result's picture with its boxes, or else a list of such pictures.
        """
        if isinstance(result, Result):
            return result.plot(image)
        results, frames = list(result), list(read_frames(image))
        if len(frames) != len(results):
            raise InputError(f"there are {len(results)} results for {len(frames)} pictures")
        return [own.plot(frame) for frame, own in zip(frames, results, strict=True)]

    def checked_threshold(self, threshold: float | None) -> float:
        """Check a user's threshold.

        Args:
            threshold: A score from 0 to 1, or None for the model's own.

        Returns:
            The threshold to use.
        """
        if threshold is not None and not 0 <= threshold <= 1:
            raise InputError(f"threshold must be from 0 to 1, not {threshold}")
        return self.inference.threshold if threshold is None else threshold

    def checked_bands(self, bands: Sequence[int] | None) -> tuple[int, ...] | None:
        """Check a user's choice of a TIFF's bands.

        Args:
            bands: One or three numbers from 1 on, or None for those that the model was trained on.

        Returns:
            The bands to use, or None for each file's own colours.
        """
        return self.inference.bands if bands is None else checked_bands(bands)

    def file_reader(
        self, bands: Sequence[int] | None
    ) -> Callable[[Path], Iterator[Frame | UnreadFrame]]:
        """Choose how files are read for `predict_frames`.

        Args:
            bands: As for `predict`.

        Returns:
            What gives a file's frames. For a GPU it leaves their decoding to a pool of threads.
        """
        read = list_frames if reads_ahead(self.runner, self.batch_size) else read_file
        return partial(read, bands=self.checked_bands(bands))

    def class_indices(self, names: Sequence[str] | None) -> frozenset[int]:
        """Check a user's choice of classes.

        Args:
            names: Names of the model's classes, or None for all of them.

        Returns:
            Their places in `class_names`.
        """
        if names is None:
            return frozenset(range(len(self.classes)))
        names = [names] if isinstance(names, str) else names
        indices = pair_classes([Category(0, name) for name in names], self.classes).tolist()
        if -1 in indices:
            known = ", ".join(map(repr, self.class_names))
            raise InputError(f"the model has no class {names[indices.index(-1)]!r}; it has {known}")
        return frozenset(indices)

    def find(
        self, images: Iterable[Image.Image | Frame | UnreadFrame], threshold: float
    ) -> Iterator[DetectionArrays]:
        """Find the objects in decoded images, as scoring does.

        Args:
            images: Upright RGB images, or frames.
            threshold: The lowest score kept.

        Yields:
            Each image's boxes (N, 4), scores (N,) and class indices (N,), by falling score.
        """
        frames = (ImageFrame(own) if isinstance(own, Image.Image) else own for own in images)
        parts: list[DetectionArrays] = []
        for item in find_in_parts(frames, self.runner, self.inference, threshold, self.batch_size):
            if not isinstance(item, Found):
                raise item
            parts.append(item.arrays)
            if item.done == 1:
                yield parts[0] if len(parts) == 1 else by_falling_score(concatenate(parts))
                parts = []

    def predict_frames(
        self, items: Iterable[Frame | UnreadFrame | Other], threshold: float
    ) -> Generator[Part | Other | InputError, None, None]:
        """Predict for frames that may have other items, such as errors, between them.

        Args:
            items: The frames and the other items.
            threshold: The lowest score kept.

        Yields:
            Each frame with its result, which for a large raster comes in parts, and each other
            item in its place. A damaged file's error takes the place of its remaining parts.
        """
        for item in find_in_parts(items, self.runner, self.inference, threshold, self.batch_size):
            if isinstance(item, Found):
                yield Part(item.frame, self._describe(item.frame, item.arrays), item.done)
            else:
                yield item

    def _describe(self, frame: Frame, found: DetectionArrays) -> Result:
        classes = self.classes
        detections = [
            Detection(classes[index].name, classes[index].id, score, tuple(box), index)
            for box, score, index in zip(*(array.tolist() for array in found), strict=True)
        ]
        source = None if frame.path is None else str(frame.path)
        where = source, frame.number, round(frame.seconds, 6)
        return Result(*where, *frame.size, detections, georeference=frame.georeference)
