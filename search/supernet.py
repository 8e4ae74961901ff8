"""One set of weights that every architecture of a space shares."""

from random import Random
from typing import NoReturn

import torch
from torch import nn

from uavkernels.models.networks.architecture import Architecture
from uavkernels.models.networks.autouavformer import AutoUAVFormer
from uavkernels.models.networks.config import AutoUAVFormerConfig
from uavkernels.models.networks.necks.mkcd import MKCDFPN
from uavkernels.search.settings import Sampling
from uavkernels.search.space import SearchSpace


def _count(*modules: nn.Module) -> int:
    return sum(parameter.numel() for module in modules for parameter in module.parameters())


class Supernet(AutoUAVFormer):
    """Holds one set of weights, whose leading slices serve every architecture of a space.

    Args:
        config: The model's other options. Its own architecture is not used.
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
        super().__init__(
            config.replace(architecture=space.largest()), pretrained, space.stage_counts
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

    def fuse(self) -> NoReturn:
        """Refuse, since only an extracted architecture can be fused."""
        raise RuntimeError("a supernet cannot be fused; extract an architecture, and fuse that")

    def count_parameters(self, architecture: Architecture) -> int:
        """Count a candidate's parameters without building it.

        Args:
            architecture: The candidate.

        Returns:
            The count for the extracted model, unfused and without its super-resolution branch.
        """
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
            A model of its own, with a copy of the leading slice of each weight.
        """
        with torch.random.fork_rng(devices=[]):
            model = AutoUAVFormer(self.config.replace(architecture=architecture))
        shared = self.state_dict()
        model.load_state_dict(
            {
                name: shared[name][tuple(map(slice, own.shape))]
                for name, own in model.state_dict().items()
            }
        )
        model.pretrained = self.pretrained
        return model.to(self.encoder.position).train(self.training)
