"""One optimisation step, and the running average of the weights."""

import copy
import math
from collections import defaultdict
from collections.abc import Sequence
from contextlib import nullcontext

import torch
from torch import Tensor, nn

from uavkernels.errors import DivergenceError
from uavkernels.models.deploy.devices import choose_dtype
from uavkernels.models.networks.base import DetectionModel
from uavkernels.models.networks.losses.criterion import PER_OBJECT, Losses, add_up
from uavkernels.models.networks.structures import Target
from uavkernels.models.tensor_file import under
from uavkernels.models.training.muon import Muon
from uavkernels.models.training.ranks import ALONE, Ranks
from uavkernels.models.training.recipe import Recipe
from uavkernels.models.training.replay import ReplayedLosses, can_replay
from uavkernels.ops.torch_internals import copy_each, lerp_each

MAX_SKIPPED_IN_A_ROW = 10
PRETRAINED_RATE_SHARE = 0.1
# Each overflow halves float16's scale, so from here it is near 1 before the skips end a run.
FIRST_LOSS_SCALE = 2.0**8


def _is_hidden_matrix(name: str, parameter: Tensor) -> bool:
    sides = parameter.shape[1:] if parameter.dim() == 3 else parameter.shape[:2]
    is_table = name.endswith("position") or "embedding" in name
    return parameter.dim() > 1 and min(sides) >= 8 and not is_table and "class_head" not in name


def make_optimizers(
    model: DetectionModel, recipe: Recipe, cuda_graph: bool = False
) -> list[torch.optim.Optimizer]:
    """AdamW, with no decay on biases and norms. Muon, if chosen, takes the hidden layers."""
    pretrained = set(model.pretrained_parameters())
    kinds = defaultdict(list)
    for name, parameter in model.named_parameters():
        by_muon = recipe.optimizer == "muon" and _is_hidden_matrix(name, parameter)
        decays = parameter.dim() > 1 and not name.endswith("bias")
        rate_share = PRETRAINED_RATE_SHARE if parameter in pretrained else 1.0
        kinds[by_muon, decays * recipe.weight_decay, rate_share].append(parameter)
    for_adamw, for_muon = (
        [
            {"params": parameters, "weight_decay": decay, "rate_share": rate_share}
            for (by_muon, decay, rate_share), parameters in kinds.items()
            if by_muon == wanted
        ]
        for wanted in (False, True)
    )
    adamw = torch.optim.AdamW(for_adamw, recipe.learning_rate, fused=True)
    return [adamw, Muon(for_muon, recipe.learning_rate, cuda_graph)] if for_muon else [adamw]


def _floats(model: nn.Module) -> list[Tensor]:
    return [tensor for tensor in model.state_dict().values() if tensor.is_floating_point()]


