import numpy as np
import pytest
import torch
from PIL import Image
from scipy import ndimage

from uavkernels import runtime
from uavkernels.data.splits import DataSet
from uavkernels.errors import DataWarning, InputError
from uavkernels.models import Detector, create_model
from uavkernels.models.networks.base import pad
from uavkernels.models.networks.boxes import to_centres
from uavkernels.models.networks.structures import Predictions
from uavkernels.models.training.evaluation import find_in_split
from uavkernels.nn import MultiScaleDeformableAttention
from uavkernels.progress import progress_bars
from uavkernels.runtime import InferenceSettings, scanning
from uavkernels.runtime.runner import Outputs
from uavkernels.runtime.tiles import select_detections

from ..helpers import TINY_MODEL
from ..runtime.painted import FindsPaint


class FindsWhite(torch.nn.Module):
    """Stands in for a perfect model: one box around each white patch."""

    def __init__(self):
        super().__init__()
        self.unused = torch.nn.Parameter(torch.zeros(1))

    def forward(self, images):
        logits, boxes = torch.full((len(images), 8, 1), -20.0), torch.full((len(images), 8, 4), 0.5)
        sides = torch.tensor(images.shape[:1:-1]).repeat(2)
        for i, image in enumerate(images):
            for q, (y, x) in enumerate(ndimage.find_objects(ndimage.label(image[0] > 0.5)[0])):
                logits[i, q] = 3
                boxes[i, q] = to_centres(torch.tensor([x.start, y.start, x.stop, y.stop]) / sides)
        return Predictions(logits, boxes)


def perfect_detector(**settings):
    detector = Detector(
        create_model("hsf-detr-nano", num_classes=1, local=False, **TINY_MODEL),
        ["patch"],
        InferenceSettings(**settings),
        runner="torch",
    )
    detector.runner._network = FindsWhite()
    return detector


def scene(width, height, *boxes):
    pixels = np.zeros((height, width, 3), np.uint8)
    for x0, y0, x1, y1 in boxes:
        pixels[y0:y1, x0:x1] = 255
    return pixels


@pytest.mark.parametrize(
    "settings",
    [
        {"size": (100, 150)},
        {"size": (96, 160), "tiled": True},
        {"size": 64, "tiled": True, "scale": 0.5},
        {"size": 512, "tiled": True},
    ],
)
def test_boxes_come_back_in_the_images_own_pixels(settings):
    boxes = [(0, 0, 20, 10), (40, 60, 260, 140), (280, 180, 300, 200)]
    (result,) = perfect_detector(**settings).predict(scene(300, 200, *boxes))
    assert (result.width, result.height) == (300, 200)
    found = sorted(detection.box for detection in result.detections)
    np.testing.assert_allclose(found, boxes, atol=0.01)


def test_every_kind_of_source_gives_the_same_detections(tmp_path):
    pixels = scene(64, 64, (8, 16, 24, 40))
    Image.fromarray(pixels).save(tmp_path / "a b é.PNG")
    sources = [
        tmp_path,
        str(tmp_path / "a b é.PNG"),
        Image.fromarray(pixels),
        pixels,
        pixels[..., 0],
        pixels[..., 0].astype(int),
        pixels[..., 0].astype(np.uint16) * 9,
    ]
    results = perfect_detector(size=64).predict(sources)
    assert [result.source for result in results] == [sources[1]] * 2 + [None] * 5
    assert {result.detections[0].box for result in results} == {(8, 16, 24, 40)}


def test_the_threshold_defaults_to_the_saved_one():
    detector, pixels = perfect_detector(size=64, threshold=0.99), scene(64, 64, (8, 8, 20, 20))
    assert not detector.predict(pixels)[0].detections
    assert detector.predict(pixels, threshold=0.9)[0].detections
    with pytest.raises(InputError, match="threshold"):
        detector.predict(pixels, threshold=50)


def test_an_array_of_floats_is_refused():
    with pytest.raises(InputError, match="uint8"):
        perfect_detector().predict(np.zeros((8, 8, 3)))


def test_a_query_that_scores_high_for_two_classes_gives_one_box():
    predictions = Outputs(np.array([[[3.0, 4.0]]]), np.array([[[0.5, 0.5, 0.2, 0.2]]]))
    (found,) = select_detections(predictions, (100, 200), 0.5)
    assert found.labels.tolist() == [1]
    np.testing.assert_allclose(found.boxes, [[80, 40, 120, 60]], atol=1e-4)


