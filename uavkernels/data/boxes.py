"""Arithmetic on boxes, which are NumPy arrays whose last axis is x0, y0, x1, y1."""

import numpy as np


def from_corner_and_sides(boxes: np.ndarray) -> np.ndarray:
    """Return (N, 4) corners, given left, top, width and height."""
    return np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]])


def around_rotated(boxes: np.ndarray, degrees: np.ndarray) -> np.ndarray:
    """Return the upright box around each of (N, 4) boxes, once it is turned about its centre."""
    if not degrees.any():
        return boxes
    angles = np.radians(degrees)[:, None]
    centres, halves = (boxes[:, :2] + boxes[:, 2:]) / 2, (boxes[:, 2:] - boxes[:, :2]) / 2
    reach = abs(np.cos(angles)) * halves + abs(np.sin(angles)) * halves[:, ::-1]
    turned = np.hstack([centres - reach, centres + reach]).round(6)
    return np.where(angles == 0, boxes, turned)


def centre(boxes: np.ndarray) -> np.ndarray:
    """Return each box's centre, as x and y."""
    return (boxes[..., :2] + boxes[..., 2:]) / 2


def long_side(boxes: np.ndarray) -> np.ndarray:
    """Return the longer of each box's width and height."""
    return (boxes[..., 2:] - boxes[..., :2]).max(-1)


def widened(boxes: np.ndarray, least_side: float) -> np.ndarray:
    """Return the boxes with each side that is too short stretched about its centre."""
    halves = np.maximum(boxes[..., 2:] - boxes[..., :2], least_side) / 2
    return np.concatenate([centre(boxes) - halves, centre(boxes) + halves], axis=-1)


def area(boxes: np.ndarray) -> np.ndarray:
    """Return each box's area, which is 0 if a side is negative."""
    return _area_between(boxes[..., :2], boxes[..., 2:])


def _area_between(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    sides = np.maximum(high - low, 0)
    return sides[..., 0] * sides[..., 1]


def iou(first: np.ndarray, second: np.ndarray, within: np.ndarray | bool = False) -> np.ndarray:
    """Return the intersection over union of boxes whose leading axes broadcast.

    Where `within` is true, the intersection is taken over the first box's area alone.
    """
    low = np.maximum(first[..., :2], second[..., :2])
    high = np.minimum(first[..., 2:], second[..., 2:])
    shared, own = _area_between(low, high), area(first)
    whole = np.where(within, own, own + area(second) - shared)
    return shared / np.where(whole > 0, whole, 1)
