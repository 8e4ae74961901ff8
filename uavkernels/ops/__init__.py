"""The fast ops, as functions of tensors.

Each op has a folder that holds its argument checks, its formula in plain PyTorch
(`reference.py`), and the calls of its CPU kernel (`native.py`) and GPU kernels (`gpu.py`).
"""

from uavkernels.ops import flops as flops  # It registers the ops' FLOP counts.
from uavkernels.ops import gpu_batch_norm as gpu_batch_norm  # So that `info --check` covers it.
from uavkernels.ops.attention import multi_head_attention
from uavkernels.ops.convolution import fused_conv2d
from uavkernels.ops.deformable_attention import multi_scale_deformable_attention
from uavkernels.ops.depthwise import multi_kernel_depthwise_conv2d
from uavkernels.ops.fft_attention import fft_channel_attention
from uavkernels.ops.grid_sample import deformable_grid_sample
from uavkernels.ops.sliced import sliced_attention, sliced_layer_norm, sliced_linear

__all__ = [
    "deformable_grid_sample",
    "fft_channel_attention",
    "fused_conv2d",
    "multi_head_attention",
    "multi_kernel_depthwise_conv2d",
    "multi_scale_deformable_attention",
    "sliced_attention",
    "sliced_layer_norm",
    "sliced_linear",
]
