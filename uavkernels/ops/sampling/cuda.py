"""Calls the kernels of csrc/cuda/sampling.cu."""

from torch import Tensor

from uavkernels.ops.gpu.cuda_launch import launch
from uavkernels.ops.gpu.matrices import wide_or_single
from uavkernels.ops.sampling import Gradients, Samples


def _launch(name: str, samples: Samples, like_out: Tensor | None, *outputs: Tensor | None) -> None:
    launch(
        name,
        wide_or_single(samples.width, samples.value, like_out),
        *(samples.value, samples.positions),
        None if samples.weights is None else samples.weights.float(),
        *(samples.levels, (*samples.sizes(), len(samples.levels), samples.relative)),
        *(like_out, *outputs),
    )


def sample(samples: Samples, add_to: Tensor | None, out: Tensor) -> None:
    _launch("sample", samples, add_to, out)


def differentiate(samples: Samples, grad: Tensor, gradients: Gradients) -> None:
    _launch("differentiate_samples", samples, grad, *gradients)
