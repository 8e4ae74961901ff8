"""Detects once in a scene, replays the same detections to each tracker, and scores the tracks."""

from typing import NamedTuple

import numpy as np
import supervision
import trackers
from trackeval.metrics import HOTA

from uavkernels.data.boxes import centre
from uavkernels.data.dataset import DetectionArrays
from uavkernels.runtime.tracking.association import Association
from uavkernels.runtime.tracking.camera import CameraMotion

from .scenes import Boxes

LOWEST_SCORE = 0.1  # The rivals use none below it.


class Moment(NamedTuple):
    """Holds all that any tracker takes from a frame."""

    seconds: float
    found: DetectionArrays
    our_shift: np.ndarray
    rivals_warp: np.ndarray  # From the rivals' own compensation of the camera's motion.


def record(scene, detector):
    ours, theirs = CameraMotion(), trackers.CMC(trackers.CMCConfig(method="sparseOptFlow"))
    moments = []
    for frame in scene.frames:
        found = next(detector.find([frame], LOWEST_SCORE))
        warp = theirs.estimate(np.ascontiguousarray(np.asarray(frame.read())[..., ::-1]))
        moments.append(Moment(frame.seconds, found, ours.shift(frame), warp))
    return moments


def as_boxes(detections):
    ids = np.array([found.track_id for found in detections], int)
    return Boxes(ids, np.array([found.box for found in detections]).reshape(-1, 4))


def our_tracks(moments, card):
    association = Association(card.classes, card.inference.threshold)
    for moment in moments:
        association.advance(moment.seconds, moment.our_shift)
        yield as_boxes(association.assign(moment.found)[0])


class _RecordedWarps:
    """Stands in for a rival's compensation, and takes a `Moment` for the frame."""

    def estimate(self, moment, _):
        return moment.rivals_warp


def rivals_tracks(moments, name, options):
    """`options` are the tracker's own, with `lowest_score` and the name of an overlap measure."""
    options = dict(options, frame_rate=round(1 / (moments[1].seconds - moments[0].seconds)))
    lowest, buffer = options.pop("lowest_score"), options.pop("buffer_ratio", None)
    if "iou" in options:
        measure = getattr(trackers, options["iou"])
        options["iou"] = measure(buffer) if measure is trackers.BIoU else measure()
    tracker = getattr(trackers, f"{name}Tracker")(**options)
    if compensates := options.get("enable_cmc"):
        tracker.cmc = _RecordedWarps()
    for moment in moments:
        boxes, scores, labels = moment.found.take(moment.found.scores >= lowest)
        found = supervision.Detections(boxes, confidence=scores, class_id=labels)
        tracked = tracker.update(found, moment if compensates else None)
        has_id = tracked.tracker_id >= 0
        yield Boxes(tracked.tracker_id[has_id], tracked.xyxy[has_id])


def hota(truths, tracks):
    """Return trackeval's HOTA from 0 to 100 over several scenes, whatever the classes.

    The labels' boxes are loose, so a pair's similarity falls from 1 to 0 as the distance between
    their centres grows to the diagonal of the label's box.
    """
    metric, by_scene = HOTA(), {}
    for place, (truth, found) in enumerate(zip(truths, map(list, tracks), strict=True)):
        data = {"similarity_scores": [_similarity(*p) for p in zip(truth, found, strict=True)]}
        for side, frames in (("gt", truth), ("tracker", found)):
            every = np.concatenate([boxes.ids for boxes in frames])
            known = np.unique(every)
            data[f"{side}_ids"] = [np.searchsorted(known, boxes.ids) for boxes in frames]
            data |= {f"num_{side}_ids": len(known), f"num_{side}_dets": len(every)}
        by_scene[place] = metric.eval_sequence(data)
    return 100 * float(metric.combine_sequences(by_scene)["HOTA"].mean())


def _similarity(truth, found):
    distances = np.linalg.norm(centre(truth.corners)[:, None] - centre(found.corners), axis=-1)
    diagonals = np.linalg.norm(truth.corners[:, 2:] - truth.corners[:, :2], axis=-1)
    return np.maximum(0, 1 - distances / diagonals[:, None])
