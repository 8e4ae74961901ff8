"""Replayed training gives what plain training does. With no GPU, a graph reruns its code."""

import contextlib
import copy
import gc
import itertools
import weakref
from types import SimpleNamespace

import pytest
import torch

pytest.importorskip("pydantic")

import uavkernels
from uavkernels.errors import FallbackWarning
from uavkernels.models import Target, create_model
from uavkernels.models.training import recording, replay
from uavkernels.models.training.muon import Muon
from uavkernels.ops.torch_internals import EagerDispatchMode, tree_leaves

from ..helpers import LEAN_MODEL, TINY_AUTOUAVFORMER, randomise, some_targets
from .stand_ins import DEVICE, HAS_GPU

pytestmark = [pytest.mark.gpu]
pytestmark.append(pytest.mark.filterwarnings("error::uavkernels.errors.FallbackWarning"))
AS_IN_THE_PAPERS = {"local": False, "dense_matches": 0, "denoising_queries": 5}
MODELS = {"hsf-detr-nano": LEAN_MODEL, "autouavformer-nano": TINY_AUTOUAVFORMER}


class Tape(EagerDispatchMode):
    """Stands in for a graph: it repeats the ops on the same tensors, and runs no other code."""

    def __init__(self):
        super().__init__()
        self.steps = []

    def __torch_dispatch__(self, op, types, arguments=(), named=None):
        result = op(*arguments, **named or {})
        if not op.is_view:
            self.steps.append((op, arguments, named or {}, result))
        return result

    def pool(self):
        return None

    @torch.no_grad()
    def replay(self):
        for op, arguments, named, result in self.steps:
            anew = op(*arguments, **named)
            for kept, new in zip(tree_leaves(result), tree_leaves(anew), strict=True):
                if isinstance(kept, torch.Tensor):
                    kept.data.copy_(new)


@pytest.fixture(autouse=True)
def _graphs(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    if HAS_GPU:
        yield
        return
    monkeypatch.setattr(recording, "capture", lambda *_: Tape())
    monkeypatch.setattr(torch.cuda, "Stream", SimpleNamespace)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "synchronize", id)
    with uavkernels.backend("reference"):
        yield


def batch(side, *counts):
    targets = [Target(*(part.to(DEVICE) for part in own)) for own in some_targets(*counts)]
    return torch.rand(len(counts), 3, side, side, device=DEVICE), targets


def losses_and_gradients(model, network, batches):
    """The gradients of the batches add up, as they do under `accumulate`."""
    model.zero_grad()
    values = []
    for own in batches:
        torch.manual_seed(0)
        losses = network(*own)
        sum(losses.values()).backward()
        values.append({name: loss.item() for name, loss in losses.items()})
        del losses
    return values, {name: own.grad for name, own in model.named_parameters()}


def assert_same(found, expected):
    assert found[0] == [pytest.approx(own, rel=1e-3, abs=1e-5) for own in expected[0]]
    largest = max(own.norm() for own in expected[1].values() if own is not None)
    for name, wanted in expected[1].items():
        assert (found[1][name] is None) == (wanted is None), name
        if wanted is not None:
            assert (found[1][name] - wanted).norm() <= 1e-2 * wanted.norm() + 1e-5 * largest, name


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("options", [{}, AS_IN_THE_PAPERS], ids=["local", "denoising"])
def test_losses_and_gradients_are_the_plain_ones_on_new_data_and_weights(name, options):
    plain = randomise(create_model(name, num_classes=3, **MODELS[name] | options)).to(DEVICE)
    model = copy.deepcopy(plain.train())
    next(model.parameters()).requires_grad = next(plain.parameters()).requires_grad = False
    replayed, calls, output = replay.ReplayedLosses(model), [], model.training_output
    model.training_output = lambda *inputs: calls.append(1) or output(*inputs)
    # In the first two, the denoising queries differ in number but are rounded to one shape.
    kinds = [(64, 2, 1), (64, 0, 3), (96, 0, 0)]
    for turn in range(3):
        batches, calls[:] = [batch(*kind) for kind in kinds], []
        expected = losses_and_gradients(plain, plain, batches)
        assert_same(losses_and_gradients(model, replayed, batches), expected)
        assert bool(calls) == (turn < 2)
        with torch.no_grad():
            for own in (*plain.parameters(), *model.parameters()):
                own.mul_(0.98)
    if HAS_GPU:  # A real capture runs nothing, so BatchNorm counts each batch once.
        torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("fault", ["waits", "holds its input fixed"])
