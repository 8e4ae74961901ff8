"""Other libraries' calls, on our kernels. Change the import, and keep the rest of the program."""

from uavkernels.compat.deformable_attention import MSDeformAttnFunction
from uavkernels.compat.deformable_convolution import deform_conv2d
from uavkernels.compat.resampling import grid_sample

__all__ = ["MSDeformAttnFunction", "deform_conv2d", "grid_sample"]
