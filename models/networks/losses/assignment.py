"""Lists which predictions learn which objects, and what each weighs in the loss.

All predictions are the rows of one table: the proposals, and then every head's queries. With
these lists the device computes each term just once, and the host waits for it just once.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from uavkernels.models.networks.config import DetectorConfig
from uavkernels.models.networks.decoders.denoising import Denoising
from uavkernels.models.networks.decoders.queries import DecoderOutput
from uavkernels.models.networks.losses.distributions import distillation_shares
from uavkernels.models.networks.losses.matching import (
    best_tokens,
    for_each_head,
    match_densely,
    match_hungarian,
    matching_costs,
    union_over_heads,
)
from uavkernels.models.networks.structures import Matches, Objects, Predictions
from uavkernels.models.networks.transfers import download, upload


class Assignment(NamedTuple):
    """A share is what a term is multiplied by. Targets count among the batch's objects."""

    class_rows: Tensor  # These rows learn the classes of
    class_targets: Tensor  # these objects.
    class_shares: Tensor  # (rows of the table, 1), as the others learn to be background.
    box_rows: Tensor
    box_targets: Tensor
    box_shares: Tensor
    refined: Tensor  # Which of the `box_rows` have edge distributions,
    edge_rows: Tensor  # and which distributions those are.
    distilled_shares: Tensor  # (layers - 1, B * queries)


class _Group(NamedTuple):
    """Predictions whose terms are divided by one count: that of their matches in each head."""

    rows: np.ndarray  # (heads, B, queries): their places in the table.
    classified: Matches
    located: Matches

    def share(self, matches: Matches) -> float:
        return 1 / max(1, len(matches.target) / len(self.rows))


def assign(
    table: Predictions,
    output: DecoderOutput,
    denoising: Denoising | None,
    objects: Objects,
    extent: Tensor,
    config: DetectorConfig,
) -> Assignment:
    """Match the table of the decoder's `output`, whose boxes are in the objects' units."""
    groups = _match(table, output, denoising, objects, extent, config)
    real = np.float64 if table.boxes.dtype == torch.float64 else np.float32
    class_shares = np.zeros((len(table.boxes), 1), real)
    box_shares = np.zeros(len(table.boxes), real)
    for group in groups:
        class_shares[group.rows] = group.share(group.classified)
        box_shares[group.rows] = group.share(group.located)
    class_rows = np.concatenate([group.rows[group.classified[:3]] for group in groups])
    class_targets = np.concatenate([group.classified.target for group in groups])
    box_rows = np.concatenate([group.rows[group.located[:3]] for group in groups])
    box_targets = np.concatenate([group.located.target for group in groups])

    # The last heads have the distributions, so their rows end the table.
    layers = 0 if output.edges is None else len(output.edges.logits)
    in_a_head = output.heads.boxes.shape[1:3].numel()
    first = len(table.boxes) - layers * in_a_head
    refined = np.flatnonzero(box_rows >= first)
    distilled = np.zeros(max(0, layers - 1) * in_a_head, real)
    for group in groups:
        if layers > 1 and group.rows[-1, 0, 0] >= first:
            pupils = group.rows[-layers:-1]
            distilled[pupils - first] = distillation_shares(np.isin(pupils, box_rows))

    lists = [class_rows, class_targets, class_shares, box_rows, box_targets, box_shares[box_rows]]
    lists += [refined, box_rows[refined] - first, distilled.reshape(-1, in_a_head)]
    return Assignment(*upload(lists, table.boxes.device))


@torch.no_grad()
def _match(
    table: Predictions,
    output: DecoderOutput,
    denoising: Denoising | None,
    objects: Objects,
    extent: Tensor,
    config: DetectorConfig,
) -> list[_Group]:
    proposal_shape, head_shape = output.proposals.boxes.shape[:-1], output.heads.boxes.shape[:-1]
    count, noisy = proposal_shape.numel(), 0 if denoising is None else len(denoising.queries.group)
    proposal_rows = np.arange(count).reshape(1, *proposal_shape)
    head_rows = count + np.arange(head_shape.numel()).reshape(head_shape)
    proposals = Predictions(*(column[:count].unflatten(0, proposal_shape) for column in table))
    heads = Predictions(
        *(column[count:].unflatten(0, head_shape)[:, :, noisy:] for column in table)
    )

    groups, rows = [], head_rows[:, :, noisy:]
    if config.dense_matches:
        best = best_tokens(proposals, objects, output.shapes, extent, config.dense_matches)
        costs, tokens, fits = download([matching_costs(heads, objects), *best])
        matches = match_densely(tokens, fits, objects.counts)
        groups.append(_Group(proposal_rows, matches, matches))
    else:  # The proposals are matched as one more head.
        pairs = zip(proposals, heads, strict=True)
        heads = Predictions(*(torch.cat([first[None], others]) for first, others in pairs))
        rows = np.concatenate([proposal_rows, rows])
        (costs,) = download([matching_costs(heads, objects)])

    own = match_hungarian(costs, objects.counts, config.matches_per_object)
    # D-FINE's GO-LSD: every head learns the boxes of the queries that any head matched.
    located = own if output.edges is None else for_each_head(union_over_heads(own), len(rows))
    groups.append(_Group(rows, own, located))
    if denoising is not None:
        matches = for_each_head(denoising.positives, len(head_rows))
        groups.append(_Group(head_rows[:, :, :noisy], matches, matches))
    return groups
