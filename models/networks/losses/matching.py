"""Decides which predictions answer for which objects."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from uavkernels.models.networks.boxes import generalised_iou, iou, to_corners
from uavkernels.models.networks.structures import Matches, Predictions, Target

CLASS_COST, L1_COST, GIOU_COST = 2.0, 5.0, 2.0
FOCAL_ALPHA, FOCAL_GAMMA = 0.25, 2.0


@torch.no_grad()
def match_hungarian(heads: Predictions, targets: Sequence[Target], copies: int = 1) -> Matches:
    """Assign `copies` queries to each object at the least cost, for each head and image."""
    logits, boxes = heads
    scores = logits.sigmoid()
    as_object = FOCAL_ALPHA * (1 - scores) ** FOCAL_GAMMA * F.softplus(-logits)
    as_background = (1 - FOCAL_ALPHA) * scores**FOCAL_GAMMA * F.softplus(logits)
    class_costs, corners = CLASS_COST * (as_object - as_background), to_corners(boxes)

    found, first = [np.zeros((4, 0), dtype=np.int64)], 0
    for image, target in enumerate(targets):
        count = len(target.labels)
        if count == 0:
            continue
        costs = (
            class_costs[:, image][..., target.labels]
            + L1_COST * torch.cdist(boxes[:, image], target.boxes, p=1)
            - GIOU_COST * generalised_iou(corners[:, image, :, None], to_corners(target.boxes))
        )
        # In a crowd, every object gets one query before any gets a second.
        repeats = max(1, min(copies, boxes.shape[2] // count))
        # A NaN goes on to the loss, where the training step is skipped.
        for head, cost in enumerate(costs.nan_to_num(1e6, 1e6, -1e6).cpu().numpy()):
            queries, objects = linear_sum_assignment(np.tile(cost, repeats))
            found.append(
                np.stack(np.broadcast_arrays(head, image, queries, first + objects % count))
            )
        first += count
    return Matches(*torch.from_numpy(np.concatenate(found, axis=1)).to(boxes.device))


@torch.no_grad()
def match_densely(
    tokens: Predictions,
    targets: Sequence[Target],
    shapes: Sequence[tuple[int, int]],
    extent: Tensor,
    per_object: int,
) -> Matches:
    """Give each object the tokens near it whose own predictions fit it best.

    `extent` is the (width, height) that the token grid covers, in the boxes' units.
    """
    labels = torch.cat([target.labels for target in targets])
    boxes = torch.cat([target.boxes for target in targets])
    image = torch.cat([torch.full_like(t.labels, i) for i, t in enumerate(targets)])[:, None]
    nearby, on_map = _tokens_around(boxes[:, :2] / extent, shapes)
    overlap = iou(to_corners(tokens.boxes[image, nearby]), to_corners(boxes)[:, None])
    score = tokens.logits[image, nearby, labels[:, None]].sigmoid()
    fit = (score**0.5 * overlap**4).nan_to_num(0).where(on_map, -1)
    fit, chosen = fit.topk(per_object)

    # A token that several objects want goes to one that ranks it highest, then to the best fit.
    target = torch.arange(len(labels), device=labels.device)[:, None].expand_as(chosen)
    priority = fit - torch.arange(per_object, device=fit.device)
    usable = fit >= 0
    order = priority[usable].argsort(descending=True, stable=True)
    target = target[usable][order]
    token = nearby.gather(1, chosen)[usable][order]
    places = image[target, 0] * tokens.boxes.shape[1] + token
    first_claims = torch.from_numpy(np.unique(places.cpu().numpy(), return_index=True)[1])
    target, token = target[first_claims], token[first_claims]
    return Matches(torch.zeros_like(token), image[target, 0], token, target)


def _tokens_around(centres: Tensor, shapes: Sequence[tuple[int, int]]) -> tuple[Tensor, Tensor]:
    """Return the 3x3 tokens around each centre, as (N, 9 * levels), and which of them exist."""
    steps = torch.arange(-1, 2, device=centres.device)
    tokens, on_map, first = [], [], 0
    for height, width in shapes:
        x = (centres[:, 0, None, None] * width).long() + steps
        y = (centres[:, 1, None, None] * height).long() + steps[:, None]
        inside = (x >= 0) & (x < width) & (y >= 0) & (y < height)
        tokens.append(((first + y * width + x) * inside).flatten(1))
        on_map.append(inside.flatten(1))
        first += height * width
    return torch.cat(tokens, dim=1), torch.cat(on_map, dim=1)


def for_each_head(matches: Matches, heads: int) -> Matches:
    """Repeat one head's matches for every head."""
    head = torch.arange(heads, device=matches.head.device).repeat_interleave(len(matches.head))
    return Matches(head, *(index.repeat(heads) for index in matches[1:]))


def union_over_heads(matches: Matches) -> Matches:
    """Match every query that some head matched to the object that most heads gave it."""
    pairs, votes = np.unique(torch.stack(matches[1:]).cpu().numpy(), axis=1, return_counts=True)
    pairs = pairs[:, np.argsort(-votes, kind="stable")]
    winners = pairs[:, np.unique(pairs[:2], axis=1, return_index=True)[1]]
    image, query, target = torch.from_numpy(winners).to(matches.head.device)
    return Matches(torch.zeros_like(image), image, query, target)
