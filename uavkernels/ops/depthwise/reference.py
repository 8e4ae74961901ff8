"""The op's formula in plain PyTorch, which the tests and self-checks compare with."""

import torch
import torch.nn.functional as F
from torch import Tensor


def multi_kernel_depthwise_conv2d(
    x: Tensor, weights: list[Tensor], biases: list[Tensor], dilations: list[int], identity: bool
) -> Tensor:
    if x.shape[1] == 1:
        # One channel takes torch's dense path, whose CPU backward corrupts memory for some tall
        # kernels on short maps (31x13 on 13x17, in torch 2.14). Two take the depthwise path.
        weights, biases = ([torch.cat([t, t]) for t in group] for group in (weights, biases))
        x = torch.cat([x, x], dim=1)
        return multi_kernel_depthwise_conv2d(x, weights, biases, dilations, identity)[:, :1]
    terms = [x] if identity else []
    for i, (weight, dilation) in enumerate(zip(weights, dilations, strict=True)):
        padding = [dilation * (side // 2) for side in weight.shape[2:]]
        bias = biases[i] if i < len(biases) else None
        terms.append(F.conv2d(x, weight, bias, 1, padding, dilation, groups=x.shape[1]))
    return sum(terms[1:], terms[0])
