"""The op's formula in plain PyTorch, which the tests and self-checks compare with."""

from torch import Tensor


def multi_head_attention(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    query, key, value = (tensor.transpose(1, 2) for tensor in (query, key, value))
    return (((scale * query) @ key.mT).softmax(-1) @ value).transpose(1, 2)
