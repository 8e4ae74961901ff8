"""A split's objects beside a detector's output, under one protocol's rules."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from uavkernels.data.dataset import DetectionArrays, Split
from uavkernels.metrics.ignored_regions import is_covered
from uavkernels.metrics.matching import (
    Pairs,
    match,
    overlapping_pairs,
    places_in_groups,
    run_starts,
)
from uavkernels.metrics.protocols import ANY_SIZE, DOTA, VISDRONE, protocol_named

FALSE, TRUE, UNCOUNTED = 0, 1, 2
IMAGES_AT_ONCE = 128  # So that matching stays in the cache, however large the set.


class Comparison:
    """`found` has an entry for each image, whose labels are -1 where they are of no class.

    The detections are kept by class, and then by falling score.
    """

    def __init__(
        self, split: Split, found: Sequence[DetectionArrays], protocol: str | None = None
    ) -> None:
        self.split, self.protocol = split, protocol_named(protocol or split.protocol)
        self.present = np.ones(len(split.boxes), dtype=bool)
        self.object_images = np.repeat(np.arange(len(split)), np.diff(split.starts))
        if self.protocol is VISDRONE:
            found = [self._outside_regions(*pair) for pair in enumerate(found)]
        # An object that excuses any number of detections.
        self.ignore_mask = split.crowd | (split.difficult & (self.protocol is DOTA))

        boxes, scores, labels = map(np.concatenate, zip(*found, strict=True))
        images = np.repeat(np.arange(len(found)), [len(image.scores) for image in found])
        order = np.lexsort((_by_id(split.ids)[images], -scores, labels))
        self.scores, self.labels = scores[order].astype(float), labels[order]
        self._areas = (boxes[:, 2:] - boxes[:, :2]).clip(0).prod(1)[order]
        self.class_starts = np.searchsorted(self.labels, np.arange(len(split.classes) + 1))
        # What a cap applies to: VisDrone's to an image's rows as they were written.
        if self.protocol is VISDRONE:
            self._places = places_in_groups(images)[order]
        else:
            self._places = places_in_groups(self.labels * len(split) + images[order])
        pairs = self._find_pairs(found)
        place_of = np.empty_like(order)
        place_of[order] = np.arange(len(order))
        self._pairs = pairs._replace(detections=place_of[pairs.detections])
        self._blocks = list(self._candidates())

    def counted(self, sizes: tuple[float, float] = ANY_SIZE) -> np.ndarray:
        """The objects that there are to find."""
        is_of_size = (self.split.areas >= sizes[0]) & (self.split.areas <= sizes[1])
        return self.present & is_of_size & (~self.ignore_mask | (self.protocol is VISDRONE))

    def outcomes(self, cap: int | None = None, sizes: tuple[float, float] = ANY_SIZE) -> np.ndarray:
        """(thresholds, detections) of FALSE, TRUE and UNCOUNTED. By default at the usual cap."""
        within_cap = self._within(cap)
        thresholds, ignored = (
            np.array(self.protocol.thresholds),
            self.ignore_mask | ~self.counted(sizes),
        )
        counts = within_cap & (self._areas >= sizes[0]) & (self._areas <= sizes[1])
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

    def confusion(self, threshold: float) -> np.ndarray:
        """Counts by true and detected class at IoU 0.5. The last of each stands for none."""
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
        counts = (objects < 0) | ~self.ignore_mask[objects]
        missed = self.counted()
        missed[objects[counts & (objects >= 0)]] = False

        matrix = np.zeros((len(self.split.classes) + 1,) * 2, dtype=int)
        true = np.where(objects < 0, -1, self.split.labels[objects])
        np.add.at(matrix, (true[counts], self.labels[kept][counts]), 1)
        np.add.at(matrix, (self.split.labels[missed], -1), 1)
        return matrix

    def _candidates(self) -> Iterator[tuple[slice, Pairs]]:
        """Each block of images' objects, and the pairs that may match, numbered from its first."""
        firsts = np.append(self.split.starts[:-1:IMAGES_AT_ONCE], len(self.split.boxes))
        block_of = self.object_images[self._pairs.objects] // IMAGES_AT_ONCE
        bounds = np.searchsorted(block_of, np.arange(len(firsts)))
        for (first, end), own in zip(pairwise(firsts), pairwise(bounds), strict=True):
            pairs = self._pairs.take(np.arange(*own))
            pairs = pairs.take(self.labels[pairs.detections] == self.split.labels[pairs.objects])
            if self.protocol is DOTA:  # A detection has one object, whether or not that is free.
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

    def _find_pairs(self, found: Sequence[DetectionArrays]) -> Pairs:
        """Of any two classes, with detections numbered as they were given."""
        is_dota, first = self.protocol is DOTA, 0
        grow = np.array([0.0, 0, is_dota, is_dota])  # Its boxes include their last pixel.
        parts = [Pairs(np.zeros(0, dtype=int), np.zeros(0, dtype=int), np.zeros(0))]
        for image, (boxes, _, _) in enumerate(found):
            rows = self.split.starts[image] + np.flatnonzero(self.present[self.split.rows(image)])
            if len(boxes) and len(rows):
                crowd = self.split.crowd[rows] & (not is_dota)
                own = overlapping_pairs(boxes + grow, self.split.boxes[rows] + grow, crowd)
                parts.append(Pairs(own.detections + first, rows[own.objects], own.overlaps))
            first += len(boxes)
        return Pairs(*map(np.concatenate, zip(*parts, strict=True)))


def _by_id(ids: np.ndarray) -> np.ndarray:
    """Each image's place in the order of the ids, by which pycocotools breaks ties in score."""
    return np.argsort(np.lexsort((ids, np.char.str_len(ids) * np.char.isdecimal(ids))))
