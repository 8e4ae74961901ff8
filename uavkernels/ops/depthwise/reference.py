import torch.nn.functional as F
from torch import Tensor


def multi_kernel_depthwise_conv2d(
    x: Tensor, weights: list[Tensor], biases: list[Tensor], dilations: list[int], identity: bool
) -> Tensor:
    terms = [x] if identity else []
    for i, (weight, dilation) in enumerate(zip(weights, dilations, strict=True)):
        padding = [dilation * (side // 2) for side in weight.shape[2:]]
        bias = biases[i] if i < len(biases) else None
        terms.append(F.conv2d(x, weight, bias, 1, padding, dilation, groups=x.shape[1]))
    return sum(terms[1:], terms[0])
