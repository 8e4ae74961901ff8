"""Gives each frame's detections to the tracks, and starts and ends tracks."""

from collections.abc import Sequence

import numpy as np
from scipy.optimize import linear_sum_assignment

from uavkernels.data.boxes import centre, iou, long_side
from uavkernels.data.dataset import Category, DetectionArrays
from uavkernels.runtime.scanning import SCORE_FLOOR
from uavkernels.runtime.tracking import tracks as life
from uavkernels.runtime.tracking.motion import log_density
from uavkernels.runtime.tracking.results import EventKind, TrackedDetection, TrackEvent
from uavkernels.runtime.tracking.tracks import Sighting, Track

# A pair's worth is the log of the odds that the detection is the track's object, and not clutter
# or a new one. Only pairs that are worth more than 0 are made.
WORTH_AT_THRESHOLD = 9.0  # What is added to the log density, for a detection of strength 1.
WORTH_OF_STRENGTH = 16.0  # A weak detection must lie much nearer to where it is expected.
FULL_STRENGTH = 1.1  # More adds nothing, or a sure object would draw a faint neighbour's track.
COST_OF_SIZE = 4.0  # For each factor of e by which the sides differ.
# For each second that a track went unseen. From frame to frame a class may flicker, but after a gap
# another class is another object.
COST_OF_CLASS = 8.0
COST_OF_NOVELTY = 2.0  # A track that is not yet reported may itself be clutter.
SIZE_SLACK = 4.0  # Pixels that are added to both sides, as a speck's side says little.
PART_INSIDE = 0.5  # Of the smaller box's area. Such a detection is a part or a double of the other.
LONGEST_BREAK = 5.0  # Seconds without any frame, after which no track goes on.


def _pair(tracks: list[Track], found: DetectionArrays, strengths: np.ndarray) -> dict[int, Track]:
    """Return the track of each detection that has one, so that the total worth is greatest."""
    if not tracks or len(strengths) == 0:
        return {}
    motions = [track.motion for track in tracks]
    sides = np.array([[motion.side] for motion in motions])
    growth = np.log((long_side(found.boxes) + SIZE_SLACK) / (sides + SIZE_SLACK))
    is_new = np.array([[not track.track_id] for track in tracks])
    worth = log_density(motions, centre(found.boxes)) + WORTH_AT_THRESHOLD
    worth += WORTH_OF_STRENGTH * (np.minimum(strengths, FULL_STRENGTH) - 1)
    worth -= COST_OF_SIZE * np.abs(growth) + COST_OF_NOVELTY * is_new
    is_other = np.array([[track.label] for track in tracks]) != found.labels
    worth -= COST_OF_CLASS * is_other * np.array([[motion.unseen] for motion in motions])
    rows, columns = linear_sum_assignment(np.maximum(worth, 0), maximize=True)
    pairs = zip(rows.tolist(), columns.tolist(), strict=True)
    return {column: tracks[row] for row, column in pairs if worth[row, column] > 0}


class Association:
    """Keeps the tracks of one video. For each frame, call `advance` and then `assign`.

    Args:
        classes: The model's classes, by class index.
        threshold: The score from which a single detection would be believed.

    Attributes:
        tracks: The living tracks, also those that are not yet reported.
        lowest_score: The least score of a detection that can carry a track on.
    """

    def __init__(self, classes: Sequence[Category], threshold: float) -> None:
        self._classes, self._threshold = classes, max(threshold, SCORE_FLOOR)
        self.lowest_score = life.CARRIES * self._threshold
        self.tracks: list[Track] = []
        self._last_id = 0
        self._seconds: float | None = None
        self._step = 0.0

    def advance(self, seconds: float, shift: np.ndarray) -> None:
        """Move the tracks on to a frame's time, and by the camera's shift (x, y) since the last."""
        self._step = 0.0 if self._seconds is None else seconds - self._seconds
        self._seconds = seconds
        for track in self.tracks:
            track.motion.advance(self._step, shift)

    def assign(self, found: DetectionArrays) -> tuple[list[TrackedDetection], list[TrackEvent]]:
        """Take in the frame's detections.

        Args:
            found: Its boxes, scores and class indices, by falling score.

        Returns:
            The sightings of the reported tracks, by falling score, and the frame's events.
        """
        assert self._seconds is not None
        events = self._end(self.tracks) if self._step > LONGEST_BREAK else []
        found = found.take(found.scores >= self.lowest_score)
        strengths = found.scores / self._threshold
        sightings = [
            Sighting(box, float(score), float(strength), int(label), self._seconds)
            for box, score, label, strength in zip(*found, strengths, strict=True)
        ]
        owners = _pair(self.tracks, found, strengths)
        for track in set(self.tracks) - set(owners.values()):
            track.miss(self._step)
        for index in self._new_objects(found, strengths, list(owners)):
            owners[index] = Track(sightings[index])
            self.tracks.append(owners[index])

        reported = []
        for index, track in sorted(owners.items()):
            was_confirmed, former_label = track.is_confirmed, track.label
            if track.last is not sightings[index]:
                track.see(sightings[index], self._step)
            if track.is_reported and not track.track_id:
                if (former := self._resumed(track, found.take(np.array([index])))) is not None:
                    reported.append(self._describe(former))
                    continue
                track.track_id = self._last_id = self._last_id + 1
            if track.is_reported:
                reported.append(self._describe(track))
            if track.is_confirmed and not was_confirmed:
                events.append(self._event("confirmed", track))
            elif track.is_confirmed and track.label != former_label:
                events.append(self._event("relabelled", track))
        lost = [track for track in self.tracks if track.is_lost(self._seconds)]
        return reported, events + self._end(lost)

    def _resumed(self, new: Track, sighting: DetectionArrays) -> Track | None:
        """If a newly reported track turns out to be a hidden one, drop it and return that one.

        An object that comes out of hiding is faint at first, and so starts a track of its own.
        """
        hidden = [own for own in self.tracks if own.is_confirmed]
        hidden = [own for own in hidden if own.last.seconds < new.first_seen]
        former = _pair(hidden, sighting, np.array([FULL_STRENGTH])).get(0)
        if former is None or former.label != new.label:
            return None
        self.tracks.remove(new)
        former.see(new.last._replace(label=new.label), self._step)
        return former

    def _new_objects(
        self, found: DetectionArrays, strengths: np.ndarray, taken: list[int]
    ) -> list[int]:
        """Return the strong detections that are left, less the parts and doubles of others."""
        new: list[int] = []
        for index in sorted(set(np.flatnonzero(strengths >= life.STARTS).tolist()) - set(taken)):
            others = found.take(np.array(taken + new, int))
            box, alike = found.boxes[index], others.boxes[others.labels == found.labels[index]]
            inside = np.maximum(iou(box, alike, within=True), iou(alike, box, within=True))
            if not (inside > PART_INSIDE).any():
                new.append(index)
        return new

    def _end(self, tracks: list[Track]) -> list[TrackEvent]:
        ended = set(tracks)
        self.tracks = [track for track in self.tracks if track not in ended]
        return [self._event("ended", track) for track in tracks if track.is_confirmed]

    def _describe(self, track: Track) -> TrackedDetection:
        category = self._classes[track.label]
        return TrackedDetection(
            category.name,
            category.id,
            track.last.score,
            tuple(track.last.box.tolist()),
            track.label,
            track.track_id,
            track.is_confirmed,
        )

    def _event(self, kind: EventKind, track: Track) -> TrackEvent:
        return TrackEvent(kind, self._describe(track), track.first_seen, track.last.seconds)
