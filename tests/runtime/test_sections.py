import errno
import json
import tempfile
from pathlib import Path

import numpy as np
import pytest
import rasterio
from PIL import Image
from rasterio.transform import Affine

from tests.data.geotiffs import TILED, write_geotiff, write_whole
from tests.runtime.painted import FITTED, assert_finds, crowd, detector, scene
from uavkernels.data import overview, sources
from uavkernels.data.dataset import DetectionArrays
from uavkernels.data.frames import ImageFrame
from uavkernels.data.rasters import open_raster
from uavkernels.errors import DataWarning, InputError
from uavkernels.runtime import InferenceSettings
from uavkernels.runtime.prediction import predict_to_folder
from uavkernels.runtime.sections import layout, reading
from uavkernels.runtime.sections.parts import concatenate
from uavkernels.runtime.sections.seams import Seams
from uavkernels.runtime.writers import WRITERS

FIXED = InferenceSettings(size=256, tiled=True, tile_overlap=0.25, duplicate_iou=0.55)
SIZE = 1500, 900


@pytest.fixture(autouse=True)
def small_sections(monkeypatch):
    monkeypatch.setattr(layout, "LARGEST_SIDE", 512)
    monkeypatch.setattr(layout, "LONGEST_SECTION", 512)
    monkeypatch.setattr(sources, "MOST_WHOLE_MAP", 500_000)
    monkeypatch.setattr(overview, "OVERVIEW_SIDE", 300)


def ground(red=(), green=(), size=SIZE):
    return np.maximum(scene(*size, red, green), 30)


def seams_of(settings):
    rows = layout.lay_out(SIZE, settings)
    return [place.core[0] for place in rows[0][1:]], [row[0].core[1] for row in rows[1:]]


def run(model, path, out, save=("jsonl", "pictures"), **options):
    reported = []
    formats = [WRITERS[name] for name in save]
    predict_to_folder(model, sources.list_sources(path), out, formats, reported.append, **options)
    return [str(item) for item in reported if isinstance(item, InputError)]


def boxes_in(out):
    lines = list(map(json.loads, (out / "detections.jsonl").read_text().splitlines()))
    assert len(lines) == len({line["source"] for line in lines})
    return sorted(found["box"] for line in lines for found in line["detections"])


@pytest.mark.parametrize("settings", [FITTED, FIXED, FITTED.replace(tile=192)])
@pytest.mark.parametrize("size", [(1, 1), (513, 40), (897, 5000), (40_000, 3001)])
def test_cores_cover_a_raster_once_and_all_sections_have_one_size(settings, size):
    places = np.array(layout.lay_out(size, settings))
    cores, nears, views = np.moveaxis(places, 2, 0)
    assert (*cores[0, 0, :2], *cores[-1, -1, 2:]) == (0, 0, *size)
    assert (cores[:, 1:, 0] == cores[:, :-1, 2]).all()
    assert (cores[1:, :, 1] == cores[:-1, :, 3]).all()
    assert (np.diff(places * [-1, -1, 1, 1], axis=2) >= 0).all()
    for windows in (nears.reshape(-1, 4), views.reshape(-1, 4)):
        assert len(np.unique(windows[:, 2:] - windows[:, :2], axis=0)) == 1


@pytest.mark.parametrize(
    ("settings", "sides"),
    [(FITTED, (10, 100, 250)), (FIXED, (10, 60, 130))],
    ids=["fitted", "fixed"],
)
@pytest.mark.parametrize("shift", [0, 0.3])
def test_objects_on_seams_and_corners_come_back_once(tmp_path, settings, sides, shift):
    xs, ys = seams_of(settings)
    centres = np.array([(x, ys[0]) for x in xs[:3]]) + shift * np.array(sides)[:, None]
    halves = np.array(sides)[:, None] / 2
    boxes = np.hstack([centres - halves, centres + halves]).astype(int).tolist()
    boxes += [[xs[0] - 12, 20, xs[0], 32], [xs[0], 40, xs[0] + 12, 52]]
    (result,) = detector(settings).predict(write_whole(tmp_path / "a.tif", ground(boxes), **TILED))
    assert (result.width, result.height) == SIZE
    assert_finds(result, boxes, tolerance=4)