class Stepper:
    """Trains a model. With `cuda_graph`, a single GPU replays the network's passes."""

    def __init__(
        self, model: DetectionModel, recipe: Recipe, ranks: Ranks = ALONE, cuda_graph: bool = True
    ) -> None:
        self.model, self.recipe, self.ranks = model.train(), recipe, ranks
        self._parallel = ranks.parallel(model)
        is_replayed = cuda_graph and ranks.count == 1 and can_replay(model)
        self._replayed = ReplayedLosses(model) if is_replayed else None
        self.average = copy.deepcopy(model).eval().requires_grad_(False)
        self._optimizers = make_optimizers(model, recipe, is_replayed)
        self._optimizer_of = {
            parameter: optimizer
            for optimizer in self._optimizers
            for group in optimizer.param_groups
            for parameter in group["params"]
        }
        self._parameters = list(model.parameters())
        self._state, self._average_state = _floats(model), _floats(self.average)
        self._statistics = [
            buffer.view(-1) for buffer in model.buffers() if buffer.is_floating_point()
        ]
        self._good_statistics = torch.cat(self._statistics)
        self._updates = self._skipped_in_a_row = 0
        self._device_type, self._dtype = (
            self._parameters[0].device.type,
            choose_dtype(recipe.precision),
        )
        self._scaler = torch.amp.GradScaler(
            self._device_type, FIRST_LOSS_SCALE, enabled=self._dtype == torch.float16
        )

    def step(
        self, images: Tensor, targets: Sequence[Target], learning_rate: float
    ) -> dict[str, float] | None:
        """Returns the losses, or None if the step was not finite on some rank, and so skipped."""
        for optimizer in self._optimizers:
            optimizer.zero_grad()
        losses = self._accumulate(images, targets)
        for optimizer in self._optimizers:
            self._scaler.unscale_(optimizer)
        self._scaler.update()
        norm = nn.utils.clip_grad_norm_(
            self._parameters, self.recipe.max_gradient_norm, foreach=True
        )
        statistics = self.ranks.mean(torch.cat(self._statistics))
        # Besides the matching, this is all that the host waits for.
        values = self.ranks.mean(torch.stack([*losses.values(), norm, statistics.sum()])).tolist()
        if not math.isfinite(sum(values)):
            self._undo_forward()
            return None

        self._good_statistics, self._skipped_in_a_row = statistics, 0
        if self.ranks.count > 1:
            self._set_statistics(statistics)
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                group["lr"] = learning_rate * group["rate_share"]
            optimizer.step()
        self._updates += 1
        ramp = 1 - math.exp(-self._updates / self.recipe.ema_ramp_steps)
        lerp_each(self._average_state, self._state, 1 - self.recipe.ema_decay * ramp)
        return dict(zip(losses, values[:-2], strict=True))

    def compile(self) -> None:
        """Not the decoder or the loss, whose shapes change with the number of objects."""
        for part in self.model.children():
            if part is not self.model.decoder:
                part.compile()

    def free_memory(self) -> None:
        """Leave the GPU's memory to other work, until the next step."""
        if self._replayed is not None:
            self._replayed.release()

    def _accumulate(self, images: Tensor, targets: Sequence[Target]) -> Losses:
        """Each batch is weighted so that all of them, on all ranks, act as one large batch."""

        def matches(batch: Sequence[Target]) -> int:
            return self.model.config.matches_per_object * sum(len(labels) for labels, _ in batch)

        per_rank = max(1, sum(self.ranks.gather(matches(targets)))) / self.ranks.count
        size, parts = math.ceil(len(images) / self.recipe.accumulate), []
        for start in range(0, len(images), size):
            batch, own = images[start : start + size], targets[start : start + size]
            by_objects, by_images = max(1, matches(own)) / per_rank, len(batch) / len(images)
            defers = self.ranks.count > 1 and start + size < len(images)
            with self.ranks.accelerator.no_sync(self._parallel) if defers else nullcontext():
                with torch.autocast(self._device_type, self._dtype, self._dtype != torch.float32):
                    losses = (self._replayed or self._parallel)(batch, own)
                if (by_objects, by_images) != (1, 1):
                    losses = {
                        name: loss * (by_objects if name in PER_OBJECT else by_images)
                        for name, loss in losses.items()
                    }
                self._scaler.scale(torch.stack(list(losses.values())).sum()).backward()
            # A recording cannot be made while an earlier batch's autograd graph is alive.
            losses = {name: loss.detach() for name, loss in losses.items()}
            parts.append(losses)
        return add_up(parts)

    def state(self) -> dict[str, Tensor]:
        """Everything that later steps depend on."""
        state = {"counters": torch.tensor([self._updates, self._skipped_in_a_row])}
        state |= self.model.state_dict(prefix="model.") | self.average.state_dict(prefix="average.")
        if scaling := self._scaler.state_dict():
            state["loss_scale"] = torch.tensor([scaling["scale"], scaling["_growth_tracker"]])
        for name, parameter in self.model.named_parameters():
            for key, tensor in self._optimizer_of[parameter].state.get(parameter, {}).items():
                state[f"optimizer.{name}.{key}"] = tensor
        return state

    def restore(self, state: dict[str, Tensor]) -> None:
        self._updates, self._skipped_in_a_row = state["counters"].tolist()
        if scaling := self._scaler.state_dict():
            scale, good_steps = state["loss_scale"].tolist()
            scaling |= {"scale": scale, "_growth_tracker": int(good_steps)}
            self._scaler.load_state_dict(scaling)
        self.model.load_state_dict(under("model.", state))
        self.average.load_state_dict(under("average.", state))
        self._good_statistics = torch.cat(self._statistics)
        for path, tensor in under("optimizer.", state).items():
            name, _, key = path.rpartition(".")
            parameter = self.model.get_parameter(name)
            # Fused AdamW walks raw memory, so its moments need their parameter's layout.
            moment = (
                tensor.to(parameter.device)
                if key == "step"
                else torch.empty_like(parameter).copy_(tensor)
            )
            self._optimizer_of[parameter].state[parameter][key] = moment

    def _set_statistics(self, joined: Tensor) -> None:
        copy_each(self._statistics, list(joined.split(list(map(len, self._statistics)))))

    def _undo_forward(self) -> None:
        self._set_statistics(self._good_statistics)
        self._skipped_in_a_row += 1
        if self._skipped_in_a_row >= MAX_SKIPPED_IN_A_ROW:
            raise DivergenceError(
                f"{MAX_SKIPPED_IN_A_ROW} steps in a row gave NaN or infinite values; "
                "try a lower learning_rate"
            )
