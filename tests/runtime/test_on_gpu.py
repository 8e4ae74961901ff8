"""How frames are batched for a runner that is on a GPU, and how ONNX Runtime is asked for one."""

import threading

import onnxruntime
import pytest

from uavkernels.errors import InputError
from uavkernels.runtime import Detector, InferenceSettings
from uavkernels.runtime.onnx_runner import CPU, CUDA, TENSORRT

from .painted import FITTED, FindsPaint, crowd, detector, scene


class OnGpu(FindsPaint):
    def __init__(self, gpu_pixels, settings=FITTED):
        super().__init__(settings)
        self.gpu_pixels, self.rounds = gpu_pixels, []

    def run_all(self, batches):
        self.rounds.append([pixels.shape[:3] for pixels in batches])
        return super().run_all(batches)


@pytest.mark.parametrize(("pixels", "batch_size"), [(2**12, None), (2**24, 3)])
def test_the_boxes_are_those_of_a_cpus_batches(pixels, batch_size):
    frames = [scene(400, 300, crowd(count, 400, 300)) for count in (90, 1, 0)]
    frames.insert(1, scene(2300, 200, crowd(9, 2300, 200)))
    found = Detector(OnGpu(pixels), batch_size=batch_size).predict(frames)
    assert found == detector().predict(frames)


def test_a_videos_rounds_hold_all_the_passes_and_keep_their_shapes():
    runner = OnGpu(2**20)
    Detector(runner).predict([scene(640, 512)] * 7)
    full, last = ([(count, 512, 640), (count, 192, 192)] for count in (3, 1))
    assert runner.rounds == [full, full, last]


def test_no_batch_of_a_large_picture_is_larger_than_the_gpu_takes():
    runner = OnGpu(2**16, InferenceSettings(size=64, tiled=True))
    Detector(runner).predict(scene(640, 512))
    assert {batch[0] for (batch,) in runner.rounds[:-1]} == {2**16 // 64**2}


@pytest.mark.parametrize(("batch_size", "most_ahead"), [(None, 3), (1, 0)])
def test_frames_are_decoded_on_another_thread_and_only_one_batch_ahead(batch_size, most_ahead):
    """The pictures are far larger than the inputs, so it is they that fill a batch."""
    threads = []
    camera = (threads.append(threading.get_ident()) or scene(256, 256) for _ in range(9))
    spotter = Detector(OnGpu(2**17, InferenceSettings(size=64)), batch_size=batch_size)
    for done, _ in enumerate(spotter.stream(camera), 1):
        assert len(threads) - done <= most_ahead
    assert (threading.get_ident() in threads) == (batch_size == 1)


def test_results_before_an_unreadable_frame_come_before_its_error(tmp_path):
    results = Detector(OnGpu(2**20)).stream([scene(64, 64), tmp_path / "absent.png"])
    assert next(results).width == 64
    with pytest.raises(InputError, match=r"absent\.png"):
        next(results)


def pretend_to_have(monkeypatch, installed, working):
    """Return the providers that each session is asked for. All of them run on the CPU."""
    asked = []

    class Session(onnxruntime.InferenceSession):
        def __init__(self, model, options, providers, **named):
            asked.append(providers)
            super().__init__(model, options, [CPU], **named)

        def get_providers(self):
            return working

    monkeypatch.setattr(onnxruntime, "InferenceSession", Session)
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: installed)
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: None)
    return asked


@pytest.mark.parametrize(
    ("device", "names", "index"),
    [(None, [], 0), ("cuda", [CUDA], 0), ("cuda:1", [CUDA], 1), ("tensorrt", [TENSORRT, CUDA], 0)],
)
def test_an_onnx_file_takes_the_gpu_that_is_asked_for(onnx_file, monkeypatch, device, names, index):
    asked = pretend_to_have(monkeypatch, [TENSORRT, CUDA, CPU], [*names, CPU])
    loaded = Detector.load(onnx_file, device)
    assert asked == [[*((name, {"device_id": index}) for name in names), CPU]]
    assert (loaded.runner.gpu_pixels is None) == (device is None)
    assert {TENSORRT, CUDA} <= set(onnxruntime.get_all_providers())


@pytest.mark.parametrize(
    ("device", "installed", "message"),
    [
        ("cuda", [CPU], "install onnxruntime-gpu"),
        ("cuda", [CUDA, CPU], "could not start its CUDA"),
        ("tensorrt", [CUDA, CPU], "has no Tensorrt"),
        ("mps", [CUDA, CPU], "runs on cpu, cuda"),
    ],
)
def test_an_onnx_file_never_runs_on_the_cpu_in_place_of_a_gpu(
    onnx_file, monkeypatch, device, installed, message
):
    pretend_to_have(monkeypatch, installed, [CPU])
    with pytest.raises(InputError, match=message):
        Detector.load(onnx_file, device)
