"""Greedy matching of detections to objects, for all images and IoU thresholds at once."""

from typing import NamedTuple

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from uavkernels.data.boxes import centre, iou, long_side
from uavkernels.data.duplicates import pairs_within

LOWEST_OVERLAP = 0.5


class Pairs(NamedTuple):
    detections: np.ndarray
    objects: np.ndarray
    overlaps: np.ndarray

    def take(self, which: np.ndarray) -> "Pairs":
        return Pairs(*(array[which] for array in self))


def overlapping_pairs(found: np.ndarray, true: np.ndarray, crowd: np.ndarray) -> Pairs:
    """One image's pairs of corners that overlap by half or more.

    That is IoU or, with a crowd, the share of the detection that lies inside it.
    """
    single, crowds = np.flatnonzero(~crowd), np.flatnonzero(crowd)
    sides = (found[:, 2:] - found[:, :2]).clip(0)
    # At such an IoU a detection holds its object's centre, so a scene's pairs are never all formed.
    near = KDTree((true[single, :2] + true[single, 2:]) / 2).query_ball_point(
        found[:, :2] + sides / 2, 0.501 * sides.max(1), p=np.inf, return_sorted=False
    )
    everyone = np.arange(len(found))
    rows = np.append(everyone.repeat(list(map(len, near))), everyone.repeat(len(crowds)))
    candidates = np.array([index for indices in near for index in indices], dtype=int)
    columns = np.append(single[candidates], np.tile(crowds, len(found)))

    overlaps = iou(found[rows], true[columns], within=crowd[columns])
    return Pairs(rows, columns, overlaps).take(overlaps >= LOWEST_OVERLAP)


def pairs_by_centre(found: np.ndarray, true: np.ndarray) -> Pairs:
    """Return one image's pairs of corners in which the detection's centre is in the object's box.

    Their `overlaps` fall from 1 toward 0 with the distance between the two centres.
    """
    centres, true_centres = centre(found), centre(true)
    columns, rows = pairs_within(true, found, 0.501 * long_side(true))

    is_inside = (true[columns, :2] <= centres[rows]) & (centres[rows] <= true[columns, 2:])
    distances = np.linalg.norm(centres[rows] - true_centres[columns], axis=1)
    return Pairs(rows, columns, 1 / (1 + distances)).take(is_inside.all(1))


def run_starts(keys: np.ndarray) -> np.ndarray:
    """Where each run of equal keys starts."""
    return np.flatnonzero(np.append(len(keys) > 0, keys[1:] != keys[:-1]))


def places_in_groups(groups: np.ndarray) -> np.ndarray:
    """For each item, how many earlier ones share its group."""
    order = np.argsort(groups, kind="stable")
    starts, places = run_starts(groups[order]), np.empty(len(groups), dtype=int)
    places[order] = np.arange(len(groups)) - starts.repeat(np.diff(starts, append=len(groups)))
    return places


def match(
    pairs: Pairs, thresholds: np.ndarray, ignored: np.ndarray, shared: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The pairs' detections, and for each threshold the object that each takes, or -1.

    Lower indices choose first. Each takes the free object that it overlaps most, the later of
    equals, and an `ignored` one only for want of another. A `shared` object stays free.
    """
    detections, own = np.unique(pairs.detections, return_inverse=True)
    taken = np.zeros((len(thresholds), len(ignored)), dtype=bool)
    matched = np.full((len(thresholds), len(detections)), -1, dtype=np.int32)
    if len(detections) == 0:
        return detections, matched

    # Detections with no chain of objects between them cannot compete, and so choose together.
    rivals = ~shared[pairs.objects]
    links = own[rivals], len(detections) + pairs.objects[rivals]
    graph = coo_array((np.ones(rivals.sum()), links), shape=(len(detections) + len(ignored),) * 2)
    turn = places_in_groups(connected_components(graph, directed=False)[1][: len(detections)])[own]
    order = np.lexsort((-pairs.objects, -pairs.overlaps, ignored[pairs.objects], own, turn))
    for rows in np.split(order, run_starts(turn[order])[1:]):
        objects, firsts = pairs.objects[rows], run_starts(own[rows])
        is_open = (pairs.overlaps[rows] >= thresholds[:, None]) & ~taken[:, objects]
        places = np.where(is_open, np.arange(len(rows), dtype=np.int32), len(rows))
        best = np.minimum.reduceat(places, firsts, axis=1)
        level, chooser = np.nonzero(best < len(rows))
        chosen = objects[best[level, chooser]]
        matched[level, own[rows[firsts[chooser]]]] = chosen
        taken[level, chosen] = ~shared[chosen]
    return detections, matched
