"""Calls of each op, and the comparison that all of them must pass."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from hypothesis import strategies as st

import uavkernels
from uavkernels import ops
from uavkernels.ops.torch_internals import TorchDispatchMode


@dataclass(frozen=True)
class Call:
    function: Callable
    tensors: dict  # The first is the op's main input.

    def map(self, change):
        return replace(self, tensors={name: change(name, t) for name, t in self.tensors.items()})

    def __call__(self):
        return self.function(**self.tensors)

    def results(self, grad):
        """The output and every gradient, by name."""
        tracked = self.map(lambda _, tensor: tensor.detach().requires_grad_())
        out = tracked()
        grads = torch.autograd.grad(out, list(tracked.tensors.values()), grad.to(out.dtype))
        return {"output": out.detach(), **dict(zip(self.tensors, grads, strict=True))}


class Recorder(TorchDispatchMode):
    """Notes the calls that reach our registered ops."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "uavkernels":
            self.calls.append((op, args))
        return op(*args, **(kwargs or {}))


def depthwise(
    shape=(2, 19, 9, 11),
    kernels=((3, 3), (5, 5), (7, 7)),
    dilations=None,
    biased=None,
    identity=True,
    direct_sums=False,
):
    count = len(kernels)
    tensors = {"x": torch.randn(shape)}
    for i, kernel in enumerate(kernels):
        tensors[f"weights[{i}]"] = torch.randn(shape[1], 1, *kernel)
        if biased is None or biased[i]:
            tensors[f"biases[{i}]"] = torch.randn(shape[1])

    def function(x, **named):
        weights = [named[f"weights[{i}]"] for i in range(count)]
        biases = [named.get(f"biases[{i}]") for i in range(count)]
        return ops.multi_kernel_depthwise_conv2d(
            x, weights, biases, dilations=dilations, identity=identity, direct_sums=direct_sums
        )

    return Call(function, tensors)


def fft_attention(shape=(2, 19, 6, 10), weight_shape=None, with_value=True):
    tensors = {
        "x": torch.randn(shape),
        "weight": torch.randn(shape if weight_shape is None else weight_shape),
        "alpha": torch.randn(shape[1]),
        "beta": torch.randn(shape[1]),
    }
    if with_value:
        tensors["value"] = torch.randn(shape)
    return Call(ops.fft_channel_attention, tensors)


def pointwise_attention(shape=(2, 19, 6, 10)):
    return fft_attention(shape, (*shape[:2], 1, 1), with_value=False)


def off_whole_pixels(positions):
    """The derivative jumps at whole pixels, where precisions may fairly disagree on the side."""
    return positions.floor() + positions.frac().abs().clamp(0.05, 0.95)


def grid_sample(shape=(2, 38, 7, 9), groups=2, gated=True, added=True, reach=2.0):
    batch, _, height, width = shape
    offsets = off_whole_pixels(reach * torch.randn(batch, 2 * groups, height, width))
    tensors = {"x": torch.randn(shape), "offsets": offsets}
    if gated:
        tensors["gate"] = torch.randn(batch, 1, height, width)
    if added:
        tensors["add_to"] = torch.randn(shape)
    return Call(ops.deformable_grid_sample, tensors)


def deformable_attention(
    batch=2, queries=5, heads=3, width=19, shapes=((6, 7), (3, 4), (1, 2)), points=(3, 6, 3)
):
    sides = torch.tensor([shape[::-1] for shape in shapes]).repeat_interleave(
        torch.tensor(points), 0
    )
    pixels = off_whole_pixels((sides + 3) * torch.rand(batch, queries, heads, sum(points), 2) - 2)
    tensors = {
        "value": torch.randn(batch, sum(h * w for h, w in shapes), heads, width),
        "locations": (pixels + 0.5) / sides,
        "weights": torch.randn(batch, queries, heads, sum(points)),
    }

    def function(value, locations, weights):
        return ops.multi_scale_deformable_attention(value, shapes, locations, weights, points)

    return Call(function, tensors)


def attention(batch=2, queries=21, keys=53, heads=3, width=9, value_width=19, scale=None):
    tensors = {
        "query": torch.randn(batch, queries, heads, width),
        "key": torch.randn(batch, keys, heads, width),
        "value": torch.randn(batch, keys, heads, value_width),
    }

    def function(query, key, value):
        return ops.multi_head_attention(query, key, value, scale=scale)

    return Call(function, tensors)


