"""The super-resolution branch: in training alone, it makes the backbone keep fine detail."""

import torch.nn.functional as F
from torch import Tensor, nn

from uavkernels.models.networks.layers.conv import ConvNorm, concatenate
from uavkernels.models.networks.layers.trained import Conv2d, DoublingConv2d, resize


def _conv(inputs: int, outputs: int, kernel: int = 3) -> nn.Conv2d:
    return Conv2d(inputs, outputs, kernel, padding=kernel // 2)


class SuperResolutionLoss(nn.Module):
    """Redraws the input at half its size from the backbone's stride-8 and stride-32 maps."""

    def __init__(self, fine_width: int, coarse_width: int, width: int, blocks: int) -> None:
        super().__init__()
        self.fine = nn.Sequential(_conv(fine_width, 2 * width, 1), nn.ReLU())
        self.coarse = nn.Sequential(_conv(coarse_width, 2 * width, 1), nn.ReLU())
        self.fuse = nn.Sequential(
            _conv(4 * width, 4 * width),
            nn.ReLU(),
            _conv(4 * width, 2 * width),
            nn.ReLU(),
            _conv(2 * width, width, 1),
        )
        squeezed = max(4, width // 16)
        self.excite = nn.Sequential(
            nn.AdaptiveAvgPool2d(1),
            _conv(width, squeezed, 1),
            nn.ReLU(),
            _conv(squeezed, width, 1),
            nn.Sigmoid(),
        )
        self.head = _conv(width, width)
        self.blocks = nn.ModuleList(
            nn.Sequential(_conv(width, width), nn.ReLU(), _conv(width, width))
            for _ in range(blocks)
        )
        self.tail = _conv(width, width)
        self.draw = nn.Sequential(  # The identities give the layers their numbers in stored runs.
            DoublingConv2d(width),
            nn.Identity(),
            DoublingConv2d(width),
            nn.Identity(),
            _conv(width, 3),
            ConvNorm(3, 3, activation=nn.Tanh),
        )

    def forward(self, fine: Tensor, coarse: Tensor, images: Tensor) -> Tensor:
        x = self.fuse(concatenate(self.fine(fine), resize(self.coarse(coarse), fine)))
        x = skip = self.head(x * self.excite(x))
        for block in self.blocks:
            x = x + block(x)
        drawn = self.draw(self.tail(x) + skip).to(images.dtype)
        wanted = resize(images, drawn, antialias=True)
        return F.l1_loss(drawn, 2 * wanted - 1)
