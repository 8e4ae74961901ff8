"""Loads earlier weights into a new model, whose classes may be others."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from uavkernels.data.dataset import Category, pair_classes
from uavkernels.errors import DataWarning
from uavkernels.models.catalog import Preset
from uavkernels.models.networks.base import DetectionModel
from uavkernels.runtime.card import InferenceSettings


def _has_a_row_for_each_class(name: str) -> bool:
    return "class_head" in name or "label_embedding" in name


@dataclass(frozen=True)
class InitialWeights:
    source: str
    model: str
    preset: Preset
    tensors: Mapping[str, Tensor]  # By our names.
    classes: tuple[Category, ...]
    is_foreign: bool = False  # Its backbone then learns slowly, as the neck above it is new.
    trained_on: tuple[str, ...] = ()  # Digests of the images that it is known to have seen.
    inference: InferenceSettings | None = None  # Only a whole detector has these.

    @torch.no_grad()
    def load_into(self, model: DetectionModel, classes: Sequence[Category]) -> list[str]:
        """Classes keep their rows of the heads by name. Returns a report of what was loaded."""
        rows = torch.from_numpy(pair_classes(classes, self.classes))
        state = model.state_dict()
        loaded = self._fitting(state, classes)
        for name in loaded:
            own, given = state[name], self.tensors[name]
            if _has_a_row_for_each_class(name):
                own[: len(rows)][rows >= 0] = given[rows[rows >= 0]].to(own.dtype)
                own[len(rows) :] = given[len(self.classes) :]  # The embedding's row for no class.
            else:
                own.copy_(given)
        model.pretrained = self.is_foreign and any(name.startswith("backbone") for name in loaded)
        if unused := sorted(self.tensors.keys() - loaded):
            warnings.warn(
                f"{len(unused)} tensors of {self.source} do not fit the model, and are left out; "
                f"the first is {unused[0]}",
                DataWarning,
                stacklevel=3,
            )
        return [
            f"starting from {self.source}, with the recipe of {self.model}",
            *_describe_parts([name for name in state if "num_batches" not in name], loaded),
            self._describe_heads(classes, rows.tolist()),
        ]

    def learned(self, model: DetectionModel, classes: Sequence[Category]) -> set[str]:
        """Return the names of the model's tensors that `load_into` fills in every row."""
        names = self._fitting(model.state_dict(), classes)
        if (pair_classes(classes, self.classes) >= 0).all():
            return names
        return {name for name in names if not _has_a_row_for_each_class(name)}

    def _fitting(self, state: Mapping[str, Tensor], classes: Sequence[Category]) -> set[str]:
        def fits(name: str) -> bool:
            own, given = state[name], self.tensors[name]
            if not _has_a_row_for_each_class(name):
                return given.shape == own.shape
            has_same_extra_rows = len(given) - len(self.classes) == len(own) - len(classes)
            return given.shape[1:] == own.shape[1:] and has_same_extra_rows

        return set(filter(fits, state.keys() & self.tensors.keys()))

    def _describe_heads(self, classes: Sequence[Category], rows: list[int]) -> str:
        if rows == list(range(len(self.classes))):
            return "the classes are the same, so the class heads are kept"
        kept = [name for (_, name), row in zip(classes, rows, strict=True) if row >= 0]
        carried = f", but for the rows of {', '.join(kept)}" if kept else ""
        return f"the classes differ, so the class heads are replaced{carried}"


def _describe_parts(names: list[str], loaded: set[str]) -> list[str]:
    by_part: dict[str, list[bool]] = {}
    for name in names:
        by_part.setdefault(name.partition(".")[0], []).append(name in loaded)
    some = [
        f"{part} ({sum(own)} of {len(own)} tensors)" for part, own in by_part.items() if any(own)
    ]
    none = [part for part, own in by_part.items() if not any(own)]
    return [
        f"loaded: {', '.join(some) or 'nothing'}",
        *([f"new: {', '.join(none)}"] if none else []),
    ]
