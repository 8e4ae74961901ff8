"""Lets a small model learn from a larger one's maps, as well as from the labels."""

from collections.abc import Sequence
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from uavkernels.models.networks.autouavformer import AutoUAVFormer
from uavkernels.models.networks.base import DetectionModel
from uavkernels.models.networks.layers.reshaping import to_map, to_tokens
from uavkernels.models.networks.losses.criterion import Losses

LOSS_WEIGHT = 10.0


class Teacher:
    """Holds a trained network. It is no module, so a student neither trains nor saves it."""

    def __init__(self, network: DetectionModel) -> None:
        self._network = network.fuse()

    def __deepcopy__(self, _: Any) -> Self:
        return self

    def loss(self, maps: Sequence[Tensor], images: Tensor) -> Tensor:
        """Return the squared distance of a neck's maps from the teacher's, over their variance.

        Objects cover few places, so those around the teacher's get half of the weight.
        """
        with torch.no_grad():
            own = self._network.encode(images)
            wanted, nearness = _as_tokens(own), _as_tokens([self._nearness(x) for x in own])
            weights = (nearness / nearness.sum().clamp(min=1e-12) + 1 / nearness.numel()) / 2
            weights /= wanted.var((0, 1)).mean().clamp(min=1e-6)
        distances = (_as_tokens(maps) - wanted).square().mean(-1, keepdim=True)
        return LOSS_WEIGHT * (weights * distances).sum()

    def _nearness(self, level: Tensor) -> Tensor:
        """Return a map (B, 1, H, W) that is high at and beside the places that become queries."""
        selection = self._network.decoder.selection
        logits = selection.class_head(selection.embed(to_tokens(level))).amax(-1, keepdim=True)
        return F.max_pool2d(to_map(logits.float().sigmoid(), level), 3, 1, 1).square()


def _as_tokens(maps: Sequence[Tensor]) -> Tensor:
    return torch.cat([to_tokens(level) for level in maps], dim=1).float()


class Student(AutoUAVFormer):
    """Starts as a copy of a model, but with its teacher's decoder, which suits the maps to come."""

    def __init__(self, model: AutoUAVFormer, teacher: DetectionModel) -> None:
        super().__init__(model.config)
        self.load_state_dict(model.state_dict())
        # The two may differ in their number of layers.
        self.decoder.load_state_dict(teacher.decoder.state_dict(), strict=False)
        self.pretrained, self._teacher = model.pretrained, Teacher(teacher)

    def own_losses(self, maps: Sequence[Tensor], mixed: Sequence[Tensor], images: Tensor) -> Losses:
        losses = super().own_losses(maps, mixed, images)
        return losses | {"distillation": self._teacher.loss(mixed, images)}
