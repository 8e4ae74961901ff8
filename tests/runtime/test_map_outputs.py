"""detections.geojson, the CSV files and Python agree on where objects are, and on how many."""

import errno
import json
import subprocess
import sys
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import rasterio
from PIL import Image

from uavkernels.data.frames import ImageFrame
from uavkernels.data.georeference import RasterGeoreference
from uavkernels.data.sources import list_sources
from uavkernels.errors import DataWarning, InputError
from uavkernels.runtime import Survey
from uavkernels.runtime.geo.zones import Zones
from uavkernels.runtime.output import opened_index
from uavkernels.runtime.prediction import predict_to_folder
from uavkernels.runtime.writers import WRITERS, CsvWriter, GeoJsonWriter, geojson
from uavkernels.runtime.writers.base import Destination

from ..data.drone_photos import east_and_north, save_photo
from .painted import detector, scene
from .test_writers import lines, table
from .test_writers import predict as predict_formats
from .test_zones import ring, save_zones

ORIGIN, METRE = (10, 50), 1 / 111_229  # Degrees of latitude.
UTM = 0.1, 0, 500_000, 0, -0.1, 0  # Its corner is at 81 degrees west on the equator.


@pytest.fixture(autouse=True)
def _in_its_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in").mkdir()


def predict(source, **options):
    with mock.patch.dict(WRITERS, csv=partial(CsvWriter, is_survey=True)):
        return predict_formats(source, ("jsonl", "csv", "geojson"), model=detector(), **options)


def photo(name, north, objects=(), **tags):
    """Shows red squares of 1 m, so many metres east and north of the origin."""
    centres = [(200 + 10 * x, 150 - 10 * (y - north)) for x, y in objects]
    pixels = scene(400, 300, [(x - 5, y - 5, x + 5, y + 5) for x, y in centres])
    return save_photo(Path("in", name), pixels, (10, 50 + north * METRE), **tags)


def raster(name, red=(), green=()):
    place = {"crs": "EPSG:32617", "transform": rasterio.Affine(*UTM)}
    with rasterio.open(f"in/{name}", "w", "GTiff", 400, 300, 3, dtype="uint8", **place) as file:
        file.write(scene(400, 300, red, green).transpose(2, 0, 1))
    return Path("in", name)


def features():
    content = json.loads(Path("out/detections.geojson").read_bytes())
    assert content.keys() == {"type", "features"}
    return content["features"]


def counts(*columns):
    rows = [row for row in table("counts.csv") if row["label"] == "red"]
    return {tuple(row[name] for name in columns): int(row["count"]) for row in rows}


def test_a_rasters_objects_are_in_one_place_in_every_output():
    path = raster("a.tif", [(100, 50, 120, 60)])
    predict(path)
    (feature,), (row,), (result,) = features(), table("detections.csv"), detector().predict(path)
    position = feature["geometry"]["coordinates"]
    assert east_and_north(np.array(position), (-81, 0)) == pytest.approx((11, -5.5), abs=0.01)
    assert [float(row["longitude"]), float(row["latitude"])] == position
    assert result.lonlat[0] == pytest.approx(position, abs=1e-8)
    expected = {"class": "red", "score": 0.9, "source": "in/a.tif", "width_m": 2.001, "height_m": 1}
    assert feature["properties"].items() >= expected.items()
    assert counts("source") == {("in/a.tif",): 1}
    assert lines()[0].keys() == {"source", "frame", "seconds", "width", "height", "detections"}


def test_photos_are_counted_together_within_a_run_and_across_runs():
    predict(photo("a.jpg", 0, [(0, -5), (3, 9)]))
    predict(photo("b.jpg", 10, [(3, 9), (-8, 20)]))
    assert len(table("detections.csv")) == 4
    assert counts("source") == {("(photos)",): 3}
    assert sorted(own["properties"]["source"][3] for own in features()) == ["a", "b", "b"]
    places = east_and_north(
        np.array([own["geometry"]["coordinates"] for own in features()]), ORIGIN
    )
    assert sorted(places.round(1).tolist()) == [[-8, 20], [0, -5], [3, 9]]
    survey = Survey(detector().stream("in"))
    assert survey.counts() == {"red": 3}
    assert (survey.objects[0].width_m, survey.objects[0].height_m) == pytest.approx((1, 1), 1e-3)

    predict("in")
    assert (len(features()), counts("source")) == (3, {("(photos)",): 3})
    predict(photo("b.jpg", 10, [(3, 9)], RelativeAltitude=None))  # It gives its ground back.
    assert [own["properties"]["source"] for own in features()] == ["in/a.jpg"] * 2
    assert counts("source") == {("(photos)",): 2, ("in/b.jpg",): 1}


def test_deleting_the_outputs_forgets_their_photos():
    predict(photo("a.jpg", 0, [(0, 0)]))
    for name in ("detections.geojson", "counts.csv"):
        Path("out", name).unlink()
    predict(photo("b.jpg", 500, [(0, 500)]))
    assert (len(features()), counts("source")) == (1, {("(photos)",): 1})


