"""Where an object is expected, and how sure that is: a Kalman filter in pixels and seconds."""

import math
from collections.abc import Sequence

import numpy as np

# A near object is both larger and faster in the picture, so these are in units of its side. A
# speck moves and is misplaced by as many pixels as an object of the least side.
LEAST_SIDE = 20.0
PLACING_ERROR = 0.08  # The standard deviation of a detection's centre.
FIRST_SPEED = 12.0  # That of a new object's speed, per second.
AGILITY = 3.0  # That of the change in its speed over one second.
# Now and then an object turns sharply, or the camera jerks against a blank sky. It is then found
# within about this many sides, and so many more for each second that it was not seen.
JERK_SHARE, JERK_REACH, JERK_SPEED = 0.005, 1.5, 10.0
JITTER_RATE = 0.2  # How quickly a track learns that its sightings scatter, as the camera shakes.
LEAST_TRAVEL = 0.4  # An object moves if it has come so far in about the last second.
LONGEST_STRIDE = LEAST_TRAVEL / 2  # That counts: one jump may be a cut, or to another object.
_JERK_SECONDS = 0.1  # Over a shorter time, a surprise is more likely a shake than a new speed.


class Motion:
    """Follows a centre at a nearly constant velocity. Both axes share their variances.

    Attributes:
        centre: The expected x and y.
        side: The object's long side, smoothed over its sightings.
        unseen: The seconds since its last sighting.
    """

    def __init__(self, centre: np.ndarray, side: float) -> None:
        self.centre, self.side, self.unseen = centre, side, 0.0
        self._velocity, self._travel = np.zeros(2), np.zeros(2)
        self._seen_at = centre  # Where the place of its last sighting now lies in the picture.
        self._jitter = 0.0  # How much more its recent sightings have varied than was expected.
        self._centre_variance, self._covariance = (PLACING_ERROR * self._unit) ** 2, 0.0
        self._velocity_variance = (FIRST_SPEED * self._unit) ** 2

    @property
    def _unit(self) -> float:
        return max(self.side, LEAST_SIDE)

    @property
    def is_moving(self) -> bool:
        """Return whether it has lately moved against the background."""
        return math.hypot(*self._travel) > LEAST_TRAVEL * self._unit

    def advance(self, seconds: float, shift: np.ndarray) -> None:
        """Move on by this time, during which the camera has shifted the picture by (x, y)."""
        self.centre = self.centre + seconds * self._velocity + shift
        self._seen_at = self._seen_at + shift
        self.unseen += seconds
        noise = (AGILITY * self._unit) ** 2 * seconds
        self._centre_variance += 2 * seconds * self._covariance
        self._centre_variance += seconds**2 * (self._velocity_variance + noise / 3)
        self._covariance += seconds * (self._velocity_variance + noise / 2)
        self._velocity_variance += noise

    def variances(self) -> tuple[float, float]:
        """Return the variance of a sighting about `centre`, as a rule and after a jerk."""
        usual = self._centre_variance + (PLACING_ERROR * self._unit) ** 2 + self._jitter
        return usual, usual + ((JERK_REACH + JERK_SPEED * self.unseen) * self._unit) ** 2

    def correct(self, centre: np.ndarray, side: float) -> None:
        """Take in a sighting."""
        surprise = centre - self.centre
        squared = float(surprise @ surprise)
        usual, jerked = _log_densities(squared, *self.variances())
        excess = squared / 2 - self.variances()[0]
        if jerked > usual:  # Be as unsure as it takes to explain the sighting.
            per_second = 1 / (self.unseen + _JERK_SECONDS)
            self._centre_variance += squared
            self._covariance += squared * per_second
            self._velocity_variance += squared * per_second**2

        variance = self.variances()[0]
        centre_gain, velocity_gain = self._centre_variance / variance, self._covariance / variance
        self.centre = self.centre + centre_gain * surprise
        stride, self._seen_at = centre - self._seen_at, centre
        stride = stride / max(1, math.hypot(*stride) / (LONGEST_STRIDE * self._unit))
        self._travel = math.exp(-self.unseen) * self._travel + stride
        self._velocity = self._velocity + velocity_gain * surprise
        self._velocity_variance -= velocity_gain * self._covariance
        self._centre_variance *= 1 - centre_gain
        self._covariance *= 1 - centre_gain
        share = JITTER_RATE / (1 + (self.unseen / _JERK_SECONDS) ** 2)
        self._jitter = max(0, self._jitter + share * excess)
        self.side, self.unseen = self.side + (side - self.side) / 3, 0.0


def log_density(motions: Sequence[Motion], centres: np.ndarray) -> np.ndarray:
    """Return how likely each of M objects is to be seen at each of N centres (N, 2).

    The result (M, N) is the logarithm of a probability per square of the object's own side.
    """
    expected = np.array([motion.centre for motion in motions])
    squared = np.square(expected[:, None] - centres).sum(-1)
    usual, jerked = np.array([motion.variances() for motion in motions]).T[..., None]
    units = np.array([[max(motion.side, LEAST_SIDE)] for motion in motions])
    return np.logaddexp(*_log_densities(squared, usual, jerked)) + 2 * np.log(units)


def _log_densities(
    squared: np.ndarray | float, usual: np.ndarray | float, jerked: np.ndarray | float
) -> list[np.ndarray]:
    """Return the log density of a squared distance without a jerk, and with one."""
    return [
        np.log(share / (2 * math.pi * variance)) - squared / (2 * variance)
        for share, variance in ((1 - JERK_SHARE, usual), (JERK_SHARE, jerked))
    ]