def test_sections_that_disagree_a_little_neither_lose_nor_double_an_object():
    rng, (xs, ys) = np.random.default_rng(0), seams_of(FITTED)
    centres = [(x, y) for x in xs for y in range(20 + ys[0] % 20, 880, 20)]
    centres = np.array(centres) + rng.uniform(-4, 4, (len(centres), 2))
    boxes = np.hstack([centres - 3, centres + 3])
    large = [100, 200, 1400, 700]  # No section sees all of it.
    seams, parts = Seams(SIZE, has_duplicates=True), []
    for place in np.reshape(layout.lay_out(SIZE, FITTED), (-1, 3, 4)).tolist():
        view = place[2]
        seen = np.vstack([boxes + rng.uniform(-0.7, 0.7, boxes.shape), large])
        seen = seen.clip(view[:2] * 2, view[2:] * 2)
        found = DetectionArrays(
            seen, rng.uniform(0.5, 1, len(seen)), rng.integers(2, size=len(seen))
        )
        found.labels[-1] = 0
        found = found.take((seen[:, 2:] > seen[:, :2]).all(1))
        parts.append(seams.add(found, layout.Place(*map(tuple, place))))
    found = concatenate(parts).boxes
    assert len(found) == len(boxes) + 1
    assert np.abs(found[:, None] - [*boxes, large]).max(-1).min(0).max() <= 0.7


@pytest.mark.parametrize("options", [TILED, {"compress": "deflate"}], ids=["tiles", "strips"])
def test_sections_have_the_rasters_pixels_and_each_row_is_decoded_once(
    tmp_path, monkeypatch, options
):
    pixels = np.random.default_rng(0).integers(256, size=(*SIZE[::-1], 3), dtype=np.uint8)
    frame = open_raster(write_whole(tmp_path / "a.tif", pixels, **options))
    views = [[place.view for place in row] for row in layout.lay_out(SIZE, FIXED)]
    read_into, decoded = type(frame).read_into, np.zeros(SIZE[::-1], int)

    def counting(self, pixels, window):
        decoded[window[1] : window[3], window[0] : window[2]] += 1
        read_into(self, pixels, window)

    monkeypatch.setattr(type(frame), "read_into", counting)
    monkeypatch.setattr(reading, "_STRIP_PIXELS", 100_000)
    windows = np.reshape(views, (-1, 4))
    for (x0, y0, x1, y1), own in zip(windows, reading.read_sections(frame, views), strict=True):
        assert np.array_equal(own, pixels[y0:y1, x0:x1])
    assert (decoded[0] == 1).all()


@pytest.mark.parametrize("is_whole", [False, True])
@pytest.mark.parametrize("kind", ["sparse", "no-data", "alpha", "mask"])
def test_areas_without_data_are_skipped_and_give_no_boxes(tmp_path, monkeypatch, kind, is_whole):
    """The runner takes white for paint: so it does with the fill, and with a saturated object."""
    monkeypatch.setattr(sources, "MOST_WHOLE_MAP", 2**24 if is_whole else 0)
    path, holds = tmp_path / "a.tif", np.zeros(SIZE[::-1], bool)
    holds[60:200, 60:200] = True
    pixels = ground([[100, 100, 120, 120]])
    if kind in ("sparse", "no-data"):
        pixels[100:120, 100:120] = pixels[~holds] = 255
        kept = pixels[:256, :256] if kind == "sparse" else pixels
        write_geotiff(path, SIZE, {(0, 0): kept}, nodata=255, **TILED)
    else:
        pixels[10:30, 10:30] = pixels[600:620, 900:920] = 255
        if kind == "alpha":
            write_whole(path, np.dstack([pixels, holds * np.uint8(255)]))
        else:
            write_whole(path, pixels, mask=holds, **TILED)
    model = detector(FIXED if is_whole else FITTED.replace(object_side=None))
    assert_finds(model.predict(path)[0], [[100, 100, 120, 120]])
    assert model.runner.pixels_seen < 0.3 * np.prod(SIZE)


