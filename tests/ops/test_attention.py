"""The attention core and the sliced ops."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import uavkernels
from uavkernels import ops
from uavkernels.ops import extension

from .conftest import ISAS
from .harness import (
    Call,
    Recorder,
    assert_matches_reference,
    attention,
    sliced_attention,
    sliced_layer_norm,
    sliced_linear,
)


@pytest.mark.large
@pytest.mark.parametrize("width", range(256, 417, 32))
@pytest.mark.parametrize("heads", [1, 2, 4, 8, 16, 32])
@pytest.mark.quick(width=[288, 416])
@pytest.mark.quick(heads=[32])
def test_all_36_head_widths(backend, width, heads):
    assert_matches_reference(sliced_attention(1, 70, heads, width // heads, 416 - width))


@pytest.mark.parametrize("width", [1, 7, 24, 130])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.quick(on="triton", width=[1, 7], dtype=[torch.float32])
@pytest.mark.quick(on="triton", width=[130], dtype=[torch.float16])
def test_other_head_widths(backend, width, dtype):
    call = attention(1, 70, heads=2, width=width, value_width=width)
    assert_matches_reference(call.map(lambda _, tensor: tensor.to(dtype)))


@pytest.mark.large
@pytest.mark.parametrize(("queries", "keys"), [(1, 1), (1, 1500), (3, 37), (17, 300), (70, 101)])
def test_few_queries_and_rows_a_kilobyte_apart(backend, queries, keys):
    assert_matches_reference(attention(1, queries, keys, heads=4, width=64, value_width=21))


@pytest.mark.large
def test_400_tokens(backend):
    assert_matches_reference(sliced_attention(1, 400, 32, 9, 128))


@pytest.mark.large
def test_batch_times_heads_over_65535(backend):
    assert_matches_reference(attention(260, 2, 2, 256, 1, 1))


@pytest.mark.parametrize("scale", [0.0, -1.0, 30.0])
def test_flat_and_very_sharp_scores(backend, scale, monkeypatch):
    """A GPU sums a product in one order, however it is tiled. The interpreter's BLAS may not."""

    def in_order(a, b, dtype):
        terms = a[..., None].astype(dtype) * b[..., None, :, :].astype(dtype)
        return terms.cumsum(-2)[..., -1, :]

    monkeypatch.setattr(np, "matmul", in_order)
    assert_matches_reference(attention(scale=scale))


@pytest.mark.parametrize("value_width", [18, 150])
@pytest.mark.quick(on="triton", value_width=[18])
def test_a_lone_key_gives_the_query_no_gradient(backend, value_width):
    call = attention(keys=1, value_width=value_width)
    assert call.results(torch.randn(call().shape))["query"].abs().max() < 1e-6


@pytest.mark.parametrize("queries", [2, 21])
def test_a_nan_query_spoils_its_own_row_alone(backend, queries):
    call = attention(queries=queries)
    call.tensors["query"][1, 1, 2, 0] = torch.nan
    assert call().isnan().nonzero()[:, :3].unique(dim=0).tolist() == [[1, 1, 2]]


def test_the_score_matrix_is_never_stored():
    call, saved = attention(1, 300, 300, 2).map(lambda _, tensor: tensor.requires_grad_()), []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: saved.append(t.numel()), lambda _: None
    ):
        call()
    assert sum(saved) < 300 * 300


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize(("width", "keys"), [(64, 5), (192, 5), (192, 800)])
def test_wide_heads_with_few_keys_train_on_the_formula_without_avx512(
    monkeypatch, isa, width, keys
):
    monkeypatch.setattr(extension, "kernels", ISAS[isa])
    call = attention(1, 3, keys, 1, width).map(lambda _, tensor: tensor.requires_grad_())

    def runs_our_kernel(context):
        with context, Recorder() as recorder:
            call()
        return bool(recorder.calls)

    assert runs_our_kernel(torch.enable_grad()) == (isa == "avx512" or (width, keys) != (192, 5))
    assert runs_our_kernel(torch.no_grad())
    assert runs_our_kernel(uavkernels.backend("cpu"))


