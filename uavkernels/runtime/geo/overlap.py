"""Counts an object once, however many photos show it.

Each piece of ground belongs to the photo that shows it best, and only that photo's detections
count there. GPS error would put an object near a border on both sides of it, or on neither. So
neighbouring photos' detections are matched first, and all of an object's go to one side together.
"""

import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy.spatial import Delaunay, KDTree

from uavkernels.data.camera import LEAST_DEPRESSION, Camera
from uavkernels.runtime.geo.matching import Sightings, match_sightings
from uavkernels.runtime.results import Result


def count_once(photos: Sequence[Result]) -> list[Result]:
    """Leave each object in only one of the photos that show it.

    Args:
        photos: Results whose georeference is a `Camera`. Those with no detections own ground too.

    Returns:
        The same results, each with only the detections that have a position and count.
    """
    class_numbers: dict[str, int] = {}  # By name, as runs of two models may share a folder.
    seen = [Sightings.of(photo, class_numbers) for photo in photos]
    photo_of = np.repeat(np.arange(len(seen)), [len(own.points) for own in seen])
    if len(photo_of) == 0:
        return [replace(photo, detections=[]) for photo in photos]
    starts = np.searchsorted(photo_of, np.arange(len(seen) + 1))
    object_of = _link(seen, starts, photo_of)
    points = np.concatenate([own.points for own in seen])
    _, first, object_of = np.unique(object_of, return_index=True, return_inverse=True)
    sums = np.column_stack([np.bincount(object_of, column) for column in points.T])
    places = sums / np.bincount(object_of)[:, None]
    owners = _find_owners(places, [own.camera for own in seen], photo_of[first])
    counts = np.split(owners[object_of] == photo_of, starts[1:-1])
    return [
        replace(photo, detections=[photo.detections[index] for index in own.indices[kept]])
        for photo, own, kept in zip(photos, seen, counts, strict=True)
    ]


def _link(seen: list[Sightings], starts: np.ndarray, photo_of: np.ndarray) -> np.ndarray:
    """Give each sighting a number, which those of one object share."""
    found = [np.empty((0, 2), int)]
    for one, other in _neighbours([own.camera for own in seen]):
        found.append(match_sightings(seen[one], seen[other]) + starts[[one, other]])
    links = np.concatenate(found)
    # Matches err most near a photo's edges, so those between central sightings are made first.
    quality = np.concatenate([own.camera.view_quality(own.points) for own in seen])
    links = links[np.argsort(-quality[links].min(axis=1), kind="stable")]
    object_of = list(range(len(photo_of)))
    # For each object, its sighting in each photo.
    members = [{photo: sighting} for sighting, photo in enumerate(photo_of.tolist())]
    for one, other in links.tolist():
        small, large = sorted((object_of[one], object_of[other]), key=lambda own: len(members[own]))
        # Two sightings in one photo are two objects, however near each other they lie.
        if small != large and members[small].keys().isdisjoint(members[large].keys()):
            for sighting in members[small].values():
                object_of[sighting] = large
            members[large] |= members[small]
            members[small] = {}
    return np.array(object_of)


def _neighbours(cameras: list[Camera]) -> list[tuple[int, int]]:
    """List the pairs of photos whose ground borders, which are about three for each photo."""
    if len(cameras) < 5:
        return list(itertools.combinations(range(len(cameras)), 2))
    middles = np.array([_footprint(camera)[0] for camera in cameras])
    flat = (middles - middles[0]) @ cameras[0].north_east_down[:2].T
    # "QJ" copes with photos that lie on one line, or at one point.
    triangles = np.sort(Delaunay(flat, qhull_options="QJ").simplices)
    sides = np.unique(triangles[:, [(0, 1), (0, 2), (1, 2)]].reshape(-1, 2), axis=0)
    # Along the survey's rim, thin triangles join photos that have others between them.
    between, _ = KDTree(flat).query(flat[sides].mean(axis=1))
    is_direct = between >= np.linalg.norm(flat[sides[:, 0]] - flat[sides[:, 1]], axis=1) / 4
    return [(one, other) for one, other in sides[is_direct].tolist()]


def _footprint(camera: Camera) -> tuple[np.ndarray, float]:
    """Return the middle and the radius of a circle around the ground that a photo shows."""
    shares = np.array([(0.5, 0.5), (0, 0), (0, 1), (1, 0), (1, 1)])
    points = camera.to_ground(shares * (camera.width, camera.height))
    if np.isnan(points).any():
        return camera.eye, camera.altitude / np.sin(np.radians(LEAST_DEPRESSION))
    return points[0], np.linalg.norm(points - points[0], axis=1).max()


def _find_owners(places: np.ndarray, cameras: list[Camera], finders: np.ndarray) -> np.ndarray:
    """Return the photo that shows each place best, or its finder if it is at the very edge."""
    owners, best, tree = finders.copy(), np.zeros(len(places)), KDTree(places)
    for number, camera in enumerate(cameras):
        near = np.array(tree.query_ball_point(*_footprint(camera)), int)
        quality = camera.view_quality(places[near])
        is_better = quality > best[near]
        owners[near[is_better]], best[near[is_better]] = number, quality[is_better]
    return owners
