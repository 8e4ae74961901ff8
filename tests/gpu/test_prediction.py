"""Prediction and validation on a stand-in GPU: what crosses to it, and how often the host waits."""

import contextlib
import inspect
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from uavkernels.data.synthetic import CLASSES
from uavkernels.errors import FallbackWarning, InputError
from uavkernels.models import Detector, InferenceSettings, create_model, evaluate
from uavkernels.models.deploy import capturing, replay
from uavkernels.models.deploy.torch_runner import MOST_GPU_PIXELS, gpu_pixels_for
from uavkernels.models.networks.structures import Predictions

from ..helpers import LEAN_MODEL, TINY_AUTOUAVFORMER, TINY_MODEL, randomise
from .stand_in_device import stand_in_cuda

SIZES = {"hsf-detr-nano": TINY_MODEL, "autouavformer-nano": TINY_AUTOUAVFORMER}
# One pass at full size, and a coarse one with another size of tile.
TWO_PASSES = InferenceSettings(size=192, tiled=True, any_size=True, object_side=64)


def tiny_model(name):
    return randomise(create_model(name, num_classes=1, **SIZES[name]))


def lean_model(classes=1):
    return create_model("hsf-detr-nano", num_classes=classes, **LEAN_MODEL)


def noise(count, height=192, width=280):
    return list(np.random.default_rng(0).integers(256, size=(count, height, width, 3), dtype="u1"))


@pytest.mark.parametrize(
    ("name", "precision"),
    [("hsf-detr-nano", "float32"), ("autouavformer-nano", "bfloat16")],
)
def test_all_the_passes_over_several_frames_take_one_upload_and_one_wait(name, precision):
    model, frames = tiny_model(name), noise(2)
    options = {"precision": precision, "cuda_graph": False, "runner": "torch", "batch_size": 2}
    expected = Detector(model, ["car"], TWO_PASSES, **options).predict(frames, 0)
    with stand_in_cuda() as gpu:
        options["batch_size"] = None
        detector = Detector(model.to("cuda"), ["car"], TWO_PASSES, **options)
        detector.predict(frames, 0)  # It uploads the network's tables.
        with gpu.counting() as counts:
            found = detector.predict(frames, 0)
    assert counts.uploads == [(torch.uint8, 2 * 3 * (192 * 288 + 192 * 192))]
    assert len(counts.syncs) == 1, counts.syncs
    for ours, wanted in zip(found, expected, strict=True):
        assert len(wanted.scores) > 0
        np.testing.assert_allclose(ours.scores[:3], wanted.scores[:3], atol=0.02)


def test_a_validation_takes_one_upload_and_one_wait(dataset):
    with stand_in_cuda() as gpu:
        model = lean_model(classes=len(CLASSES)).to("cuda")
        detector = Detector(model, CLASSES, InferenceSettings(size=64), cuda_graph=False)
        detector.predict(noise(2, 64, 64))
        with gpu.counting() as counts:
            evaluate(dataset, detector, progress=False)
    assert (counts.uploads, len(counts.syncs)) == ([(torch.uint8, 2 * 64 * 64 * 3)], 1)


def test_a_batch_grows_with_the_gpus_memory(monkeypatch):
    def pixels(gigabytes):
        properties = SimpleNamespace(total_memory=gigabytes * 2**30)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
        return gpu_pixels_for(torch.device("cuda"))

    assert (pixels(8), pixels(24), pixels(141)) == (2**21, 3 * 2**21, MOST_GPU_PIXELS)
    assert gpu_pixels_for(torch.device("cpu")) is None


@pytest.mark.slow
@pytest.mark.parametrize("name", SIZES)
def test_a_compiled_network_is_one_graph_that_holds_our_ops(name, monkeypatch):
    graphs, compile = [], torch.compile

    def note(graph, _):
        graphs.append(graph.code)
        return graph

    monkeypatch.setattr(torch, "compile", lambda *a, **named: compile(*a, backend=note, **named))
    torch._dynamo.reset()
    model, pixels = tiny_model(name), np.stack(noise(1, 64, 64))
    found = Detector(model, ["car"], InferenceSettings(size=64), compile=True).runner(pixels)
    (code,) = graphs
    assert "uavkernels.multi_scale_deformable_attention" in code
    expected = Detector(model, ["car"], InferenceSettings(size=64), runner="torch").runner(pixels)
    np.testing.assert_allclose(np.sort(found.logits, 1), np.sort(expected.logits, 1), atol=1e-3)