def test_a_mixed_folder_counts_each_box_in_one_row_and_gives_one_note_for_each_cause():
    raster("a.tif", [(10, 10, 20, 20)])
    photo("b.jpg", 0, [(0, 10), (0, -10)], GimbalPitchDegree=1)
    photo("c.jpg", 0, [(0, 0)], GimbalYawDegree=None)
    photo("d.jpg", 0, GimbalYawDegree=None)
    Image.fromarray(scene(64, 64, [(5, 5, 15, 15)])).save("in/e.png")
    predict("in")
    assert [row["longitude"] != "" for row in table("detections.csv")].count(True) == 2
    assert len(features()) == 2
    expected = {"in/a.tif": 1, "in/b.jpg": 1, "in/c.jpg": 1, "in/d.jpg": 0, "in/e.png": 1}
    assert counts("source") == {(name,): n for name, n in (expected | {"(photos)": 1}).items()}
    with pytest.warns(DataWarning) as notes:
        assert len(Survey(detector().stream("in")).objects) == 2
    starts = "in/b.jpg: no position for boxes", "in/c.jpg and 1 more: no", "in/e.png: no", "rasters"
    assert all(str(n.message).startswith(own) for n, own in zip(notes, starts, strict=True))


def test_zones_are_counted_also_where_empty_and_their_names_stay_text():
    predict(raster("a.tif", [(10, 10, 20, 20)]))
    photo("b.jpg", 0, [(-3, 0), (-6, 0), (4, 0)])
    west, far = ({"name": "=west"}, [ring(9, 49, 10, 51)]), ({"name": "far"}, [ring(0, 0, 1, 1)])
    path = save_zones(Path("fields.geojson"), west, far)
    by_zone = [partial(CsvWriter, zones=Zones(path), is_survey=True)]
    predict_to_folder(detector(), list_sources(Path("in/b.jpg")), Path("out"), by_zone, print)
    assert counts("source", "zone") == {
        ("in/a.tif", ""): 1,
        ("(photos)", "'=west"): 2,
        ("(photos)", "far"): 0,
        ("(photos)", "(outside)"): 1,
    }
    in_python = Survey(detector().predict("in/b.jpg")).counts_by_zone(path)
    assert in_python == {"=west": {"red": 2}, "far": {}, "(outside)": {"red": 1}}
    with pytest.warns(DataWarning, match="without zones"):
        predict("in/b.jpg")
    assert counts("source", "zone") == {("in/a.tif", ""): 1, ("(photos)", ""): 3}


def test_a_table_without_positions_gains_their_columns():
    Path("out").mkdir()
    header = "source,frame,seconds,label,class_index,category_id,score,x0,y0,x1,y1"
    Path("out/detections.csv").write_text(f'{header}\r\n"x\n.png",0,0,"red",0,0,0.5,1,2,3,4\r\n')
    predict(raster("a.tif", [(10, 10, 20, 20)]))
    rows = [(row["source"], row["longitude"][:3]) for row in table("detections.csv")]
    assert rows == [("x\n.png", ""), ("in/a.tif", "-80")]


def test_an_interrupted_run_leaves_its_photos_on_the_map():
    for number in range(3):
        photo(f"{number}.jpg", 100 * number, [(0, 100 * number)])
    with pytest.raises(KeyboardInterrupt):
        predict("in", stop_after=2)
    assert (len(features()), counts("source")) == (2, {("(photos)",): 2})


def test_the_map_is_whole_after_each_part_and_after_a_full_disk(monkeypatch):
    path, model = raster("a.tif"), detector()
    image = Image.fromarray(scene(64, 64, [(5, 5, 15, 15)]))
    frame = ImageFrame(image, path=path, georeference=RasterGeoreference(UTM, "EPSG:32617"))
    (part,), append = model.predict(frame), geojson.append_whole

    def only_a_little(file, content):
        if len(content) > 10:
            raise OSError(errno.ENOSPC, "full")
        append(file, content)

    with opened_index(Path("out")) as index:
        index.add(path, Path(path.name))
        destination = Destination(Path("out"), index, [path], model.classes, frozenset({0}))
        with GeoJsonWriter(destination) as writer:
            for count in range(2):
                assert len(features()) == count
                writer.write(frame, part)
            monkeypatch.setattr(geojson, "append_whole", only_a_little)
            with pytest.raises(OSError, match="full"):
                writer.write(frame, part)
            assert len(features()) == 2


@pytest.mark.parametrize(("lost", "left"), [(1, 2), (3, 2), (40, 1)])
def test_a_map_that_a_crash_cut_off_is_mended(lost, left):
    predict(raster("a.tif", [(10, 10, 20, 20), (50, 50, 60, 60)]))
    path = Path("out/detections.geojson")
    path.write_bytes(path.read_bytes()[:-lost])
    predict(raster("b.tif", [(10, 10, 20, 20)]))
    assert len(features()) == left + 1


@pytest.mark.parametrize("indent", [None, 1])
def test_a_map_that_another_program_saved_is_left_alone(indent):
    predict(raster("a.tif", [(10, 10, 20, 20)]))
    path = Path("out/detections.geojson")
    path.write_text(edited := json.dumps(json.loads(path.read_text()), indent=indent))
    with pytest.raises(InputError, match="another program"):
        predict("in")
    assert path.read_text() == edited


def test_pictures_without_a_position_give_an_empty_map_and_need_no_rasterio(onnx_file):
    Image.new("RGB", (64, 64)).save("in/a.jpg")
    Image.new("RGB", (64, 64)).save("in/b.jpg")
    photo("c.jpg", 0, RelativeAltitude=None)
    script = "import sys; sys.modules['rasterio'] = None; from uavkernels.cli import main; main()"
    command = ["predict", "in", "--weights", onnx_file, "--out", "out", "--save", "geojson,csv"]
    done = subprocess.run([sys.executable, "-c", script, *command], capture_output=True, text=True)
    assert (done.returncode, features()) == (0, [])
    assert done.stderr.count("no positions") == 2
    assert "in/a.jpg and 1 more" in done.stderr
