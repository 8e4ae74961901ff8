"""The ops as `torch.nn` layers, which hold their parameters."""

from uavkernels.nn.deformable_attention import MultiScaleDeformableAttention
from uavkernels.nn.depthwise import MultiKernelDepthwiseConv2d
from uavkernels.nn.fft_attention import FFTChannelAttention
from uavkernels.nn.grid_sample import DeformableGridSample
from uavkernels.nn.sliced import SlicedAttention, SlicedLayerNorm, SlicedLinear

__all__ = [
    "DeformableGridSample",
    "FFTChannelAttention",
    "MultiKernelDepthwiseConv2d",
    "MultiScaleDeformableAttention",
    "SlicedAttention",
    "SlicedLayerNorm",
    "SlicedLinear",
]