def test_a_recording_that_fails_warns_once_and_training_goes_on(fault):
    plain = randomise(create_model("hsf-detr-nano", num_classes=3, **LEAN_MODEL)).to(DEVICE).train()
    model, batches = copy.deepcopy(plain), [batch(64, 2, 1) for _ in range(4)]
    encode, calls = model.encode, itertools.count(1)

    def faulty(images):
        if next(calls) != 3:  # The first pass and the check's come before the capture.
            return encode(images)
        if fault == "holds its input fixed":
            return encode(batches[0][0])
        if not HAS_GPU:
            raise RuntimeError("operation not permitted when stream is capturing")
        return encode(images * images.sum().item())

    model.encode = faulty
    with pytest.warns(FallbackWarning, match="without CUDA graphs") as caught:
        found = losses_and_gradients(model, replay.ReplayedLosses(model), batches)
    assert len(caught) == 1
    assert_same(found, losses_and_gradients(plain, plain, batches))
    assert torch.rand(3, device=DEVICE).isfinite().all()  # Torch's generator has left the capture.
    torch.cuda.empty_cache()  # So has its allocator.


@pytest.mark.parametrize("fails", [False, True])
def test_no_copy_of_a_weight_from_a_capture_stays_in_autocasts_cache(fails):
    layer, x = torch.nn.Linear(8, 8, bias=False, device=DEVICE), torch.ones(8, 8, device=DEVICE)
    layer(x).sum().backward()

    def function(x):
        result = layer(x)
        if fails:
            raise torch.OutOfMemoryError
        return result

    with torch.autocast(x.device.type, torch.bfloat16):
        with pytest.raises(torch.OutOfMemoryError) if fails else contextlib.nullcontext():
            recording.Recording(function, [x], [layer.weight], torch.cuda.Stream(), None)
        torch.nn.init.ones_(layer.weight)  # The cache does not see this.
        assert (layer(x) == 8).all()


def test_no_earlier_autograd_graph_lives_on_into_a_capture():
    layer, x = torch.nn.Linear(8, 8, bias=False, device=DEVICE), torch.ones(8, 8, device=DEVICE)
    cycle = [layer(x)]
    cycle[0].sum().backward()
    cycle.append(cycle)
    earlier = weakref.ref(cycle[0])
    gc.collect()  # Now it is among the old objects, which are seldom looked at.
    del cycle

    def function(x):
        assert earlier() is None
        return layer(x)

    recording.Recording(function, [x], [layer.weight], torch.cuda.Stream(), None)


@pytest.mark.needs_gpu
def test_released_recordings_give_their_memory_back():
    model = create_model("hsf-detr-nano", num_classes=3, **LEAN_MODEL).to(DEVICE).train()
    replayed = replay.ReplayedLosses(model)
    losses_and_gradients(model, replayed, [batch(256, 2, 1)] * 3)
    before = torch.cuda.memory_reserved()
    replayed.release()
    assert torch.cuda.memory_reserved() < before


@pytest.mark.needs_gpu
def test_muon_takes_the_same_steps_when_it_is_replayed():
    shapes = [(24, 8, 3, 3), (16, 40), (40, 16)]
    plain = [torch.randn(shape, device=DEVICE) for shape in shapes]
    replayed = copy.deepcopy(plain)
    optimisers = [
        Muon([{"params": weights, "weight_decay": 0.1}], 0.1, cuda_graph=weights is replayed)
        for weights in (plain, replayed)
    ]
    for _ in range(3):
        for first, second in zip(plain, replayed, strict=True):
            first.grad = torch.randn_like(first)
            second.grad = first.grad.clone()
        for optimiser in optimisers:
            optimiser.step()
    torch.testing.assert_close(replayed, plain)
