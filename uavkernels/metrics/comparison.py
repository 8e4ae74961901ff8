"""A split's objects beside a detector's output, under one protocol's rules."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from uavkernels.data.boxes import area, iou
from uavkernels.data.dataset import DetectionArrays, Split
from uavkernels.metrics.ignored_regions import is_covered
from uavkernels.metrics.matching import (
    LOWEST_OVERLAP,
    Pairs,
    match,
    overlapping_pairs,
    pairs_by_centre,
    places_in_groups,
    run_starts,
)
from uavkernels.metrics.protocols import ANY_SIZE, protocol_named

FALSE, TRUE, UNCOUNTED = 0, 1, 2
IMAGES_AT_ONCE = 128  # So that matching stays in the cache, however large the set.


class Verdicts(NamedTuple):
    """What became of the detections and objects that count, as indices."""

    detections: np.ndarray
    objects: np.ndarray  # The one that each detection found, or -1.
    missed: np.ndarray  # Objects.


class Comparison:
    """`found` has an entry for each image, whose labels are -1 where they are of no class.

    The detections are kept by class, and then by falling score.
    """

    def __init__(
        self, split: Split, found: Sequence[DetectionArrays], protocol: str | None = None
    ) -> None:
        self.protocol = rules = protocol_named(protocol or split.protocol)
        if rules.counts_boxes_without_area:
            split = _with_boxes_without_area(split)
        self.split = split
        self.present = np.ones(len(split.boxes), dtype=bool)
        self.object_images = np.repeat(np.arange(len(split)), np.diff(split.starts))
        if rules.masks_regions:
            found = [self._outside_regions(*pair) for pair in enumerate(found)]
        # The objects that absorb any number of detections, which then don't count.
        self.ignore_mask = split.crowd | (split.difficult & rules.ignores_difficult)

        boxes, scores, labels = map(np.concatenate, zip(*found, strict=True))
        images = np.repeat(np.arange(len(found)), [len(image.scores) for image in found])
        order = np.lexsort((_by_id(split.ids)[images], -scores, labels))
        self.scores, self.labels = scores[order].astype(float), labels[order]
        self.boxes, self.images, self._areas = boxes[order], images[order], area(boxes)[order]
        in_dont_care = [self._is_in_dont_care(*pair) for pair in enumerate(found)]
        self._in_dont_care = np.concatenate(in_dont_care)[order]
        self.class_starts = np.searchsorted(self.labels, np.arange(len(split.classes) + 1))
        # Each detection's place among those that a cap applies to.
        if rules.caps_first_rows:
            self._places = places_in_groups(images)[order]
        else:
            self._places = places_in_groups(self.labels * len(split) + images[order])
        pairs = self._find_pairs(found)
        place_of = np.empty_like(order)
        place_of[order] = np.arange(len(order))
        self._pairs = pairs._replace(detections=place_of[pairs.detections])
        self._blocks = list(self._candidates())

    def counted(self, sizes: tuple[float, float] = ANY_SIZE) -> np.ndarray:
        """Return which objects there are to find."""
        is_of_size = (self.split.areas >= sizes[0]) & (self.split.areas <= sizes[1])
        return self.present & is_of_size & (~self.ignore_mask | self.protocol.crowds_are_missed)

    def outcomes(self, cap: int | None = None, sizes: tuple[float, float] = ANY_SIZE) -> np.ndarray:
        """Return FALSE, TRUE or UNCOUNTED as (thresholds, detections), at the cap or the last."""
        within_cap = self._within(cap)
        thresholds, ignored = (
            np.array(self.protocol.thresholds),
            self.ignore_mask | ~self.counted(sizes),
        )
        is_of_size = (self._areas >= sizes[0]) & (self._areas <= sizes[1])
        counts = within_cap & is_of_size & ~self._in_dont_care
        outcomes = (
            np.where(counts, FALSE, UNCOUNTED).astype(np.int8)[:, None].repeat(len(thresholds), 1)
        )
        for rows, pairs in self._blocks:
            pairs = pairs.take(within_cap[pairs.detections])
            detections, matched = match(pairs, thresholds, ignored[rows], self.ignore_mask[rows])
            by_object = np.where(ignored[rows], UNCOUNTED, TRUE).astype(np.int8)
            outcomes[detections] = np.where(
                matched.T < 0, outcomes[detections], by_object[matched.T]
            )
        return np.ascontiguousarray(outcomes.T)

    def judge(self, threshold: float) -> Verdicts:
        """Match the detections from a score on by the loosest threshold, whatever their classes."""
        kept = np.flatnonzero(self._within(None) & (self.scores >= threshold) & (self.labels >= 0))
        kept = kept[np.argsort(-self.scores[kept], kind="stable")]
        turn = np.full(len(self.scores), -1)
        turn[kept] = np.arange(len(kept))
        pairs = self._pairs._replace(detections=turn[self._pairs.detections])
        lowest = np.array(self.protocol.thresholds[:1])
        takers, (taken,) = match(
            pairs.take(pairs.detections >= 0), lowest, self.ignore_mask, self.ignore_mask
        )
        objects = np.full(len(kept), -1)
        objects[takers] = taken
        counts = np.where(objects < 0, ~self._in_dont_care[kept], ~self.ignore_mask[objects])
        missed = self.counted()
        missed[objects[counts & (objects >= 0)]] = False
        return Verdicts(kept[counts], objects[counts], np.flatnonzero(missed))

    def confusion(self, threshold: float) -> np.ndarray:
        """Return counts by true and detected class. The last of each stands for none."""
        detections, objects, missed = self.judge(threshold)
        matrix = np.zeros((len(self.split.classes) + 1,) * 2, dtype=int)
        true = np.where(objects < 0, -1, self.split.labels[objects])
        np.add.at(matrix, (true, self.labels[detections]), 1)
        np.add.at(matrix, (self.split.labels[missed], -1), 1)
        return matrix

    def capped_images(self) -> np.ndarray:
        """Return the images that lost detections to the cap, and may have lost objects with them.

        Most images have weak detections to spare, which the cap cuts at no cost.
        """
        pairs, is_cut = self._pairs, ~self._within(None)
        fits = self.labels[pairs.detections] == self.split.labels[pairs.objects]
        cut, kept = (
            pairs.objects[fits & (is_cut[pairs.detections] == own)] for own in (True, False)
        )
        lost = np.setdiff1d(cut, kept)
        crowded = np.flatnonzero(np.diff(self.split.starts) > max(self.protocol.caps, default=0))
        return np.union1d(
            self.object_images[lost[self.counted()[lost]]],
            np.intersect1d(crowded, self.images[is_cut]),
        )

    def _candidates(self) -> Iterator[tuple[slice, Pairs]]:
        """Yield each block of images' objects, and its possible pairs, numbered from its first."""
        firsts = np.append(self.split.starts[:-1:IMAGES_AT_ONCE], len(self.split.boxes))
        block_of = self.object_images[self._pairs.objects] // IMAGES_AT_ONCE
        bounds = np.searchsorted(block_of, np.arange(len(firsts)))
        for (first, end), own in zip(pairwise(firsts), pairwise(bounds), strict=True):
            pairs = self._pairs.take(np.arange(*own))
            pairs = pairs.take(self.labels[pairs.detections] == self.split.labels[pairs.objects])
            if self.protocol.best_object_only:
                order = np.lexsort((pairs.objects, -pairs.overlaps, pairs.detections))
                pairs = pairs.take(order[run_starts(pairs.detections[order])])
            yield slice(first, end), pairs._replace(objects=pairs.objects - first)

    def _within(self, cap: int | None) -> np.ndarray:
        return self._places < (cap or max(self.protocol.caps, default=np.inf))

    def _outside_regions(self, image: int, found: DetectionArrays) -> DetectionArrays:
        regions, rows = self.split.regions_of(image), self.split.rows(image)
        if len(regions) == 0:
            return found
        size = self.split.sizes[image]
        self.present[rows] = ~is_covered(self.split.boxes[rows], regions, size)
        return found.take(~is_covered(found.boxes, regions, size))

    def _is_in_dont_care(self, image: int, found: DetectionArrays) -> np.ndarray:
        """Return which detections lie half inside a DontCare region, as COCO does for crowds.

        On a raster, all but the scored ground is such a region too.
        """
        _, regions, is_dont_care = self.split.regions.in_image(image)
        shares = iou(found.boxes[:, None], regions[is_dont_care], within=True)
        is_inside = shares.max(1, initial=0) >= LOWEST_OVERLAP
        patch = self.split.patches.get(image)
        return is_inside if patch is None else is_inside | ~patch.holds(found.boxes)

    def _find_pairs(self, found: Sequence[DetectionArrays]) -> Pairs:
        """Return overlapping pairs of any two classes, with detections in the order given."""
        grow, first = np.array([0.0, 0, 1, 1]) * self.protocol.last_pixel_included, 0
        parts = [Pairs(np.zeros(0, dtype=int), np.zeros(0, dtype=int), np.zeros(0))]
        for image, (boxes, _, _) in enumerate(found):
            rows = self.split.starts[image] + np.flatnonzero(self.present[self.split.rows(image)])
            if len(boxes) and len(rows):
                if self.protocol.hits_by_centre:
                    own = pairs_by_centre(boxes, self.split.boxes[rows])
                else:
                    crowd = self.split.crowd[rows] & self.protocol.crowds_overlap_by_share
                    own = overlapping_pairs(boxes + grow, self.split.boxes[rows] + grow, crowd)
                parts.append(Pairs(own.detections + first, rows[own.objects], own.overlaps))
            first += len(boxes)
        return Pairs(*map(np.concatenate, zip(*parts, strict=True)))


def _with_boxes_without_area(split: Split) -> Split:
    """Return the split with those boxes as objects, after each image's others."""
    images, boxes, labels = (array[split.without_area.values >= 0] for array in split.without_area)
    places = split.starts[images + 1]
    return replace(
        split,
        starts=split.starts + np.searchsorted(images, np.arange(len(split) + 1)),
        boxes=np.insert(split.boxes, places, boxes, axis=0),
        labels=np.insert(split.labels, places, labels),
        areas=np.insert(split.areas, places, 0),
        crowd=np.insert(split.crowd, places, False),
        difficult=np.insert(split.difficult, places, False),
    )


def _by_id(ids: np.ndarray) -> np.ndarray:
    """Return each image's place in the order of the ids, by which pycocotools breaks ties."""
    return np.argsort(np.lexsort((ids, np.char.str_len(ids) * np.char.isdecimal(ids))))
