"""Recognises the files that uavkernels writes, so that they are never taken for input."""

from pathlib import Path

DETECTIONS_FILE = "detections.jsonl"
# An empty file of this name marks a folder of predicted labels. Such a folder opens as a data
# set of its own, but is no part of a data set that lies around it.
PREDICTIONS_MARK = ".uavkernels-predictions"

_PICTURE_ENDINGS = (".boxes.jpg", ".boxes.mp4", ".heatmap.jpg", ".heatmap.mp4")
# A user's photo might have such a name, so a plot is known by the file that is written beside it.
_PLOT_COMPANIONS = {
    "curves.png": "metrics.jsonl",
    "precision-recall.png": "scores.json",
    "confusion.png": "scores.json",
    "candidates.png": "candidates.csv",
}


def is_our_picture(path: Path) -> bool:
    """Return whether a file is a plot, or a picture or video with our boxes drawn on it."""
    if path.name in _PLOT_COMPANIONS:
        return path.with_name(_PLOT_COMPANIONS[path.name]).exists()
    return path.name.endswith(_PICTURE_ENDINGS)


def is_our_folder(folder: Path) -> bool:
    """Return whether a folder holds predicted labels, or a submission to a benchmark."""
    is_submission = folder.name in ("visdrone-submission", "dota-submission")
    return is_submission or (folder / PREDICTIONS_MARK).exists()
