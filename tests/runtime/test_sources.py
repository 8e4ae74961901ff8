import numpy as np
import pytest
from PIL import Image

from uavkernels import models
from uavkernels.cli.predict import predict
from uavkernels.data.stretch import stretch
from uavkernels.errors import DataWarning, InputError

from ..helpers import write_clip
from .white import detector, save_scene, scene

PICTURES = [scene((4, 4, 20, 12)), scene((40, 8, 48, 24))]


def test_one_result_of_a_list_is_drawn_on_its_own_picture(tmp_path):
    model, first, second = detector(), *PICTURES
    sources = [first, save_scene(tmp_path / "a.png"), second, np.stack(PICTURES)]
    results = model.predict(sources)
    assert [result.frame for result in results] == [0, 0, 0, 0, 1]
    assert results[2] == model.predict(second)[0]
    pictures = model.draw(sources, model.stream(sources))
    assert [model.draw(sources, result) for result in results] == pictures


@pytest.mark.parametrize("batch", [np.stack, list])
def test_an_iterator_of_batches_is_numbered_through(batch):
    results = detector().predict(batch(PICTURES) for _ in range(2))
    assert [result.frame for result in results] == [0, 1, 2, 3]


def test_the_frames_before_a_generators_own_error_get_their_results():
    def camera():
        yield from PICTURES
        raise RuntimeError("unplugged")

    results = []
    with pytest.raises(RuntimeError, match="unplugged"):
        results.extend(detector(batch_size=8).stream(camera()))
    assert len(results) == 2


@pytest.mark.parametrize("name", ["a.png", "a.webp"])
def test_an_animations_further_frames_are_mentioned(tmp_path, name):
    first, second = map(Image.fromarray, PICTURES)
    first.save(tmp_path / name, save_all=True, append_images=[second])
    with pytest.warns(DataWarning, match="only the first of its 2 frames"):
        assert len(detector().predict(tmp_path)) == 1


def test_a_photo_that_is_only_named_like_ours_is_mentioned(tmp_path):
    for name in ("a.png", "moving.boxes.jpg"):
        save_scene(tmp_path / name)
    with pytest.warns(DataWarning, match=r"passed over .*moving\.boxes\.jpg"):
        assert len(detector().predict(tmp_path)) == 1


@pytest.mark.parametrize("kind", [np.float32, np.float64])
@pytest.mark.parametrize("sign", [1, -1])
def test_a_border_of_the_largest_float_is_no_part_of_the_range(kind, sign):
    values = np.random.default_rng(0).uniform(7000, 9000, (40, 40)).astype(kind)
    bordered = np.pad(values, 8, constant_values=sign * np.finfo(kind).max)
    assert stretch(bordered).crop((8, 8, 48, 48)) == stretch(values)


def test_a_video_of_one_frame_is_not_called_an_image(tmp_path, onnx_file, capsys):
    predict(write_clip(tmp_path / "a.mp4", 1), tmp_path / "out", str(onnx_file), "jsonl")
    assert "in 1 frame of 1 of 1 files" in capsys.readouterr().out


def test_weights_under_an_onnx_name_and_classes_in_a_dict_are_refused(tmp_path):
    starter = models.Detector.load()
    with pytest.raises(InputError, match="export writes ONNX"):
        starter.save(tmp_path / "w.onnx")
    assert not list(tmp_path.iterdir())
    with pytest.raises(InputError, match="not be a dict"):
        models.Detector(starter.model, dict(enumerate(starter.class_names)))
