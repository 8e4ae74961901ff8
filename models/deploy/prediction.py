"""Predicts for files, and leaves the detections and annotated pictures or video in a folder."""

import json
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict
from pathlib import Path

from PIL import Image

from uavkernels.data.own_files import is_our_picture
from uavkernels.data.sources import Frame, Sources, is_video, list_sources, read_sources
from uavkernels.data.video import VideoWriter
from uavkernels.errors import InputError
from uavkernels.metrics.submissions import SUBMISSIONS, Submission
from uavkernels.models.deploy.detector import Detector, Result
from uavkernels.models.deploy.inference import SCORE_FLOOR

DETECTIONS_FILE = "detections.jsonl"
BOXES, HEATMAP = "boxes", "heatmap"


def list_inputs(source: Path) -> Sources:
    """A source's files, less the pictures that an earlier prediction left among them."""
    paths, root = list_sources(source)
    paths = [path for path in paths if path == source or not is_our_picture(path)]
    if not paths:
        raise InputError(f"{source} holds only the pictures of an earlier prediction")
    return Sources(paths, root)


class _Pictures:
    """Writes one kind of picture for each image, and a video of them for each video."""

    def __init__(self, kind: str, root: Path, out: Path) -> None:
        self.kind, self.root, self.out = kind, root, out
        self._video: VideoWriter | None = None

    def file(self, source: Path) -> Path:
        """The source's whole name is kept, so that a.png and a.jpg get a picture each."""
        form = "mp4" if is_video(source) else "jpg"
        return self.out / f"{source.relative_to(self.root)}.{self.kind}.{form}"

    def write(self, frame: Frame, picture: Image.Image) -> None:
        assert frame.path is not None
        file = self.file(frame.path)
        if frame.number == 0:
            self.close()
            file.parent.mkdir(parents=True, exist_ok=True)
            file.unlink(missing_ok=True)  # It may be a link to a file of the user's.
            if is_video(frame.path):
                self._video = VideoWriter(file)
            else:
                picture.save(file, quality=92, subsampling=0)
        if self._video is not None:
            self._video.write(picture, frame.seconds)

    def close(self) -> None:
        video, self._video = self._video, None
        if video is not None:
            video.close()


def predict_to_folder(
    detector: Detector,
    sources: Sources,
    out: Path,
    threshold: float | None = None,
    *,
    heatmap: bool = False,
    submission: str | None = None,
) -> Iterator[Result | InputError]:
    """Yields each frame's result once it is written, or what went wrong with a file.

    Pictures keep their place relative to the sources' root.
    """
    threshold = detector.checked_threshold(threshold)
    if heatmap:
        detector.pytorch_model("a heatmap")
    kinds = [_Pictures(kind, sources.root, out) for kind in (BOXES, HEATMAP)[: 1 + heatmap]]
    outputs = [pictures.file(path) for pictures in kinds for path in sources.paths]
    _refuse_to_replace(sources.paths, [out / DETECTIONS_FILE, *outputs])
    entry = _start_submission(submission, detector, sources.paths, out) if submission else None
    # A benchmark's score needs the weak detections too.
    floor = min(threshold, SCORE_FLOOR) if entry else threshold
    out.mkdir(parents=True, exist_ok=True)
    with ExitStack() as files:
        log = files.enter_context((out / DETECTIONS_FILE).open("w", encoding="utf-8"))
        for pictures in kinds:
            files.enter_context(closing(pictures))
        for item in detector.find_in_frames(read_sources(sources.paths), floor):
            if isinstance(item, InputError):
                yield item
                continue
            frame, found = item
            result = detector.describe(frame, found.take(found.scores >= threshold))
            print(json.dumps(asdict(result)), file=log, flush=True)
            if entry is not None and frame.path is not None:
                entry.add(frame.path, found)
            for pictures in kinds:
                image = detector.heatmap(frame.image) if pictures.kind == HEATMAP else frame.image
                try:
                    pictures.write(frame, detector.draw(image, result))
                except (OSError, ValueError) as error:
                    if frame.number > 0:
                        raise
                    pictures.close()
                    yield InputError(f"{frame.path} gets no picture: {error}")
            yield result


def _refuse_to_replace(inputs: Sequence[Path], outputs: Sequence[Path]) -> None:
    by_target = {path.resolve(): path for path in inputs}
    for output in outputs:
        if (source := by_target.get(output.resolve())) is not None:
            raise InputError(
                f"writing {output} would replace the input {source}; choose another out"
            )


def _start_submission(
    name: str, detector: Detector, paths: Sequence[Path], out: Path
) -> Submission:
    if name not in SUBMISSIONS:
        raise InputError(f"submission must be {' or '.join(SUBMISSIONS)}, not {name!r}")
    for path in filter(is_video, paths):
        raise InputError(f"{path} is a video, but a submission is of images")
    submission = SUBMISSIONS[name](out, detector.classes, paths)
    submission.start()
    return submission
