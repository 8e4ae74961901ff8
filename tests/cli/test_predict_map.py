"""What `predict` says and saves of drone photos."""

import csv
from pathlib import Path

import pytest
from PIL.ExifTags import Base

from uavkernels.runtime import Detector

from ..data.drone_photos import save_photo
from ..runtime.painted import detector, scene
from ..runtime.test_zones import ring, save_zones


@pytest.fixture
def command(tmp_path, monkeypatch):
    monkeypatch.setattr(Detector, "load", lambda *_, **__: detector())
    (tmp_path / "in").mkdir()
    for name in ("a.jpg", "b.jpg"):
        pixels = scene(400, 300, [(20, 20, 30, 30)])
        save_photo(tmp_path / "in" / name, pixels, exif={Base.Software: "Darktable 5"})
    return "predict", tmp_path / "in", "--weights", "paint.onnx", "--out", tmp_path / "out"


@pytest.mark.filterwarnings("default")
def test_zones_give_counts_and_the_summary_counts_once(run, command, tmp_path):
    zones = save_zones(tmp_path / "fields.geojson", ({"name": "A"}, [ring(9, 49, 11, 51)]))
    status, printed = run(*command, "--zones", zones)
    assert status == 0
    assert "found 2 red" in printed.out
    assert "counted once, the 2 photos on the map show 1 red" in printed.out
    assert "a.jpg and 1 more: saved again by Darktable 5" in printed.err
    with (tmp_path / "out" / "counts.csv").open() as file:
        assert list(csv.reader(file))[1] == ["(photos)", "", "", "red", "1", "A"]


def test_a_bad_zones_file_is_refused_before_anything_is_done(run, command, tmp_path):
    (tmp_path / "fields.shp").write_bytes(b"\0\0'\n\xff")
    assert "fields.shp is not GeoJSON" in run(*command, "--zones", tmp_path / "fields.shp")[0]
    assert not (tmp_path / "out").exists()


def test_the_default_outputs_hold_no_position(run, command, tmp_path):
    assert run(*command)[0] == 0
    for file in (tmp_path / "out").iterdir():
        assert not any(word in file.read_bytes() for word in (b"latitude", b"Exif", b"drone-dji"))


@pytest.mark.filterwarnings("default")
def test_photos_keep_their_own_counts_until_a_map_is_asked_for(run, command, tmp_path):
    def counted(save):
        assert run(*command, "--save", save)[0] == 0
        with (tmp_path / "out" / "counts.csv").open() as file:
            rows = [row for row in csv.DictReader(file) if row["label"] == "red"]
        return [(Path(row["source"]).name, row["count"]) for row in rows]

    assert counted("csv") == [("a.jpg", "1"), ("b.jpg", "1")]
    assert not list((tmp_path / "out").glob(".*photos*"))
    assert counted("geojson,csv") == counted("csv") == [("(photos)", "1")]
