"""How frames are batched for a runner that is on a GPU, and how ONNX Runtime is asked for one."""

import threading
import time
import weakref

import numpy as np
import onnxruntime
import pytest
from PIL import Image

from uavkernels.data import images
from uavkernels.data.frames import ImageFrame, UnreadFrame
from uavkernels.data.sources import list_sources
from uavkernels.errors import InputError
from uavkernels.runtime import Detector, InferenceSettings, feeding, scanning
from uavkernels.runtime.onnx_runner import CPU, CUDA, TENSORRT
from uavkernels.runtime.prediction import predict_to_folder
from uavkernels.runtime.writers import WRITERS

from .painted import FITTED, FindsPaint, crowd, detector, scene


def helpers():
    return [own for own in threading.enumerate() if own.name.startswith("uavkernels-ahead")]


@pytest.fixture(autouse=True)
def _four_cores_and_no_thread_left(monkeypatch):
    monkeypatch.setattr(feeding, "own_cores", lambda: 4)
    before = set(helpers())
    yield
    assert set(helpers()) <= before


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


@pytest.mark.parametrize(("batch_size", "most_ahead"), [(None, 5 + 4), (1, 0)])
def test_frames_are_read_on_another_thread_and_not_far_ahead(batch_size, most_ahead, monkeypatch):
    """The pictures are far larger than the inputs, so it is they that fill a batch and the pool."""
    monkeypatch.setattr(feeding, "PIXELS_PER_THREAD", 256 * 256)
    threads = []
    camera = (threads.append(threading.get_ident()) or scene(256, 256) for _ in range(20))
    spotter = Detector(OnGpu(2**17, InferenceSettings(size=64)), batch_size=batch_size)
    for done, _ in enumerate(spotter.stream(camera), 1):
        time.sleep(0.002)
        assert len(threads) - done <= most_ahead
    assert (threading.get_ident() in threads) == (batch_size == 1)


def test_few_pictures_that_each_fill_the_pool_are_in_memory_at_once(monkeypatch):
    monkeypatch.setattr(feeding, "PIXELS_PER_THREAD", 64 * 16)
    made, counts = [], []

    def read():
        image = Image.new("RGB", (64, 64))
        made.append(weakref.ref(image))
        counts.append(sum(each() is not None for each in made))
        return ImageFrame(image)

    spotter = Detector(OnGpu(64 * 64, InferenceSettings(size=64)))
    for _ in spotter.find([UnreadFrame(read, lambda: 64 * 64)] * 12, 0.5):
        time.sleep(0.002)
    assert len(counts) == 12
    assert max(counts) <= 4


@pytest.mark.parametrize(
    ("pixels", "batch_size", "is_pooled"),
    [(2**20, None, True), (2**20, 1, False), (None, 3, False)],
)
def test_only_a_gpus_files_are_decoded_side_by_side(
    tmp_path, monkeypatch, pixels, batch_size, is_pooled
):
    for width in range(64, 68):
        Image.new("RGB", (width, 64)).save(tmp_path / f"{width}.png")
    together, read_image, threads = (
        threading.Barrier(4 if is_pooled else 1),
        images.read_image,
        set(),
    )

    def read(*arguments):
        together.wait(timeout=20)
        threads.add(threading.current_thread())
        return read_image(*arguments)

    monkeypatch.setattr(images, "read_image", read)
    results = Detector(OnGpu(pixels), batch_size=batch_size).predict(tmp_path)
    assert [result.width for result in results] == [64, 65, 66, 67]
    assert (threads == {threading.current_thread()}) != is_pooled


