"""One optimisation step, and the running average of the weights."""

import copy
import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from uavkernels.errors import DivergenceError
from uavkernels.models.hsf_detr import HSFDETR
from uavkernels.models.structures import Target
from uavkernels.models.training.muon import Muon
from uavkernels.models.training.recipe import Recipe

MAX_SKIPPED_IN_A_ROW = 10


def make_optimizers(model: nn.Module, recipe: Recipe) -> list[torch.optim.Optimizer]:
    """AdamW, with no decay on biases and norms. Muon, if chosen, takes the hidden layers."""
    matrices = [
        module.weight
        for name, module in model.named_modules()
        if recipe.optimizer == "muon"
        and isinstance(module, (nn.Linear, nn.Conv2d))
        and min(module.weight.shape[:2]) >= 8
        and "class_head" not in name
    ]
    taken = set(matrices)
    rest = [parameter for parameter in model.parameters() if parameter not in taken]
    groups = [
        {"params": [p for p in rest if p.dim() > 1], "weight_decay": recipe.weight_decay},
        {"params": [p for p in rest if p.dim() <= 1], "weight_decay": 0.0},
    ]
    adamw = torch.optim.AdamW(groups, recipe.learning_rate, fused=True)
    return (
        [adamw, Muon(matrices, recipe.learning_rate, recipe.weight_decay)] if matrices else [adamw]
    )


def _floats(model: nn.Module) -> list[Tensor]:
    return [tensor for tensor in model.state_dict().values() if tensor.is_floating_point()]


class Stepper:
    def __init__(self, model: HSFDETR, recipe: Recipe) -> None:
        self.model, self.recipe = model.train(), recipe
        self.average = copy.deepcopy(model).eval().requires_grad_(False)
        self._optimizers = make_optimizers(model, recipe)
        self._parameters = list(model.parameters())
        self._state, self._average_state = _floats(model), _floats(self.average)
        self._statistics = [buffer for buffer in model.buffers() if buffer.is_floating_point()]
        self._good_statistics = torch.cat(self._statistics)
        self._updates = self._skipped_in_a_row = 0

    def step(
        self, images: Tensor, targets: Sequence[Target], learning_rate: float
    ) -> dict[str, float] | None:
        """Returns the losses, or None if the step was not finite and so changed nothing."""
        for optimizer in self._optimizers:
            optimizer.zero_grad()
        losses = self.model(images, targets)
        total = torch.stack(list(losses.values())).sum()
        total.backward()
        norm = nn.utils.clip_grad_norm_(
            self._parameters, self.recipe.max_gradient_norm, foreach=True
        )
        statistics = torch.cat(self._statistics)
        if not (total + norm + statistics.sum()).isfinite():
            self._undo_forward()
            return None

        self._good_statistics, self._skipped_in_a_row = statistics, 0
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                group["lr"] = learning_rate
            optimizer.step()
        self._updates += 1
        ramp = 1 - math.exp(-self._updates / self.recipe.ema_ramp_steps)
        torch._foreach_lerp_(self._average_state, self._state, 1 - self.recipe.ema_decay * ramp)
        return {name: loss.item() for name, loss in losses.items()}

    def _undo_forward(self) -> None:
        good = self._good_statistics.split([len(buffer) for buffer in self._statistics])
        torch._foreach_copy_(self._statistics, list(good))
        self._skipped_in_a_row += 1
        if self._skipped_in_a_row >= MAX_SKIPPED_IN_A_ROW:
            raise DivergenceError(
                f"{MAX_SKIPPED_IN_A_ROW} steps in a row gave NaN or infinite values; "
                "try a lower learning_rate"
            )