def sliced_attention(batch=2, tokens=19, heads=3, width=5, spare=7, placed=True):
    full = heads * width + spare
    tensors = {
        "x": torch.randn(batch, tokens, heads * width),
        "qkv_weight": torch.randn(3, full, full) / full**0.5,
        "qkv_bias": torch.randn(3, full),
        "out_weight": torch.randn(full, full) / full**0.5,
        "out_bias": torch.randn(full),
    }
    if placed:
        tensors["position"] = torch.randn(tokens, full)

    def function(**named):
        return ops.sliced_attention(**named, num_heads=heads)

    return Call(function, tensors)


def sliced_linear(batch=2, inputs=9, outputs=5, spare=3):
    tensors = {
        "x": torch.randn(batch, 4, inputs),
        "weight": torch.randn(outputs + spare, inputs + spare),
        "bias": torch.randn(outputs + spare),
    }

    def function(x, weight, bias):
        return ops.sliced_linear(x, weight, bias, outputs)

    return Call(function, tensors)


def sliced_layer_norm(batch=2, width=9, spare=3):
    weight, bias = torch.randn(2, width + spare)
    return Call(
        ops.sliced_layer_norm,
        {"x": torch.randn(batch, 4, width), "weight": weight.clone(), "bias": bias.clone()},
    )


MAP_EXAMPLES = [depthwise, fft_attention, pointwise_attention, grid_sample]
# Those that call a kernel of ours. The other two are PyTorch's own ops on slices.
NATIVE_EXAMPLES = [*MAP_EXAMPLES, deformable_attention, attention, sliced_attention]
EXAMPLES = [*NATIVE_EXAMPLES, sliced_linear, sliced_layer_norm]


def with_batch(example, batch):
    return example((batch, 6, 3, 4)) if example in MAP_EXAMPLES else example(batch)


def _sizes(*ranges):
    return st.tuples(*(st.integers(*limits) for limits in ranges))


@st.composite
def _random_depthwise(draw, shapes, sides):
    side = st.sampled_from(sides)
    branch = st.tuples(
        st.tuples(side, side), st.sampled_from([1, 1, 1, 2, 3, 4, 50]), st.booleans()
    )
    kernels, dilations, biased = zip(*draw(st.lists(branch, min_size=1, max_size=4)), strict=True)
    identity, direct_sums = draw(st.booleans()), draw(st.booleans())
    return depthwise, (draw(shapes), kernels, dilations, biased, identity, direct_sums)


@st.composite
def _random_fft_attention(draw, shapes):
    shape = draw(shapes)
    weight_shape = [draw(st.sampled_from([size, size, 1])) for size in shape]
    return fft_attention, (
        shape,
        weight_shape[draw(st.sampled_from([0, 0, 1, 2, 4])) :],
        draw(st.booleans()),
    )


@st.composite
def _random_grid_sample(draw, shapes):
    (batch, channels, height, width), groups = draw(shapes), draw(st.integers(1, 3))
    options = draw(st.tuples(st.booleans(), st.booleans(), st.sampled_from([0.5, 3.0, 30.0])))
    return grid_sample, ((batch, groups * channels, height, width), groups, *options)


@st.composite
def _random_deformable_attention(draw):
    sizes = draw(_sizes((1, 3), (1, 9), (1, 4), (1, 40)))
    level = st.tuples(_sizes((1, 12), (1, 12)), st.integers(0, 6))
    levels = draw(st.lists(level, min_size=1, max_size=4).filter(lambda ls: any(p for _, p in ls)))
    return deformable_attention, (*sizes, *zip(*levels, strict=True))


def _with_sizes(example, *ranges):
    return st.tuples(st.just(example), _sizes(*ranges))


