"""What every detector does around its own backbone and neck."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, Self, overload

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from uavkernels.models.networks.config import WINDOW, ModelConfig
from uavkernels.models.networks.decoders.denoising import NoisyQueries, make_denoising
from uavkernels.models.networks.decoders.queries import DecoderOutput, QueryDecoder
from uavkernels.models.networks.layers.conv import fold_all
from uavkernels.models.networks.layers.trained import Linear
from uavkernels.models.networks.losses.criterion import Losses, detection_losses
from uavkernels.models.networks.structures import Objects, Predictions, Target, join_targets
from uavkernels.nn import SlicedLinear
from uavkernels.nn.convolution import FusedLinear
from uavkernels.ops.constants import constant

STRIDE = 32


class PaddedImages(NamedTuple):
    """The decoder's boxes are normalised to the padded input, and the caller's to the real one."""

    images: Tensor
    extent: Tensor  # Its width and height, over the real input's.


def pad(images: Tensor) -> PaddedImages:
    """Pad images on the right and bottom to a multiple of the coarsest stride."""
    if images.dim() != 4 or images.shape[1] != 3 or not images.is_floating_point():
        found = f"{images.dtype} {tuple(images.shape)}"
        raise ValueError(f"images must be floats of shape (B, 3, H, W), not {found}")
    height, width = images.shape[2:]
    padded = F.pad(images, (0, -width % STRIDE, 0, -height % STRIDE))
    extent = constant(
        (padded.shape[3] / width, padded.shape[2] / height),
        torch.promote_types(images.dtype, torch.float32),
        images.device,
    )
    return PaddedImages(padded.contiguous(memory_format=torch.channels_last), extent)


def prepare_batch(images: Tensor, targets: Sequence[Target]) -> tuple[PaddedImages, Objects]:
    """Pad a training batch's images, and join its targets."""
    padded = pad(images)
    if len(targets) != len(images):
        raise ValueError(f"there are {len(targets)} targets for {len(images)} images")
    objects = join_targets(targets)
    return padded, objects._replace(boxes=objects.boxes.to(padded.extent.dtype))


class TrainingOutput(NamedTuple):
    decoded: DecoderOutput
    own_losses: Losses  # Those that need no objects.


class DetectionModel(nn.Module):
    """Finds objects in a batch of images. Both detectors derive from it; `create_model` builds one.

    Attributes:
        config: The settings that it was built from.
        fused: Whether `fuse` has been called.
    """

    config: ModelConfig
    backbone: nn.Module
    decoder: QueryDecoder
    fused = False
    pretrained = False  # Whether the backbone alone has learned, elsewhere.

    def encode(self, images: Tensor) -> list[Tensor]:
        """Return the feature maps at strides 8, 16 and 32, for padded images."""
        raise NotImplementedError

    @overload
    def forward(self, images: Tensor) -> Predictions: ...
    @overload
    def forward(self, images: Tensor, targets: Sequence[Target]) -> Losses: ...

    def forward(
        self, images: Tensor, targets: Sequence[Target] | None = None
    ) -> Predictions | Losses:
        """Predict boxes or, if given the true objects, compute the training losses.

        Args:
            images: RGB images in [0, 1], of shape (B, 3, H, W), with any height and width.
            targets: One `Target` for each image. A fused model takes none.

        Returns:
            Without targets, `logits` (B, Q, classes) and `boxes` (B, Q, 4), where a box is
            (cx, cy, w, h) as shares of the image's sides. With targets, a dict of weighted scalar
            losses by name, whose sum is the loss to train on.
        """
        if targets is None:
            padded = pad(images)
            return self.decode(self.encode(padded.images), padded.extent)
        if self.fused:
            raise RuntimeError("a fused model has lost its training parts; train an unfused one")
        return self.losses(*prepare_batch(images, targets))

    def decode(self, maps: Sequence[Tensor], extent: Tensor) -> Predictions:
        logits, boxes = self.decoder(maps).heads
        return Predictions(logits[-1], boxes[-1] * extent.repeat(2))

    def training_output(self, images: Tensor, noisy: NoisyQueries | None) -> TrainingOutput:
        """Run the part of a training pass whose steps depend on nothing but the inputs' shapes."""
        return TrainingOutput(self.decoder(self.encode(images), noisy, supervised=True), {})

    def losses(self, padded: PaddedImages, objects: Objects) -> Losses:
        return self.losses_of(partial(self.training_output, padded.images), padded.extent, objects)

    def decoder_losses(self, maps: Sequence[Tensor], extent: Tensor, objects: Objects) -> Losses:
        def decode(noisy: NoisyQueries | None) -> TrainingOutput:
            return TrainingOutput(self.decoder(maps, noisy, supervised=True), {})

        return self.losses_of(decode, extent, objects)

    def losses_of(
        self,
        network: Callable[[NoisyQueries | None], TrainingOutput],
        extent: Tensor,
        objects: Objects,
    ) -> Losses:
        """Give a network the objects' denoising queries, and return the losses of its output."""
        on_padded = objects._replace(boxes=objects.boxes / extent.repeat(2))
        denoising = make_denoising(on_padded, self.config)
        output, own_losses = network(None if denoising is None else denoising.queries)
        if self.config.local:
            # Distances count in windows, so that a pixel's error weighs the same on any input.
            sides = tuple(n * STRIDE / WINDOW for n in reversed(output.shapes[-1]))
            extent = constant(sides, extent.dtype, extent.device)
            objects = objects._replace(boxes=on_padded.boxes * extent.repeat(2))
        gain = self.decoder.wise_gain
        return detection_losses(output, denoising, objects, extent, self.config, gain) | own_losses

    def deployable(self) -> Self:
        """Return the model without its training-only branches. The two share their tensors."""
        return self

    def pretrained_parameters(self) -> list[nn.Parameter]:
        return list(self.backbone.parameters()) if self.pretrained else []

    @torch.no_grad()
    def fuse(self) -> Self:
        """Make the model faster for prediction, in place. It can no longer be trained after that.

        It folds BatchNorm and parallel branches into convolutions, replaces layers with fused
        ones, and drops the training-only parts. Hooks on a replaced layer are dropped with it.

        Returns:
            This model, in evaluation mode. Its predictions are the same up to rounding.
        """
        if not self.fused:
            fold_all(self)
            for name, layer in list(self.named_modules(remove_duplicate=False)):
                if type(layer) in (nn.Linear, Linear, SlicedLinear):
                    self.set_submodule(name, FusedLinear(layer))
            self.fused = True
        return self.eval()


def configure_layers(root: nn.Module, config: ModelConfig | None) -> None:
    """Make convolution weights channels-last, and give BatchNorm the config's constants."""
    for module in root.modules():
        if isinstance(module, nn.BatchNorm2d) and config is not None:
            module.eps, module.momentum = config.norm_eps, config.norm_momentum
        elif isinstance(module, nn.Conv2d):
            module.weight.data = module.weight.data.to(memory_format=torch.channels_last)