def standalone_attention(x, qkv_weight, qkv_bias, out_weight, out_bias, position):
    """torch's own attention on copies of the slices."""
    query, key, value = (
        F.linear(x, qkv_weight[i, :15, :15].clone(), qkv_bias[i, :15])
        .view(2, 19, 3, 5)
        .transpose(1, 2)
        for i in range(3)
    )
    attended = F.scaled_dot_product_attention(query + position[:, :5], key + position[:, :5], value)
    return F.linear(
        attended.transpose(1, 2).flatten(2), out_weight[:15, :15].clone(), out_bias[:15]
    )


@pytest.mark.parametrize(
    ("example", "oracle"),
    [
        (sliced_attention, standalone_attention),
        (
            sliced_linear,
            lambda x, weight, bias: (x[..., None, :] * weight[:5, :9]).sum(-1) + bias[:5],
        ),
        (
            sliced_layer_norm,
            lambda x, weight, bias: (
                (x - x.mean(-1, True)) / (x.var(-1, False, True) + 1e-5).sqrt() * weight[:9]
                + bias[:9]
            ),
        ),
    ],
)
def test_only_the_leading_slice_is_read_or_gets_a_gradient(backend, example, oracle):
    call = example()
    grad = torch.randn(call().shape)
    expected = Call(oracle, call.tensors).results(grad)
    for name, tensor in list(call.tensors.items())[1:]:
        size = 5 if name == "position" else 15 if example is sliced_attention else 9
        tensor[..., size:] = torch.nan
        assert not expected[name][..., size:].any()
    torch.testing.assert_close(call.results(grad), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("example", "products"), [(sliced_attention, 4), (sliced_linear, 1)])
def test_the_matrix_products_read_the_weights_in_place(example, products):
    call, operands = example(), []

    class Spy(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op is torch.ops.aten.addmm.default:
                operands.append(args[2].untyped_storage().data_ptr())
            return op(*args, **(kwargs or {}))

    with Spy():
        call()
    assert len(operands) == products
    assert set(operands) <= {tensor.data_ptr() for tensor in call.tensors.values()}


def test_bad_sizes_are_named():
    tensors = sliced_attention(spare=0).tensors
    with pytest.raises(ValueError, match=r"num_heads \(4\) must divide x's width \(15\)"):
        ops.sliced_attention(**tensors, num_heads=4)
    with pytest.raises(ValueError, match="qkv_weight has room for 15, but x's width is 16"):
        ops.sliced_attention(**tensors | {"x": torch.ones(2, 19, 16)}, num_heads=4)
    with pytest.raises(ValueError, match="weight has room for 3, but out_features is 4"):
        ops.sliced_linear(torch.ones(2), torch.ones(3, 3), None, 4)
    with pytest.raises(ValueError, match="weight has room for 3, but x's width is 4"):
        ops.sliced_layer_norm(torch.ones(4), torch.ones(3), torch.ones(3))


def test_torchs_layout_is_named_in_errors_and_in_a_warning(recwarn):
    query, key = torch.randn(1, 4, 70, 8), torch.randn(1, 4, 9, 8)
    with pytest.raises(ValueError, match=r"key must have shape .*\.transpose\(1, 2\)"):
        ops.multi_head_attention(query, key, key)
    found = ops.multi_head_attention(*(t.transpose(1, 2) for t in (query, key, key)))
    expected = torch.nn.functional.scaled_dot_product_attention(query, key, key)
    torch.testing.assert_close(found.transpose(1, 2), expected)
    ops.multi_head_attention(key, key, key)  # More heads than tokens, but not unusually many.
    assert not recwarn
    with pytest.warns(UserWarning, match=r"70 heads and 4 tokens.*\.transpose\(1, 2\)"):
        ops.multi_head_attention(query, query, query)