def test_a_raster_without_data_has_a_result_and_a_warning(tmp_path):
    path = write_whole(tmp_path / "a.tif", scene(*SIZE), **TILED)
    with pytest.warns(DataWarning, match=r"a\.tif holds no data"):
        run(model := detector(), path, tmp_path / "out")
    assert json.loads((tmp_path / "out/detections.jsonl").read_text())["detections"] == []
    assert model.runner.shapes == []


def test_small_rasters_without_data_keep_their_place_among_others(tmp_path):
    for name in "ac":
        write_whole(tmp_path / f"{name}.tif", scene(200, 200))
    write_whole(tmp_path / "b.tif", ground([[5, 5, 15, 15]], size=(200, 200)))
    assert [len(result.detections) for result in detector().predict(tmp_path)] == [0, 1, 0]
    assert len(list(detector().track(tmp_path))) == 3


def test_a_large_raster_is_tracked_as_an_image_is(tmp_path):
    path = write_whole(tmp_path / "a.tif", ground(), **TILED)
    assert [(result.width, result.height) for result in detector().track(path)] == [SIZE]


@pytest.mark.parametrize("name", ["a.tif", "a.png"])
def test_a_notice_says_that_a_file_without_a_resolution_is_not_resampled(tmp_path, name):
    Image.fromarray(ground(size=(64, 64))).save(tmp_path / name)
    model = detector(FITTED.replace(ground_resolution=0.1))
    with pytest.warns(DataWarning, match="states no ground resolution"):
        model.predict(tmp_path / name)
    patch = ImageFrame(Image.new("RGB", (64, 64)), path=tmp_path / name)
    assert len(list(model.find([patch], 0.5))) == 1  # With no notice, which would be an error.


@pytest.mark.parametrize("size", [(600, 400), SIZE], ids=["whole", "by window"])
@pytest.mark.parametrize("metres", [(0.05, 0.05), (0.15, 0.05)])
def test_a_raster_is_resampled_to_the_models_resolution(tmp_path, size, metres):
    boxes, transform = [[200, 100, 260, 180]], Affine(metres[0], 0, 5e5, 0, -metres[1], 3e6)
    path = write_whole(tmp_path / "a.tif", ground(boxes, size=size), transform=transform, **TILED)
    model, seen = detector(FITTED.replace(ground_resolution=0.1, object_side=None)), set()
    propose = model.runner.propose
    model.runner.propose = lambda image: (
        seen.add((box[2] - box[0], box[3] - box[1])) or (label, score, box)
        for label, score, box in propose(image)
    )
    with pytest.warns(
        DataWarning, match=r"a\.tif has pixels of .*0\.05 m and is resampled"
    ) as notes:
        first, second = model.predict([path, path])
    assert len(notes) == 1
    assert first == second
    assert_finds(first, boxes, tolerance=2)
    assert np.abs(np.subtract(max(seen), np.multiply(metres, (600, 800)))).max() <= 2


def test_a_far_coarser_raster_is_refused_unless_a_scale_is_given(tmp_path):
    path = write_whole(tmp_path / "a.tif", ground([[20, 20, 40, 40]], size=(200, 200)))
    settings = FITTED.replace(ground_resolution=0.01)
    with pytest.raises(InputError, match=r"a\.tif has pixels of 0\.1 m .* give a scale"):
        detector(settings).predict(path)
    assert_finds(detector(settings.with_scan(1, None)).predict(path)[0], [[20, 20, 40, 40]])


def test_a_model_of_whole_pictures_gets_the_whole_raster_with_a_warning(tmp_path):
    path = write_whole(tmp_path / "a.tif", ground([[300, 300, 600, 450]]), **TILED)
    with pytest.warns(DataWarning, match="is shrunk to 250x150"):
        (result,) = detector(InferenceSettings(size=(150, 250), duplicate_iou=0.55)).predict(path)
    assert_finds(result, [[300, 300, 600, 450]])


