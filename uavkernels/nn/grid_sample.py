from torch import Tensor, nn

from uavkernels import ops


class DeformableGridSample(nn.Module):
    """`ops.deformable_grid_sample` as a module. It has no parameters."""

    def forward(
        self, x: Tensor, offsets: Tensor, gate: Tensor | None = None, add_to: Tensor | None = None
    ) -> Tensor:
        return ops.deformable_grid_sample(x, offsets, gate, add_to=add_to)