def test_batches_that_span_images_keep_each_images_boxes(monkeypatch):
    monkeypatch.setattr(scanning, "PIXELS_PER_BATCH", 5 * 64 * 64)
    boxes = [(4 * i, 8, 4 * i + 30, 20) for i in range(5)]
    images = [Image.fromarray(scene(60 + 40 * i, 70, box)) for i, box in enumerate(boxes)]
    found = perfect_detector(size=64, tiled=True, duplicate_iou=0.5).find(images, 0.5)
    np.testing.assert_allclose(np.vstack([image.boxes for image in found]), boxes, atol=0.01)


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_half_precision_changes_the_copy_that_predicts_and_not_the_model(precision):
    model, types = create_model("hsf-detr-nano", num_classes=1, **TINY_MODEL), []
    model.lateral4.register_forward_hook(lambda *call: types.append(call[2].dtype))
    detector = Detector(model, ["car"], InferenceSettings(size=64), precision=precision)
    assert detector.predict(np.zeros((64, 64), np.uint8), 0)[0].detections
    assert types == [getattr(torch, precision)]
    assert {parameter.dtype for parameter in model.parameters()} == {torch.float32}
    with pytest.raises(InputError, match="precision must be one of float32, bfloat16, float16"):
        Detector(model, ["car"], precision="int8")


def test_a_model_trained_on_crops_sees_a_4k_frame_at_full_resolution():
    (result,) = perfect_detector(size=512, tiled=True).predict(
        scene(3840, 2160, (3830, 700, 3833, 702))
    )
    np.testing.assert_allclose(
        [d.box for d in result.detections], [(3830, 700, 3833, 702)], atol=0.01
    )


@pytest.mark.parametrize(
    "settings", [{}, {"tiled": True}, {"tiled": True, "any_size": True, "object_side": 128}]
)
def test_a_heatmap_is_hottest_where_a_confident_query_samples(settings):
    class LooksAtWhite(FindsWhite):
        def __init__(self):
            super().__init__()
            self.decoder = MultiScaleDeformableAttention(8, 4, [2])

        def forward(self, images):
            found = super().forward(images)
            queries, tokens = torch.zeros(len(images), 8, 8), torch.zeros(len(images), 1, 8)
            self.decoder(queries, found.boxes / pad(images).extent.repeat(2), tokens, [(1, 1)])
            return found

    detector = perfect_detector(size=(100, 150), **settings)
    detector._networks = detector.model, LooksAtWhite()
    pixels = scene(300, 200, (250, 160, 262, 172))
    colours = np.asarray(detector.heatmap(Image.fromarray(pixels)), float) - pixels / 2
    red = colours[..., 0] > 2 * colours[..., 1:].max(-1)
    assert ndimage.center_of_mass(red) == pytest.approx((166, 256), abs=3)


def test_the_runner_takes_pixels_and_a_heatmap_takes_any_source(tmp_path):
    model = create_model("hsf-detr-nano", num_classes=1, **TINY_MODEL).eval()
    detector = Detector(model, ["car"], InferenceSettings(size=64), runner="torch")
    pixels = np.random.default_rng(0).integers(0, 256, (2, 64, 64, 3), dtype=np.uint8)
    pixels.flags.writeable = False
    logits, boxes = detector.runner(pixels[..., ::-1])
    assert (logits.shape, boxes.shape, logits.dtype) == ((2, 12, 1), (2, 12, 4), np.float32)
    with pytest.raises(InputError, match="must be plan or torch, not 'onnxruntime'"):
        Detector(model, ["car"], runner="onnxruntime")

    Image.fromarray(pixels[0]).save(tmp_path / "a.png")
    first, second = detector.heatmap(pixels)
    assert first != second
    for source in (tmp_path / "a.png", pixels[0], torch.tensor(pixels[0]).permute(2, 0, 1) / 255):
        assert detector.heatmap(source) == first
    assert detector.heatmap(tmp_path) == [first]


def test_a_warning_of_a_crowd_names_the_file_that_is_being_scored(dataset):
    class SeesObjectsEverywhere(FindsPaint):
        def propose(self, image):
            places = range(0, 56, 8)
            return ((0, 0.9, (x, y, x + 4, y + 4)) for x in places for y in places)

    spotter = runtime.Detector(SeesObjectsEverywhere(InferenceSettings(size=64)))
    split = DataSet(dataset).for_scoring(None, None)
    with pytest.warns(DataWarning, match=r"000[01]\.jpg has a crowd") as caught:
        find_in_split(spotter, split, progress_bars(False))
    assert len(caught) == 2
