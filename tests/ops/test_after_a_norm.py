"""At batch 1, torch's CPU BatchNorm misreads some gradient layouts. Ours must not be among them."""

import itertools

import pytest
import torch
import torch.nn.functional as F

import uavkernels
from uavkernels import nn

from ..helpers import randomise
from . import harness
from .harness import Call

HEIGHT, WIDTH = 2, 3
TOKENS = HEIGHT * WIDTH


def deformable_layer(project=True):
    layer = randomise(nn.MultiScaleDeformableAttention(8, 2, [2], project=project))
    queries, tokens = torch.randn(2, 1, TOKENS, 8)
    return Call(
        lambda **named: layer(**named, shapes=[(HEIGHT, WIDTH)]),
        {"queries": queries, "boxes": torch.rand(1, TOKENS, 4), "tokens": tokens},
    )


def on_tokens(example, shape):
    call = example()
    return Call(call.function, call.tensors | {"x": torch.randn(*shape, 9)})


MAP = (1, 4, HEIGHT, WIDTH)
# Each call, and those of its inputs that may come from a norm.
ON_MAPS = {
    "depthwise": (lambda: harness.depthwise(MAP, [(3, 3)]), ["x"]),
    "fft_attention": (lambda: harness.fft_attention(MAP), ["x", "weight", "value"]),
    "pointwise_attention": (lambda: harness.pointwise_attention(MAP), ["x"]),
    "grid_sample": (lambda: harness.grid_sample(MAP), ["x", "offsets", "gate", "add_to"]),
}
ON_TOKENS = {
    "deformable_attention": (
        lambda: harness.deformable_attention(1, TOKENS, 2, 4, [(HEIGHT, WIDTH)], [2]),
        ["value", "locations", "weights"],
    ),
    "deformable_layer": (deformable_layer, ["queries", "boxes", "tokens"]),
    "unprojected_layer": (lambda: deformable_layer(project=False), ["tokens"]),
    "attention": (lambda: harness.attention(1, TOKENS, TOKENS, 2, 4, 4), ["query", "key", "value"]),
    "sliced_attention": (lambda: harness.sliced_attention(1, TOKENS), ["x"]),
    **{
        f"{example.__name__}-{shape}": (lambda e=example, s=shape: on_tokens(e, s), ["x"])
        for example in (harness.sliced_linear, harness.sliced_layer_norm)
        for shape in [(1, TOKENS), (TOKENS, 1), (TOKENS,)]
    },
}
CASES = ON_MAPS | ON_TOKENS


def from_tokens(x):
    """Channels-last, with the odd batch stride that a view of tokens has."""
    return x.flatten(2).mT.contiguous().mT.view(x.shape)


def batch_norm(x):
    return F.batch_norm(x, None, None, training=True)


NORMS = {
    "contiguous": batch_norm,
    "frozen": lambda x: F.batch_norm(x, x.new_zeros(x.shape[1]), x.new_full(x.shape[1:2], 4)),
    "channels-last": lambda x: batch_norm(x.contiguous(memory_format=torch.channels_last)),
    "from tokens": lambda x: batch_norm(from_tokens(x)),
    "instance": F.instance_norm,
}


def assert_right_after_every_norm(case, wrap=None):
    """The right gradient is the op's own, passed back through the norm in a layout with gaps."""
    build, names = CASES[case]
    call = build()
    function = wrap(call.function) if wrap else call.function

    def gradients(norm, is_copied, is_activated, is_laid_out_safely):
        torch.manual_seed(1)
        sources, inputs = [], {}
        for name in names:
            like = call.tensors[name]
            source = torch.randn(1, like.numel() // TOKENS, HEIGHT, WIDTH, requires_grad=True)
            normed = NORMS[norm](source)
            if is_laid_out_safely:
                normed.register_hook(lambda grad: grad.repeat_interleave(2, 3)[..., ::2])
            if is_activated:
                normed = normed.sigmoid()
            if case in ON_TOKENS:
                tokens = normed.view(-1, TOKENS).T if like.dim() == 2 else normed.flatten(2).mT
                normed = (torch.cat([tokens]) if is_copied else tokens).reshape(like.shape)
            sources.append(source)
            inputs[name] = normed
        out = (call.function if is_laid_out_safely else function)(**call.tensors | inputs)
        grad = torch.randn(out.shape)
        return torch.autograd.grad(out, sources, from_tokens(grad) if case in ON_MAPS else grad)

    copying = (False, True) if case in ON_TOKENS else (False,)
    for path in itertools.product(NORMS, copying, (False, True)):
        # Inside a compiled graph, these copied tokens look just like a contiguous map's, yet need
        # the opposite order. The activation closes the gaps, so no layout serves both.
        if wrap and path == ("from tokens", True, True):
            continue
        found, expected = (gradients(*path, safely) for safely in (False, True))
        for name, ours, right in zip(names, found, expected, strict=True):
            assert right.norm() > 0
            assert (ours - right).norm() <= 1e-4 * right.norm(), (name, path)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("name", ["cpu", "reference"])
def test_gradients_pass_back_through_a_norm(case, name):
    with uavkernels.backend(name):
        assert_right_after_every_norm(case)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("name", ["cpu", "reference"])
@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
@pytest.mark.quick(case=["deformable_attention"], name=["cpu"], compiler=["inductor"])
@pytest.mark.quick(case=["pointwise_attention"], name=["reference"], compiler=["aot_eager"])
def test_they_do_so_from_a_compiled_op(case, name, compiler):
    torch.compiler.reset()
    # Each layout of the inputs is compiled by itself.
    with uavkernels.backend(name), torch._dynamo.config.patch(recompile_limit=32):
        assert_right_after_every_norm(
            case, lambda function: torch.compile(function, backend=compiler, fullgraph=True)
        )


def pyramid_after_a_norm(norm):
    call = harness.deformable_attention(1, 5, 2, 4, [(HEIGHT, WIDTH)], [2])

    def loss(x):
        value = torch.cat([norm(x).flatten(2).mT], 1).unflatten(2, (2, 4))
        return call.function(**call.tensors | {"value": value}).square().sum()

    return loss


def by_autograd(loss):
    return lambda x: torch.autograd.grad(loss(x.requires_grad_()), x)[0]


TOOLS = {
    "compiled whole": lambda loss: by_autograd(
        torch.compile(loss, backend="aot_eager", fullgraph=True)
    ),
    "grad": torch.func.grad,
    "jacrev": torch.func.jacrev,
}


@pytest.mark.parametrize("tool", TOOLS)
def test_the_guard_holds_under_torchs_transforms(tool):
    x, losses = torch.randn(1, 8, HEIGHT, WIDTH), []
    for norm in (batch_norm, lambda x: F.layer_norm(x, (HEIGHT, WIDTH))):  # Equal at batch 1.
        torch.manual_seed(1)
        losses.append(pyramid_after_a_norm(norm))
    with uavkernels.backend("cpu" if tool == "compiled whole" else "reference"):
        torch.testing.assert_close(TOOLS[tool](losses[0])(x), by_autograd(losses[1])(x))


def test_the_guard_keeps_the_references_other_derivatives():
    call = harness.sliced_attention(1, 3, 2, 2, 0).map(lambda _, tensor: tensor.double())

    def function(x):
        return call.function(**call.tensors | {"x": x})

    x = call.tensors["x"].requires_grad_()
    assert torch.autograd.gradcheck(function, x, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, x, fast_mode=True)