def test_only_the_torch_runner_compiles(tmp_path):
    with pytest.raises(InputError, match="a plan is not compiled"):
        Detector(lean_model(), ["car"], runner="plan", compile=True)
    with pytest.raises(InputError, match="compiling needs the weights"):
        Detector.load(tmp_path / "model.onnx", compile=True)


class Doubles(torch.nn.Module):
    """A network that counts its calls, and whose captured call a stand-in graph can repeat."""

    def __init__(self):
        super().__init__()
        self.calls, self.graph, self.fault = 0, None, None
        self.left_capturing = set()  # The parts of torch that have not seen a capture end.
        self.weight = torch.nn.Parameter(torch.ones(1))

    def forward(self, images):
        self.calls += 1
        result = Predictions(2 * images, 3 * images)
        if self.graph is not None:
            if self.fault == "fails":
                raise RuntimeError("operation not permitted when stream is capturing\nand more")
            read = images.clone() if self.fault == "holds its input fixed" else images
            self.graph.replay = lambda: (result[0].copy_(2 * read), result[1].copy_(3 * read))
        return result


@pytest.fixture
def network(monkeypatch):
    """Stands in for streams and graphs. Their real signatures are checked against torch's."""
    network = Doubles()
    stream = SimpleNamespace(wait_stream=id, wait_event=id, record_event=threading.Event)
    stream.device, stream.device_index = "cuda:0", 0
    signature = inspect.signature(torch.cuda.graph)

    @contextlib.contextmanager
    def capture(*arguments):
        named = signature.bind(*arguments).arguments
        assert (named["stream"], named["capture_error_mode"]) == (stream, "thread_local")
        network.graph, parts = named["cuda_graph"], {"generator", named["pool"]}
        network.left_capturing |= parts
        try:
            yield
            network.left_capturing -= parts  # As in torch 2.11, only if all has gone well.
        finally:
            network.graph = None

    assert all(hasattr(torch.cuda.Stream, name) for name in vars(stream))
    monkeypatch.setattr(torch.cuda, "graph", capture)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: SimpleNamespace(pool=lambda: None))
    monkeypatch.setattr(capturing, "abandon_pool", lambda _, id: network.left_capturing.remove(id))
    for name in ("Stream", "current_stream"):
        monkeypatch.setattr(torch.cuda, name, lambda: stream)
    for name in ("stream", "device"):
        monkeypatch.setattr(torch.cuda, name, contextlib.nullcontext)
    return network


def test_a_shape_that_recurs_is_replayed_with_no_wait(network, monkeypatch):
    monkeypatch.setattr(replay, "MOST_SHAPES", 2)
    with stand_in_cuda() as gpu:
        replayed = replay.Replayed(network)
        inputs = [torch.rand(length, device="cuda") for length in (1, 2, 3) * 4]
        found = [replayed(images) for images in inputs[:6]]
        network.calls = 0
        with gpu.counting() as counts:
            found += [replayed(images) for images in inputs[6:]]
        assert (network.calls, counts.syncs) == (2, [])  # The third shape has no recording.
        assert all(torch.equal(a.boxes, 3 * b) for a, b in zip(found, inputs, strict=True))


@pytest.mark.parametrize(
    ("fault", "reason"), [("fails", "is capturing$"), ("holds its input fixed", "other results")]
)
def test_a_bad_recording_warns_once_and_is_never_used(network, fault, reason):
    network.fault = fault
    with stand_in_cuda(), pytest.warns(FallbackWarning, match=reason) as caught:  # noqa: PT031
        replayed = replay.Replayed(network)
        for length in (1, 2) * 3:
            images = torch.rand(length, device="cuda")
            assert torch.equal(replayed(images).boxes, 3 * images)
    assert len(caught) == 1
    assert not network.left_capturing


@pytest.mark.parametrize("fault", ["fails", "holds its input fixed"])
def test_a_bad_recording_takes_the_earlier_ones_with_it(network, fault):
    with stand_in_cuda():
        replayed, (first, second) = replay.Replayed(network), torch.rand(3).cuda().split([1, 2])
        for images in (first, first, second):
            replayed(images)
        network.fault = fault
        with pytest.warns(FallbackWarning):
            replayed(second)
        network.calls = 0
        replayed(first)
    assert network.calls == 1


def test_a_gpu_replays_by_default():
    with stand_in_cuda():
        model = lean_model().to("cuda")
        by_choice = {on: Detector(model, ["car"], cuda_graph=on) for on in (None, False)}
    kinds = {on: type(each.runner._network) for on, each in by_choice.items()}
    assert kinds == {None: replay.Replayed, False: type(model)}
