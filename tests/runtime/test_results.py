import numpy as np
import pytest
import torch
from PIL import Image

from uavkernels.data.frames import ImageFrame
from uavkernels.data.own_files import PREDICTIONS_MARK
from uavkernels.errors import DataWarning, InputError
from uavkernels.runtime import Detector

from ..helpers import write_clip
from .white import detector, save_scene, scene

WIDE, TALL = (4, 4, 20, 12), (40, 8, 48, 40)
BATCH = np.stack([scene(WIDE), scene(TALL), scene()])
TENSOR = torch.from_numpy(BATCH).permute(0, 3, 1, 2)


def test_a_result_has_arrays_and_each_class_index():
    model = detector()
    full, empty = model.predict([scene(TALL, WIDE), scene()])
    assert full.xyxy.tolist() == [list(WIDE), list(TALL)]
    assert full.scores == pytest.approx([0.9526, 0.7311], abs=1e-4)
    assert [model.class_names[index] for index in full.class_index] == ["wide", "tall"]
    assert [(d.class_index, d.category_id) for d in full.detections] == [(0, 7), (1, 3)]
    assert (empty.xyxy.shape, empty.scores.shape, empty.class_index.dtype) == ((0, 4), (0,), int)

    converted = full.to_supervision()
    assert (converted.xyxy == full.xyxy).all()
    assert (converted.confidence == full.scores).all()
    assert (list(converted.class_id), list(converted["class_name"])) == ([0, 1], ["wide", "tall"])
    assert len(empty.to_supervision()) == 0


@pytest.mark.parametrize(
    "make",
    [
        lambda: BATCH,
        lambda: iter(BATCH),
        lambda: map(Image.fromarray, BATCH),
        lambda: torch.from_numpy(BATCH),
        lambda: TENSOR,
        lambda: TENSOR[:, :1],
        lambda: iter(TENSOR / 255),
        lambda: (TENSOR / 255).requires_grad_(),
        lambda: (TENSOR / 255).bfloat16(),
    ],
)
def test_batches_tensors_and_iterators_are_predicted_and_drawn_frame_by_frame(make):
    model = detector(batch_size=2)
    results = model.predict(make())
    assert [(r.frame, r.xyxy.tolist()) for r in results] == [
        (0, [[*WIDE]]),
        (1, [[*TALL]]),
        (2, []),
    ]
    pictures = [result.plot(pixels) for result, pixels in zip(results, BATCH, strict=True)]
    assert model.draw(make(), results) == pictures
    assert model.draw(make(), results[1]) == pictures[1]
    assert [(np.asarray(p) != BATCH[i]).any() for i, p in enumerate(pictures)] == [1, 1, 0]


def test_an_endless_iterator_is_read_only_as_far_as_it_is_needed():
    def camera():
        buffer = scene()
        for left in range(10**9):
            buffer[:] = scene((left, 4, left + 9, 8))
            yield buffer

    stream = detector(batch_size=4).stream(camera())
    assert [next(stream).xyxy[0, 0] for _ in range(6)] == list(range(6))


@pytest.mark.parametrize(
    ("source", "error", "message"),
    [
        (TENSOR.float(), InputError, "from 0 to 1, not from 0 to 255"),
        (torch.full((3, 8, 8), torch.nan), InputError, "from 0 to 1"),
        (torch.zeros(5, 8, 8), InputError, r"this picture is uint8 \(5, 8, 8\)"),
        (np.zeros((1, 2, 8, 8, 3), np.uint8), InputError, "an array must be"),
        (b"a.jpg", TypeError, "not bytes"),
        (3, TypeError, "not int"),
    ],
)
def test_a_source_that_is_no_picture_is_refused(source, error, message):
    with pytest.raises(error, match=message):
        detector().predict(source)


def test_a_result_is_drawn_on_its_own_frame_of_a_folder_and_on_no_other_size(tmp_path):
    write_clip(tmp_path / "a.mkv", 3)
    save_scene(tmp_path / "b.png", WIDE)
    *frames, photo = detector().predict(tmp_path, 1)
    assert [r.seconds for r in (*frames, photo)] == pytest.approx([0, 0.04, 0.08, 0])
    assert frames[2].plot(tmp_path).getpixel((4, 4))[0] == pytest.approx(8, abs=2)
    assert photo.plot(tmp_path) == photo.plot(scene(WIDE))
    with pytest.raises(InputError, match="of a 64x48 picture, but this one is 48x64"):
        photo.plot(scene(size=(48, 64)))
    with pytest.raises(InputError, match="which of these 2 pictures"):
        photo.plot([scene(), scene()])


def test_a_scan_reads_only_windows_of_a_frame():
    windows = []

    class Watched(ImageFrame):
        def read(self, window=None):
            windows.append(window)
            return super().read(window)

    frame = Watched(Image.fromarray(scene((100, 100, 120, 110), size=(200, 200))))
    assert detector().predict(frame)[0].xyxy.round(3).tolist() == [[100, 100, 120, 110]]
    assert {(right - left, bottom - top) for left, top, right, bottom in windows} == {(64, 64)}


def test_each_page_of_a_tiff_is_a_frame(tmp_path):
    first, *rest = map(Image.fromarray, BATCH)
    first.save(tmp_path / "a.tif", save_all=True, append_images=rest)
    results = detector().predict(tmp_path / "a.tif")
    assert [(r.frame, r.xyxy.tolist()) for r in results] == [
        (0, [[*WIDE]]),
        (1, [[*TALL]]),
        (2, []),
    ]


@pytest.mark.parametrize("pattern", ["", "*", "**/*"])
def test_other_files_are_named_and_our_own_are_no_inputs(tmp_path, pattern):
    for name in ("a.png", "a.png.boxes.jpg", "out/yolo/images/a.png", "b.HEIC", "sub/c.dng"):
        save_scene(tmp_path / name)
    for name in (
        "detections.jsonl",
        f"out/yolo/{PREDICTIONS_MARK}",
        *(f"{n}.txt" for n in range(5)),
    ):
        (tmp_path / name).touch()
    named = r"passed over 7 files .*0\.txt, 1\.txt, 2\.txt and 2 more .*b\.HEIC; sub/c\.dng"
    with pytest.warns(DataWarning, match=named):
        assert [r.source for r in detector().predict(tmp_path / pattern)] == [f"{tmp_path}/a.png"]
    assert len(detector().predict(tmp_path / "out/yolo" / pattern)) == 1


def test_a_runner_takes_pixels_of_its_size_and_is_chosen_by_name(onnx_file):
    runner = Detector.load(onnx_file, runner="onnxruntime").runner
    logits, boxes = runner(np.zeros((3, 64, 64, 3), np.uint8))
    assert (logits.shape, boxes.shape, boxes.dtype) == ((3, 4, 1), (3, 4, 4), np.float32)
    for wrong in (np.zeros((3, 64, 64, 3)), np.zeros((64, 64, 3), np.uint8), BATCH):
        with pytest.raises(InputError, match=r"must be uint8 \(B, 64, 64, 3\)"):
            runner(wrong)
    with pytest.raises(InputError, match="must be onnxruntime, not 'torch'"):
        Detector.load(onnx_file, runner="torch")
    with pytest.raises(InputError, match=r"open it with uavkernels\.models\.Detector"):
        Detector.load("starter")
