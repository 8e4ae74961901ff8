"""Matches the detections of two overlapping photos, whose positions disagree by metres.

GPS and compass errors move all of a photo's points together. Once that movement is found and taken
out, an object lies far nearer to itself than to its neighbours.
"""

from typing import NamedTuple, Self

import numpy as np
from scipy.spatial import KDTree

from uavkernels.data.boxes import centre
from uavkernels.data.camera import Camera
from uavkernels.runtime.results import Result

_MOST_SHIFT = 10.0  # Metres by which two photos may disagree.
_TURNS = np.radians(np.arange(-6, 7, 2))  # Those that are tried between two photos.
_AGREEMENT = 0.6  # Metres within which two pairs are taken to show the same shift.
_MOST_RESIDUAL = 3.0  # Metres by which a pair may differ once the photos are aligned.
_VOTERS, _CHOICES = 24, 96  # So many points each propose the shifts to so many near them.
_LEAST_TO_TURN = 4  # Pairs, from which a turn and a scale are fitted as well as a shift.
_LAYER_GAP = 1000.0


class Sightings(NamedTuple):
    """Holds the detections of one photo that have a position."""

    camera: Camera
    indices: np.ndarray  # Their places among its detections (N,).
    points: np.ndarray  # Their ground points (N, 3).
    classes: np.ndarray  # Their classes' numbers (N,).

    @classmethod
    def of(cls, photo: Result, class_numbers: dict[str, int]) -> Self:
        """Project a photo's detections, and give each new class the next number."""
        assert isinstance(photo.georeference, Camera)
        points = photo.georeference.to_ground(centre(photo.xyxy))
        classes = [class_numbers.setdefault(d.label, len(class_numbers)) for d in photo.detections]
        indices = np.flatnonzero(np.isfinite(points[:, 0]))
        return cls(photo.georeference, indices, points[indices], np.array(classes, int)[indices])


def match_sightings(one: Sightings, other: Sightings) -> np.ndarray:
    """Return pairs (M, 2) of places in the two photos' sightings that are of the same object."""
    pairs = np.empty((0, 2), int)
    if len(one.points) == 0 or len(other.points) == 0:
        return pairs
    # As complex numbers, a shift is a sum, and a turn with a scale is a product.
    to_plane = (1, 1j) @ one.camera.north_east_down[:2]
    ours, theirs = ((own.points - one.camera.eye) @ to_plane for own in (one, other))
    tree = KDTree(_in_layers(theirs, other.classes))
    aligned = _align(one, other, ours, theirs, tree)
    if aligned is None:
        return pairs
    pairs = _mutual_nearest(_in_layers(aligned, one.classes), tree)
    if len(pairs) >= _LEAST_TO_TURN:
        terms = np.column_stack([ours, np.ones(len(ours))])
        fitted = np.linalg.lstsq(terms[pairs[:, 0]], theirs[pairs[:, 1]], rcond=None)[0]
        pairs = _mutual_nearest(_in_layers(terms @ fitted, one.classes), tree)
    return pairs


def _in_layers(places: np.ndarray, layers: np.ndarray) -> np.ndarray:
    """Return points (N, 3) of which only those in one layer, such as a class, are ever near."""
    return np.column_stack([places.real, places.imag, layers * _LAYER_GAP])


def _align(
    one: Sightings, other: Sightings, ours: np.ndarray, theirs: np.ndarray, tree: KDTree
) -> np.ndarray | None:
    """Turn and shift our points as most near pairs agree to, or return None if there is no pair."""
    shared = np.minimum(one.camera.view_quality(one.points), other.camera.view_quality(one.points))
    voters = np.argsort(-shared, kind="stable")[:_VOTERS]
    queries = _in_layers(ours[voters], one.classes[voters])
    distances, choices = tree.query(queries, _CHOICES, distance_upper_bound=_MOST_SHIFT)
    rows, columns = np.nonzero(np.isfinite(distances))
    starts, ends = voters[rows], choices[rows, columns]
    # Objects on either side of a border between photos that do not overlap are not one.
    middles = (one.points[starts] + other.points[ends]) / 2
    in_both = (one.camera.view_quality(middles) > 0) & (other.camera.view_quality(middles) > 0)
    starts, ends = starts[in_both], ends[in_both]
    if len(starts) == 0:
        return None
    pivot = ours[starts].mean()
    turned = (ours - pivot) * np.exp(1j * _TURNS[:, None]) + pivot
    shifts = (theirs[ends] - turned[:, starts]).ravel()
    turns = np.repeat(np.arange(len(_TURNS)), len(starts))
    agreeing = KDTree(_in_layers(shifts, turns)).query_pairs(_AGREEMENT, output_type="ndarray")
    closeness = 1 - np.abs(shifts[agreeing[:, 0]] - shifts[agreeing[:, 1]]) / _AGREEMENT
    votes = 1 + np.bincount(agreeing.ravel(), np.repeat(closeness, 2), len(shifts))
    # In an orchard a shift by a whole row gets as many votes, so smaller movements are preferred.
    movement = (np.abs(shifts) / _MOST_SHIFT) ** 2 + _TURNS[turns] ** 2
    best = np.argmax(votes * np.exp(-movement))
    return turned[turns[best]] + shifts[best]


def _mutual_nearest(ours: np.ndarray, tree: KDTree) -> np.ndarray:
    distances, nearest = tree.query(ours, distance_upper_bound=_MOST_RESIDUAL)
    near = np.flatnonzero(np.isfinite(distances))
    _, back = KDTree(ours).query(tree.data[nearest[near]])
    return np.column_stack([near, nearest[near]])[back == near]
