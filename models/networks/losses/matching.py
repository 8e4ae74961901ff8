"""Decides which predictions answer for which objects.

The device works out how well each pair fits, for the whole batch at once. The host then chooses.
"""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np
import torch
import torch.nn.functional as F
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from uavkernels.models.networks.boxes import generalised_iou, iou, to_corners
from uavkernels.models.networks.structures import Matches, Objects, Predictions
from uavkernels.ops.constants import constant

CLASS_COST, L1_COST, GIOU_COST = 2.0, 5.0, 2.0
FOCAL_ALPHA, FOCAL_GAMMA = 0.25, 2.0
_NEIGHBOURS = tuple((x, y) for y in (-1, 0, 1) for x in (-1, 0, 1))


@torch.no_grad()
def matching_costs(heads: Predictions, objects: Objects) -> Tensor:
    """Return the cost (heads, objects, queries) of giving each object each query of its image."""
    logits = heads.logits.mT[:, objects.image, objects.labels]
    scores = logits.sigmoid()
    as_object = (1 - scores) ** FOCAL_GAMMA * F.softplus(-logits)
    as_background = scores**FOCAL_GAMMA * F.softplus(logits)

    # Each coordinate is a plane in memory, which a CPU goes through many times faster.
    planes = torch.cat([heads.boxes, to_corners(heads.boxes)], dim=-1).movedim(-1, 0).contiguous()
    boxes, corners = planes.index_select(2, objects.image).movedim(0, -1).chunk(2, dim=-1)
    true = objects.boxes[:, None]
    costs = CLASS_COST * FOCAL_ALPHA * as_object
    costs.sub_(as_background, alpha=CLASS_COST * (1 - FOCAL_ALPHA))
    costs.add_((boxes - true).abs_().sum(-1), alpha=L1_COST)
    return costs.sub_(generalised_iou(corners, to_corners(true)), alpha=GIOU_COST)


def match_hungarian(costs: np.ndarray, counts: Sequence[int], copies: int = 1) -> Matches:
    """Assign `copies` queries to each object at the least cost, for each head and image."""
    # A NaN goes on to the loss, where the training step is skipped.
    costs = np.nan_to_num(costs, nan=1e6, posinf=1e6, neginf=-1e6)
    found, first = [np.zeros((4, 0), dtype=np.int64)], 0
    for image, count in enumerate(counts):
        if count == 0:
            continue
        # In a crowd, every object gets one query before any gets a second.
        repeats = max(1, min(copies, costs.shape[2] // count))
        for head, cost in enumerate(costs[:, first : first + count]):
            queries, objects = linear_sum_assignment(np.tile(cost.T, repeats))
            found.append(
                np.stack(np.broadcast_arrays(head, image, queries, first + objects % count))
            )
        first += count
    return Matches(*np.concatenate(found, axis=1))


@torch.no_grad()
def best_tokens(
    tokens: Predictions,
    objects: Objects,
    shapes: Sequence[tuple[int, int]],
    extent: Tensor,
    per_object: int,
) -> tuple[Tensor, Tensor]:
    """Return the tokens near each object whose own predictions fit it best, and their fits.

    Both have shape (objects, per_object), and a place off the map has a negative fit. `extent` is
    the (width, height) that the token grid covers, in the boxes' units.
    """
    nearby, on_map = _tokens_around(objects.boxes[:, :2] / extent, shapes)
    image = objects.image[:, None]
    overlap = iou(to_corners(tokens.boxes[image, nearby]), to_corners(objects.boxes)[:, None])
    score = tokens.logits[image, nearby, objects.labels[:, None]].sigmoid()
    fit, chosen = (score**0.5 * overlap**4).nan_to_num(0).where(on_map, -1).topk(per_object)
    return nearby.gather(1, chosen), fit


def match_densely(tokens: np.ndarray, fits: np.ndarray, counts: Sequence[int]) -> Matches:
    """Give each object its `best_tokens`.

    A token that several objects want goes to one that ranks it highest, then to the best fit.
    """
    target, rank = np.nonzero(fits >= 0)
    order = np.lexsort((-fits[target, rank], rank))
    target, token = target[order], tokens[target, rank][order].astype(np.int64)
    image = np.arange(len(counts)).repeat(counts)[target]
    return _first_claims(image, token, target)


def _tokens_around(centres: Tensor, shapes: Sequence[tuple[int, int]]) -> tuple[Tensor, Tensor]:
    """Return the 3x3 tokens around each centre, as (N, 9 * levels), and which of them exist."""
    firsts = accumulate((height * width for height, width in shapes), initial=0)
    rows = tuple((w, h, first) for (h, w), first in zip(shapes, firsts, strict=False))
    levels = constant(rows, torch.int64, centres.device)[:, None]
    sides, width, first = levels[..., :2], levels[..., 0], levels[..., 2]
    steps = constant(_NEIGHBOURS, torch.int64, centres.device)
    places = (centres[:, None, None] * sides).long() + steps
    inside = ((places >= 0) & (places < sides)).all(-1)
    tokens = (first + places[..., 1] * width + places[..., 0]) * inside
    return tokens.flatten(1), inside.flatten(1)


def for_each_head(matches: Matches, heads: int) -> Matches:
    """Repeat one head's matches for every head."""
    head = np.arange(heads).repeat(len(matches.head))
    return Matches(head, *(np.tile(index, heads) for index in matches[1:]))


def union_over_heads(matches: Matches) -> Matches:
    """Match every query that some head matched to the object that most heads gave it."""
    pairs, votes = np.unique(np.stack(matches[1:]), axis=1, return_counts=True)
    return _first_claims(*pairs[:, np.argsort(-votes, kind="stable")])


def _first_claims(image: np.ndarray, query: np.ndarray, target: np.ndarray) -> Matches:
    """Return one head's matches, in which each query goes to the first object that claims it."""
    first = np.unique(image * (query.max(initial=0) + 1) + query, return_index=True)[1]
    return Matches(np.zeros_like(first), image[first], query[first], target[first])
