"""The detectors by the wall clock, beside themselves on the reference and in other runtimes."""

import copy
import functools
import importlib.util

import numpy as np
import pytest
import torch

import uavkernels

from .devices import bench_for, is_dry_run
from .rounds import compare_models, on_our_clock

pytest.importorskip("pydantic")
from uavkernels.data.synthetic import draw_scene
from uavkernels.models import Detector, InferenceSettings, create_model, export
from uavkernels.models.deploy.replay import Replayed

each_model = pytest.mark.parametrize("name", ["hsf-detr", "autouavformer"])
each_place = pytest.mark.parametrize("place", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
CLASSES = list("abcdefghij")
STAND_IN, TILES_IN_A_FRAME = "OpenVINO, first starter, 6.4 tiles", 6.4
on_reference = uavkernels.backend("reference")


def new_model(name, bench):
    torch.manual_seed(0)
    return create_model(name, num_classes=10).to(bench.device)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("exports")


def in_openvino(path, pixels):
    """It is spared the scaling of the pixels, and is compiled for just this shape."""
    import openvino

    images = np.ascontiguousarray(pixels.transpose(0, 3, 1, 2), np.float32) / 255
    core = openvino.Core()
    network = core.read_model(path)
    network.reshape(images.shape)
    settings = {"INFERENCE_NUM_THREADS": torch.get_num_threads(), "PERFORMANCE_HINT": "LATENCY"}
    compiled = core.compile_model(network, "CPU", settings | {"INFERENCE_PRECISION_HINT": "f32"})
    return functools.partial(compiled, images)


def deployed(name, model, pixels, folder):
    """Our plan, and the rivals on our own export, in float32 and on as many threads."""
    size = pixels.shape[1:3]
    detector = Detector(model, CLASSES, InferenceSettings(size=size), runner="plan")
    path = folder / f"{name}-{size[0]}x{size[1]}.onnx"
    if not path.exists():
        export(detector, path)
    calls = {
        "ours": functools.partial(detector.runner, pixels),
        "ONNX Runtime": functools.partial(Detector.load(path).runner, pixels),
    }
    if importlib.util.find_spec("openvino"):
        calls["OpenVINO"] = in_openvino(path, pixels)
    return calls


@each_model
@each_place
@on_our_clock
@torch.no_grad()
def test_prediction(benchmark, request, folder, name, place):
    bench = bench_for(place == "gpu", request.config)
    unfused = new_model(name, bench).eval()
    fused = copy.deepcopy(unfused).fuse()
    side = 64 if is_dry_run(place == "gpu") else 640
    images = torch.rand(1, 3, side, side, device=bench.device)
    for found, expected in zip(
        fused.encode(images), on_reference(unfused.encode)(images), strict=True
    ):
        assert (found - expected).norm() < bench.tolerance * expected.norm()
    images, unfused, fused = (each.to(bench.dtype) for each in (images, unfused, fused))

    networks = {"ours": Replayed(fused), "reference": on_reference(unfused)}
    compiles = not request.config.getoption("--no-compile")
    torch.compiler.reset()  # Else earlier cases would count towards its limit of shapes.
    if place == "gpu":
        networks["fused reference"] = on_reference(fused)
        networks["fused reference, replayed"] = on_reference(Replayed(fused))
        networks["ours, not replayed"] = fused
        if compiles:
            rival = torch.compile(copy.deepcopy(fused), mode="reduce-overhead", dynamic=False)
            networks["fused reference, compiled"] = on_reference(rival)
            networks["ours, compiled"] = Replayed(torch.compile(fused, dynamic=False))
    elif compiles:
        networks["compiled"] = on_reference(torch.compile(copy.deepcopy(unfused)))
    calls = {way: lambda net=net: net(images).boxes.cpu() for way, net in networks.items()}
    if place == "cpu":
        pixels = (255 * images).byte().permute(0, 2, 3, 1).contiguous().numpy()
        calls["ours, with no plan"] = calls["ours"]
        calls |= deployed(name, fused, pixels, folder)
    compare_models(benchmark, name, "prediction, batch 1", bench, calls)


@pytest.mark.parametrize("name", ["hsf-detr-nano", "autouavformer-nano"])
@pytest.mark.parametrize("size", [(192, 192), (512, 640), (330, 420)], ids="{0[0]}x{0[1]}".format)
@pytest.mark.parametrize("batch", [1, 8])
@on_our_clock
def test_small_prediction(benchmark, request, folder, name, size, batch):
    bench = bench_for(False, request.config)
    model = new_model(name, bench)
    pixels = np.random.default_rng(0).integers(256, size=(batch, *size, 3), dtype=np.uint8)
    eager = Detector(model, CLASSES, InferenceSettings(size=size), runner="torch")
    calls = {"ours, with no plan": functools.partial(eager.runner, pixels)}
    calls |= deployed(name, model, pixels, folder)
    compare_models(benchmark, f"{name} {size[0]}x{size[1]}", f"plan, batch {batch}", bench, calls)


@on_our_clock
def test_whole_frame(benchmark, request, folder):
    """The starter from a 1080p array to boxes, beside a network alone over the same area.

    That network is the first release's starter in OpenVINO. Its time there is about half of what
    OpenVINO takes for YOLO26n on such a frame.
    """
    pytest.importorskip("openvino")
    bench = bench_for(False, request.config)
    # A scene that is drawn at full size holds a crowd, which is scanned more than once.
    frame = np.asarray(draw_scene((240, 135), np.random.default_rng(0))[0].resize((1920, 1080)))
    first = create_model("autouavformer-nano", num_classes=2, local=False, backbone="hgnetv2_nano")
    path = folder / "first-starter.onnx"
    export(Detector(first, ["drone", "bird"], InferenceSettings(size=(512, 640))), path)
    one_tile = in_openvino(path, frame[None, :512, :640])

    starter = Detector.load("starter", "cpu")
    calls = {"ours": functools.partial(starter.predict, frame), STAND_IN: one_tile}
    compare_models(benchmark, "starter 1920x1080", "array to boxes", bench, calls)
    benchmark.extra_info["seconds"][STAND_IN] *= TILES_IN_A_FRAME
