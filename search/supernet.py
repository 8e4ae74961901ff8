"""One set of weights that every architecture of a space shares."""

from collections.abc import Iterator, Sequence
from random import Random
from typing import NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from uavkernels.models.networks.architecture import Architecture
from uavkernels.models.networks.autouavformer import AutoUAVFormer
from uavkernels.models.networks.base import PaddedImages
from uavkernels.models.networks.config import AutoUAVFormerConfig
from uavkernels.models.networks.losses.criterion import Losses, add_up
from uavkernels.models.networks.necks.mkcd import MKCDFPN
from uavkernels.models.networks.structures import Objects
from uavkernels.search.settings import Sampling
from uavkernels.search.slicing import Maps, encode_on_slices, slices_for
from uavkernels.search.space import SearchSpace

DISTILLATION_WEIGHT = 2.0


def _count(*modules: nn.Module) -> int:
    return sum(parameter.numel() for module in modules for parameter in module.parameters())


class Supernet(AutoUAVFormer):
    """Holds one set of weights, whose leading slices serve every architecture of a space.

    Args:
        config: The model's other options. Those that the space varies are not used.
        space: The architectures to serve.
        sampling: Which of them each training step trains: "uniform", "max" or "sandwich".
        pretrained: Whether the backbone starts from timm's weights.
    """

    def __init__(
        self,
        config: AutoUAVFormerConfig,
        space: SearchSpace,
        sampling: Sampling = "uniform",
        pretrained: bool = False,
    ) -> None:
        if not config.mkcd:
            space = space.replace(stage_counts=1)
        # Queries have no weights of their own, so the model's usual number trains them all.
        largest = config.replace(architecture=space.largest())
        super().__init__(
            largest.replace(num_queries=config.num_queries), pretrained, space.stage_counts
        )
        self.space, self.sampling = space, sampling

    def architectures_to_train(self) -> list[Architecture]:
        """Return the architectures for one training step, by the rule of `sampling`."""
        # From torch's generator, which the training loop seeds for each step.
        random = Random(int(torch.randint(2**62, ())))
        if self.sampling == "uniform":
            return [self.space.sample(random)]
        if self.sampling == "max":
            return [self.space.largest()]
        return [
            self.space.largest(),
            self.space.smallest(),
            self.space.sample(random),
            self.space.sample(random),
        ]

    def losses(self, padded: PaddedImages, objects: Objects) -> Losses:
        """Compute the mean losses of one step's architectures.

        Each goes through the whole decoder, whose every layer is supervised. So a decoder with
        fewer layers or other queries needs no step of its own.

        Args:
            padded: The batch's images.
            objects: Their true objects.

        Returns:
            The weighted losses by name.
        """
        from_backbone, from_neck = zip(
            *self._encode_each(padded.images, self.architectures_to_train()), strict=True
        )
        parts = [self.decoder_losses(maps, padded.extent, objects) for maps in from_neck]
        if self.space.size_choices:
            parts += [_distillation(maps, from_neck[0]) for maps in from_neck[1:]]
        losses = {name: loss / len(from_neck) for name, loss in add_up(parts).items()}
        if self.sr is None:
            return losses
        # Zeros for the missing channels leave the branch with the leading slices of its weights.
        widened = [
            F.pad(level, (0, 0, 0, 0, 0, width - level.shape[1]))
            for level, width in zip(from_backbone[0], self.backbone.widths, strict=True)
        ]
        return losses | self.sr_losses(widened, padded.images)

    def _encode_each(
        self, images: Tensor, architectures: Sequence[Architecture]
    ) -> Iterator[tuple[Maps, Maps]]:
        """Yield the maps of each architecture's backbone, and those of its neck."""
        if self.space.size_choices:
            for architecture in architectures:
                yield encode_on_slices(self, self.config.replace(architecture=architecture), images)
        else:  # The encoder and the neck slice themselves, and one backbone pass serves all.
            maps = self.backbone(images)
            levels = self.project(maps)
            for architecture in architectures:
                yield maps, self.mix(levels, architecture)

    def fuse(self) -> NoReturn:
        """Refuse, since only an extracted architecture can be fused."""
        raise RuntimeError("a supernet cannot be fused; extract an architecture, and fuse that")

    def count_parameters(self, architecture: Architecture) -> int:
        """Count a candidate's parameters.

        Args:
            architecture: The candidate.

        Returns:
            The count for the extracted model, unfused and without its super-resolution branch.
        """
        if architecture.sizes:
            return _count(self._build(architecture).deployable())
        # A full-size model takes too long to build for each candidate that is drawn.
        fixed = _count(self.backbone, self.projections, self.decoder)
        neck = (
            self.neck.count_parameters(architecture.stages)
            if isinstance(self.neck, MKCDFPN)
            else _count(self.neck)
        )
        return fixed + self.encoder.count_parameters(architecture) + neck

    def extract(self, architecture: Architecture) -> AutoUAVFormer:
        """Copy a candidate out of the supernet.

        Args:
            architecture: The candidate.

        Returns:
            A model of its own, with a copy of its slice of each weight. Its BatchNorm statistics
            are the supernet's, and so do not suit a narrower or shallower backbone or neck.
        """
        model = self._build(architecture)
        model.load_state_dict(slices_for(model, self))
        model.pretrained = self.pretrained
        return model.to(self.encoder.position).train(self.training)

    def _build(self, architecture: Architecture) -> AutoUAVFormer:
        with torch.random.fork_rng(devices=[]):
            return AutoUAVFormer(self.config.replace(architecture=architecture))


def _distillation(maps: Maps, of_largest: Maps) -> Losses:
    """Return how far a neck's maps are from the largest one's. All have the decoder's width."""
    distances = [
        F.mse_loss(own, wanted.detach()) for own, wanted in zip(maps, of_largest, strict=True)
    ]
    return {"distillation": DISTILLATION_WEIGHT * torch.stack(distances).mean()}
