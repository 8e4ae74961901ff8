"""Recognises the files that uavkernels writes, so that they are never taken for input."""

from pathlib import Path

DETECTIONS_FILE = "detections.jsonl"
MAP_FILE = "detections.geojson"
EVENTS_FILE = "events.jsonl"
MOT_ENDING, TRAILS_ENDING = ".tracks.txt", ".tracks.mp4"
SOURCES_FILE = ".uavkernels-sources.json"
# An empty file of this name marks a folder of predicted labels. Such a folder opens as a data
# set of its own, but is no part of a data set that lies around it.
PREDICTIONS_MARK = ".uavkernels-predictions"

_PICTURE_ENDINGS = (
    ".boxes.jpg",
    ".boxes.mp4",
    ".crops.jpg",
    ".heatmap.jpg",
    ".heatmap.mp4",
    TRAILS_ENDING,
)
# A user's photo might have such a name, so a plot is known by the file that is written beside it.
_PLOT_COMPANIONS = {
    "curves.png": "metrics.jsonl",
    "precision-recall.png": "scores.json",
    "confusion.png": "scores.json",
    "comparison.png": "comparison.json",
    "candidates.png": "candidates.csv",
}
_RECORDS = {DETECTIONS_FILE, "detections.csv", "counts.csv", "coco-results.json", "division.json"}
_RECORDS |= {EVENTS_FILE, MAP_FILE, "run.json", "search.json", *_PLOT_COMPANIONS.values()}


def is_our_record(path: Path) -> bool:
    """Return whether a file is named as our results, scores and weights are."""
    return path.name in _RECORDS or path.name.endswith((".safetensors", ".onnx", MOT_ENDING))


def lies_in_a_prediction(folder: Path) -> bool:
    """Return whether `predict` has written to a folder, or to one around it."""
    folder = folder.resolve()
    names = SOURCES_FILE, DETECTIONS_FILE
    return any((own / name).exists() for own in (folder, *folder.parents) for name in names)


def has_our_ending(path: Path) -> bool:
    """Return whether a file is named as the pictures and videos that `predict` draws are."""
    return path.name.endswith(_PICTURE_ENDINGS)


def is_our_picture(path: Path) -> bool:
    """Return whether a file is a plot, or a picture or video with our boxes drawn on it."""
    if path.name in _PLOT_COMPANIONS:
        return path.with_name(_PLOT_COMPANIONS[path.name]).exists()
    return has_our_ending(path)


def holds_predictions(folder: Path) -> bool:
    """Return whether a folder is one of predicted labels, as `predict` marks those."""
    return (folder / PREDICTIONS_MARK).exists()


def is_our_folder(folder: Path) -> bool:
    """Return whether a folder holds predicted labels, or a submission to a benchmark."""
    is_submission = folder.name in ("visdrone-submission", "dota-submission")
    return is_submission or holds_predictions(folder)
