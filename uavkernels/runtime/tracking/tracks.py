"""The life of one track: its class, and when it is reported, raises its alert and ends."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from uavkernels.data.boxes import centre, long_side
from uavkernels.runtime.tracking.motion import Motion

# A detection's strength is its score over the threshold, so that these suit any model.
CARRIES = 0.55  # The least strength that carries a track on,
STARTS = 0.85  # and that starts one.

# Clutter stays in its place, so an object that moves against the background gets more credit.
CREDIT_FOR_MOVING = 0.3
CREDIT_SECONDS = 0.5  # A track's credit is its mean strength over about this time.
REPORTS = 1.05  # The credit from which a track is reported,
REPORTS_AT_ONCE = 1.15  # even at its first sighting,
HIDES = 0.95  # and below which one that is not confirmed is hidden again.

# A sighting counts towards an alert from this strength on, and in full from a margin above it.
# Lamps and masts score near the threshold for as long as they are in view, but never move.
COUNTS_MOVING, COUNTS_STILL, FULL_MARGIN = 0.9, 1.15, 0.12
CONFIRMING_SECONDS = 0.3  # Of sightings that count in full.
CONFIRMING_SIGHTINGS = 3
# What is still and faint after the first of these times needs up to the second in addition.
SETTLING_SECONDS, MOST_DOUBT = 1.0, 0.5
LONGEST_STEP = 0.2  # Seconds. One frame counts for no more, however long ago the last one was.
VOTE_SECONDS = 5.0  # Votes for a class fade over about this time, so a mistake does not last.
RELABELLING_LEAD = 1.5  # How many times the votes of a confirmed track's class another one needs.


class Patience(NamedTuple):
    """Holds the seconds for which a track may go unseen, and without a strong sighting."""

    unseen: float
    weak: float


NEW_PATIENCE, REPORTED_PATIENCE = Patience(0.1, 0.3), Patience(1.2, 2.0)
CONFIRMED_PATIENCE = Patience(5.0, 10.0)


class Sighting(NamedTuple):
    """Holds a detection, with its strength, its class index and its frame's seconds."""

    box: np.ndarray
    score: float
    strength: float
    label: int
    seconds: float


class Track:
    """Follows one object, from a first sighting that is strong enough.

    Attributes:
        motion: Where it is expected.
        track_id: Its identity, or 0 until it is first reported.
        label: The index of the class that it has been seen as most, by score and time.
        is_reported: Whether its sightings are believable enough to be shown.
        is_confirmed: Whether there has been enough evidence of its class for an alert.
        first_seen: The seconds of its first sighting.
        last: Its last sighting.
    """

    def __init__(self, first: Sighting) -> None:
        self.motion = Motion(centre(first.box), float(long_side(first.box)))
        self.track_id, self.label, self.last = 0, first.label, first
        self.is_reported, self.is_confirmed = first.strength >= REPORTS_AT_ONCE, False
        self.first_seen = self._last_strong = first.seconds
        self._sightings, self._credit = 1, first.strength
        self._votes: defaultdict[int, float] = defaultdict(float)  # By class.
        self._evidence = 0.0  # In seconds.

    def see(self, sighting: Sighting, step: float) -> None:
        """Take in a further sighting, in a frame that came `step` seconds after the last one."""
        box, _, strength, label, seconds = sighting
        step = min(step, LONGEST_STEP)
        self.motion.correct(centre(box), float(long_side(box)))
        self.last, self._sightings = sighting, self._sightings + 1
        if strength >= STARTS:
            self._last_strong = seconds

        for known in self._votes:
            self._votes[known] *= 1 - step / VOTE_SECONDS
        self._votes[label] += strength * step
        lead = RELABELLING_LEAD if self.is_confirmed else 1
        if self._votes[label] > lead * self._votes[self.label]:
            self.label, self._evidence = label, 0.0

        self._credit += (strength - self._credit) * max(1 / self._sightings, step / CREDIT_SECONDS)
        credit = self._credit + CREDIT_FOR_MOVING * self.motion.is_moving
        self.is_reported = credit >= (HIDES if self.is_reported else REPORTS)

        # A sighting as another class speaks against this one, the more so the surer it is.
        counts = COUNTS_MOVING if self.motion.is_moving else COUNTS_STILL
        weight = min((strength - counts) / FULL_MARGIN, 1)
        self._weigh(weight if label == self.label else -abs(weight), step)
        is_sure = self._evidence >= CONFIRMING_SECONDS and self._sightings >= CONFIRMING_SIGHTINGS
        self.is_confirmed |= is_sure
        self.is_reported |= self.is_confirmed

    def miss(self, step: float) -> None:
        """Note that it was looked for in vain, in a frame that came `step` after the last one."""
        self._weigh(-1, min(step, LONGEST_STEP))

    def is_lost(self, seconds: float) -> bool:
        """Return whether it is to be given up."""
        patience = NEW_PATIENCE
        if self.track_id:
            patience = CONFIRMED_PATIENCE if self.is_confirmed else REPORTED_PATIENCE
        unseen, weak = seconds - self.last.seconds, seconds - self._last_strong
        return unseen > patience.unseen or weak > patience.weak

    def _weigh(self, weight: float, step: float) -> None:
        """Evidence has a floor, so a drone that was faint for long still alerts soon."""
        is_settled = self.last.seconds - self.first_seen > SETTLING_SECONDS
        floor = -MOST_DOUBT if is_settled and not self.motion.is_moving else 0
        self._evidence = max(floor, self._evidence + max(weight, -0.5) * step)
