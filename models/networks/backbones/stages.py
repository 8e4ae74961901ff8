"""What backbones of several stages share."""

from collections.abc import Iterable

from torch import Tensor, nn


def run_stages(stages: Iterable[nn.Module], x: Tensor) -> list[Tensor]:
    """Run stages one after another, and return the map that each gives."""
    maps = []
    for stage in stages:
        x = stage(x)
        maps.append(x)
    return maps


class PixelNorm(nn.LayerNorm):
    """LayerNorm over the channels of each pixel of a map (B, C, H, W)."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.movedim(1, 3)).movedim(3, 1)