def test_a_bad_file_or_page_costs_what_it_does_on_a_cpu(tmp_path, monkeypatch):
    (folder := tmp_path / "in").mkdir()
    pages = [Image.fromarray(scene(500, 300, crowd(count, 500, 300))) for count in (1, 2, 3, 4)]
    for name, page in zip("aceg", pages, strict=True):
        page.copy().save(folder / f"{name}.png")
    (folder / "b.jpg").write_text("no picture")
    (folder / "d.png").write_bytes((folder / "a.png").read_bytes()[:200])
    pages[0].save(folder / "f.tif", save_all=True, append_images=pages[1:])
    read_image = images.read_image

    def read(path, page, bands):
        if page in (1, 2):
            raise InputError(f"page {page} is damaged")
        return read_image(path, page, bands)

    monkeypatch.setattr(images, "read_image", read)
    told = {"cpu": [], "gpu": []}
    for name, spotter in (("cpu", detector()), ("gpu", Detector(OnGpu(2**19)))):
        out, report = tmp_path / name, told[name].append
        predict_to_folder(spotter, list_sources(folder), out, [WRITERS["jsonl"]], report)
    assert list(map(repr, told["gpu"])) == list(map(repr, told["cpu"]))
    assert [isinstance(item, InputError) for item in told["gpu"]] == [0, 1, 0, 1, 0, 0, 1, 0]


@pytest.mark.parametrize("gpu_pixels", [2**20, None])
@pytest.mark.parametrize("is_array", [True, False])
def test_a_camera_may_fill_one_picture_again_and_again(is_array, gpu_pixels):
    frames = [scene(200, 200, crowd(count, 200, 200)) for count in range(6)]

    def camera():
        array, image = scene(200, 200), Image.new("RGB", (200, 200))
        for frame in frames:
            array[:] = frame
            image.frombytes(frame.tobytes())
            yield array if is_array else image

    assert Detector(OnGpu(gpu_pixels)).predict(camera()) == detector().predict(iter(frames))


def test_a_full_batchs_results_wait_for_no_later_frame():
    answered = threading.Event()

    def camera():
        for _ in range(2):
            yield from [scene(64, 64)] * 2
            assert answered.wait(timeout=20)

    for done, _ in enumerate(Detector(OnGpu(2**20), batch_size=2).stream(camera()), 1):
        if done == 2:
            answered.set()
    assert done == 4


def test_the_next_batch_is_started_before_the_wait_for_this_one(monkeypatch):
    monkeypatch.setattr(scanning.ReadAhead, "is_ready", lambda _: True)
    runner, calls = OnGpu(2**20), []

    def start(batches):
        calls.append("start")
        wait = OnGpu.start(runner, batches)
        return lambda: calls.append("wait") or wait()

    runner.start = start
    frames = [scene(400, 300, crowd(count, 400, 300)) for count in (1, 2, 3, 4, 90, 5, 6)]
    assert Detector(runner, batch_size=2).predict(frames) == detector().predict(frames)
    assert calls[:5] == ["start", "start", "wait", "start", "wait"]


@pytest.mark.parametrize("place", ["network", "decoder", "report"])
def test_ctrl_c_or_a_fault_leaves_no_thread(tmp_path, monkeypatch, place):
    for name in range(30):
        Image.new("RGB", (8, 8)).save(tmp_path / f"{name}.png")
    error, runner = MemoryError if place == "decoder" else KeyboardInterrupt, OnGpu(2**16)

    def fail(*_):
        raise error

    if place != "report":
        monkeypatch.setattr(
            *(runner, "run") if place == "network" else (images, "read_image"), fail
        )
    before = helpers()
    with pytest.raises(error) as kept:
        predict_to_folder(Detector(runner), list_sources(tmp_path), tmp_path / "out", [], fail)
    assert helpers() == before, kept


@pytest.mark.parametrize("window", [(0, 0, 700, 400), (37, 11, 699, 390), (5, 6, 50, 40)])
def test_a_window_is_read_into_a_part_of_a_larger_array(window):
    pixels = np.random.default_rng(0).integers(256, size=(400, 700, 3), dtype="u1")
    left, top, right, bottom = window
    larger = np.zeros((410, 710, 3), np.uint8)
    place = larger[: bottom - top, : right - left]
    ImageFrame(Image.fromarray(pixels)).read_into(place, window)
    assert np.array_equal(place, pixels[top:bottom, left:right])
    assert larger.sum() == place.sum()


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
