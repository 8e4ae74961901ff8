"""`python -m benchmarks.tracking.tune_rivals` tunes the rivals on the train clips.

Each rival gets its own options for each condition, by a search that changes a few at a time and
starts from those in `rivals.json`. It is tuned twice: with the overlap measure that it comes with,
and with any that the package offers.
"""

import inspect
import json
import random
from pathlib import Path

import trackers

from .replay import hota, record, rivals_tracks
from .scenes import CONDITIONS

OPTIONS_FILE = Path(__file__).with_name("rivals.json")
RIVALS = ["ByteTrack", "OCSORT", "BoTSORT", "CBIoU"]
_SCORES = [round(0.2 + 0.05 * step, 2) for step in range(11)]
_OVERLAPS = [0.001, 0.01, 0.05, 0.1, 0.2, 0.3]
_BUFFERS = [0.3, 0.5, 1, 2, 3, 5]
# Each option's first value, and its choices.
THRESHOLDS = {
    "lowest_score": (0.4, [0.1, *_SCORES[:8]]),
    "track_activation_threshold": (0.6, _SCORES),
    "high_conf_det_threshold": (0.55, _SCORES),
    "lost_track_buffer": (60, [15, 30, 60, 90]),
    "minimum_consecutive_frames": (1, [1, 2, 3]),
    "minimum_iou_threshold": (0.01, _OVERLAPS),
    "minimum_iou_threshold_first_assoc": (0.01, _OVERLAPS),
    "minimum_iou_threshold_second_assoc": (0.01, _OVERLAPS),
    "minimum_iou_threshold_unconfirmed_assoc": (0.01, _OVERLAPS),
    "direction_consistency_weight": (0.1, [0, 0.1, 0.2, 0.4]),
    "delta_t": (2, [1, 2, 3]),
    "enable_cmc": (True, [False, True]),
    "buffer_ratio_first": (2, _BUFFERS),
    "buffer_ratio_second": (2, _BUFFERS),
}
MEASURES = {"iou": ("BIoU", ["IoU", "BIoU", "GIoU", "DIoU"]), "buffer_ratio": (2, _BUFFERS)}


def spaces():
    """Yield each rival's name, whether it may change its overlap measure, and its options."""
    for name in RIVALS:
        known = inspect.signature(getattr(trackers, f"{name}Tracker")).parameters
        space = {key: THRESHOLDS[key] for key in THRESHOLDS if key in (*known, "lowest_score")}
        yield name, "own overlap", space
        if "iou" in known:
            yield name, "any overlap", space | MEASURES


def search(name, space, start, recordings, truths, trials):
    def score(options):
        return hota(truths, (rivals_tracks(moments, name, options) for moments in recordings))

    best = start or {key: first for key, (first, _) in space.items()}
    best_score, draw = score(best), random.Random(str(best))
    for _ in range(trials):
        options = best | {key: draw.choice(space[key][1]) for key in draw.sample(list(space), 2)}
        if options.get("iou") in ("GIoU", "DIoU") and "minimum_iou_threshold" in options:
            options["minimum_iou_threshold"] = draw.choice([-0.9, -0.7, -0.5])  # They go below 0.
        if options != best and (own := score(options)) > best_score:
            best, best_score = options, own
    return best, best_score


def tune(condition, recordings, truths, trials=20):
    tuned = json.loads(OPTIONS_FILE.read_text()) if OPTIONS_FILE.exists() else {}
    for name, freedom, space in spaces():
        known = tuned.setdefault(condition, {}).setdefault(freedom, {})
        known[name], score = search(name, space, known.get(name), recordings, truths, trials)
        print(f"{condition}, {name} with {freedom}: {score:.1f}")
    OPTIONS_FILE.write_text(json.dumps(tuned, indent=1) + "\n")


def main():
    from uavkernels.models import Detector

    detector = Detector.load("starter")
    for condition, make_scenes in CONDITIONS.items():
        scenes = make_scenes("train")
        recordings = [record(scene, detector) for scene in scenes]
        tune(condition, recordings, [scene.truth for scene in scenes])


if __name__ == "__main__":
    main()