@pytest.mark.parametrize("size", [(300, 200), (900, 600)], ids=["whole", "by window"])
def test_bands_come_from_the_call_or_else_from_the_model(tmp_path, size):
    boxes = [[20, 20, 40, 40]]
    pixels = np.dstack([ground(size=size), ground(boxes, size=size)[..., :1]])
    path = write_whole(tmp_path / "a.tif", pixels, alpha="unspecified")
    model = detector(FITTED.replace(bands=(4, 2, 3)))
    assert model.predict(path)[0].class_index.tolist() == [0]
    assert model.predict(path, bands=[1, 4, 3])[0].class_index.tolist() == [1]
    for bands in ([1, 2], [0], "123", 4):
        with pytest.raises(InputError, match="bands must list one or three"):
            model.predict(path, bands=bands)


@pytest.fixture
def survey(tmp_path):
    boxes = sorted(crowd(70, *SIZE))
    path = write_whole(tmp_path / "a.tif", ground(boxes), compress="deflate", **TILED)
    return path, boxes, tmp_path / "out"


def test_results_are_written_as_the_scan_goes_and_then_drawn(survey):
    (path, boxes, out), written = survey, []
    save, table = ("jsonl", "pictures", "csv", "yolo"), out / "detections.csv"
    run(detector(), path, out, save, progress=lambda _: written.append(table.stat().st_size))
    assert 0 < written[0] < written[len(written) // 2] < written[-1]
    np.testing.assert_allclose(boxes_in(out), boxes, atol=0.01)
    assert len(next(out.glob("yolo/labels/*.txt")).read_text().splitlines()) == 70
    assert len((out / "detections.csv").read_text().splitlines()) == 71
    drawn, sheet = (Image.open(out / f"a.tif.{kind}.jpg") for kind in ("boxes", "crops"))
    plotted = detector().predict(path)[0].plot(path)
    assert drawn.size == plotted.size == (300, 180)
    assert np.abs(np.asarray(drawn, int) - plotted).mean() < 5
    centres = np.asarray(sheet)[84::192, 84::164]
    assert centres.shape == (6, 10, 3)
    assert (centres[..., 0] > 200).all()
    assert sources.list_sources(path.parent).paths == [path]


def test_an_interrupted_scan_leaves_whole_rows_and_never_replaces_a_finished_one(survey):
    path, boxes, out = survey

    def interrupt(done):
        if done >= 0.5:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), pytest.warns(DataWarning, match="only the first 50% of"):
        run(detector(), path, out, progress=interrupt)
    assert 0 < len(boxes_in(out)) < len(boxes)
    assert [file.name for file in out.glob("[!.]*")] == ["detections.jsonl"]
    run(detector(), path, out)
    with pytest.raises(KeyboardInterrupt), pytest.warns(DataWarning, match="results .* are kept"):
        run(detector(), path, out, progress=interrupt)
    np.testing.assert_allclose(boxes_in(out), boxes, atol=0.01)


def test_damage_in_the_middle_costs_only_the_rest_of_that_raster(survey):
    path, boxes, out = survey
    content = bytearray(path.read_bytes())
    with rasterio.open(path) as raster:
        start = int(raster.get_tag_item("BLOCK_OFFSET_11_7", "TIFF", bidx=1))
    content[start : start + 20] = bytes(20)
    path.write_bytes(content)
    Image.fromarray(ground([[5, 5, 15, 15]], size=(64, 64))).save(path.with_name("b.png"))
    with pytest.warns(DataWarning, match=r"only the first \d+% of .*a\.tif"):
        (error,) = run(detector(), path.parent, out)
    assert "a.tif: it is cut off, damaged" in error
    assert 1 < len(boxes_in(out)) < len(boxes)
    assert [file.name for file in out.glob("*.jpg")] == ["b.png.boxes.jpg"]
    with pytest.raises(InputError, match="damaged"):
        detector().predict(path)


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_full_temporary_folder_is_named(tmp_path, monkeypatch):
    path = write_whole(tmp_path / "a.tif", ground())
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda **options: open("/dev/full", "r+b"))  # noqa: SIM115
    with pytest.raises(OSError, match="No space") as error:
        detector().predict(path)
    assert (error.value.errno, error.value.filename) == (errno.ENOSPC, tempfile.gettempdir())