def random_calls(small=False):
    """For each op, a strategy for an example and its arguments."""
    shapes = _sizes((1, 3), (1, 40), (1, 23), (1, 41))
    sides, tokens = [1, 3, 3, 5, 7, 9, 13, 31], (1, 150)
    if small:
        shapes, sides, tokens = _sizes((1, 2), (1, 20), (1, 9), (1, 19)), sides[:4], (1, 70)
    return {
        "attention": _with_sizes(attention, (1, 3), tokens, tokens, (1, 4), (1, 40), (1, 70)),
        "sliced_attention": _with_sizes(
            sliced_attention, (1, 3), (1, min(90, tokens[1])), (1, 4), (1, 20), (0, 9), (0, 1)
        ),
        "sliced_linear": _with_sizes(sliced_linear, (1, 3), (1, 40), (1, 40), (0, 9)),
        "sliced_layer_norm": _with_sizes(sliced_layer_norm, (1, 3), (1, 40), (0, 9)),
        "depthwise": _random_depthwise(shapes, sides),
        "fft_attention": _random_fft_attention(shapes),
        "grid_sample": _random_grid_sample(shapes),
        "deformable_attention": _random_deformable_attention(),
    }


def _sliced(tensor):
    """Every other element of a larger tensor whose other elements are NaN."""
    larger = tensor.new_full([2 * size + 1 for size in tensor.shape], torch.nan)
    return larger[(slice(1, None, 2),) * tensor.dim()].copy_(tensor)


def _channel_slice(tensor):
    """As when a model splits a channels-last map."""
    if tensor.dim() != 4:
        return tensor
    border = torch.full_like(tensor[:, :1], torch.nan)
    return LAYOUTS["channels_last"](torch.cat([border, tensor, border], 1))[:, 1:-1]


def _channel_step(tensor):
    """Converting its type packs it, and so changes its layout."""
    if tensor.dim() != 4:
        return tensor
    return LAYOUTS["channels_last"](tensor.repeat_interleave(2, 1))[:, ::2]


LAYOUTS = {
    "contiguous": lambda t: t,
    "channels_last": lambda t: t.to(memory_format=torch.channels_last) if t.dim() == 4 else t,
    "channel_slice": _channel_slice,
    "channel_step": _channel_step,
    "transposed": lambda t: t.mT.contiguous().mT if t.dim() > 1 else t,
    "sliced": _sliced,
    "expanded": lambda t: t[:1].expand(t.shape) if t.dim() else t,
    "expanded_channels": lambda t: t[:, :1].expand(t.shape) if t.dim() > 1 else t,
}


def _plain_and_exact(call, grad):
    with uavkernels.backend("reference"):
        plain = call.results(grad)
        with torch.autocast("cpu", enabled=False):
            return plain, call.map(lambda _, tensor: tensor.double()).results(grad)


def _usual_error(call, grad, name):
    """PyTorch's RMS error under other roundings: in a sum that cancels, any one is luck."""
    pairs = (_plain_and_exact(call, grad * factor) for factor in (0.91, 0.93, 0.95, 0.97, 0.99))
    errors = torch.stack([(plain[name] - exact[name]).abs().max() for plain, exact in pairs])
    return errors.square().mean().sqrt()


def assert_matches_reference(call, grad_layout="contiguous", grad=None):
    """The error against float64 is at most a small multiple of plain PyTorch's own."""
    if grad is None:
        with uavkernels.backend("reference"):
            out = call()
        grad = LAYOUTS[grad_layout](torch.randn(out.shape).to(out.dtype))
    before = call.map(lambda _, tensor: tensor.clone())
    found = call.results(grad)
    plain, exact = _plain_and_exact(before, grad)

    for name, tensor in call.tensors.items():
        torch.testing.assert_close(tensor, before.tensors[name], rtol=0, atol=0, equal_nan=True)
        assert found[name].dtype == tensor.dtype, name
    for name, wanted in exact.items():
        assert (found[name].shape, found[name].dtype) == (wanted.shape, plain[name].dtype), name
        if wanted.numel():
            error, own = ((side[name] - wanted).abs().max() for side in (found, plain))
            # PyTorch's own error can be zero by luck, so a few roundings are always allowed.
            rounding = torch.finfo(found[name].dtype).eps * max(1, wanted.abs().max())
            slack = 16 if found[name].dtype == torch.float32 else 1
            if error > 4 * own + slack * rounding:
                own = _usual_error(before, grad, name)
            assert error <= 4 * own + slack * rounding, f"{name}: {error:.2e}, PyTorch's {own:.2e}"
