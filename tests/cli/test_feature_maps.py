import numpy as np
import pytest
from PIL import Image

from uavkernels.errors import InputError
from uavkernels.models import Detector, feature_maps

from ..data.geotiffs import TILED, write_geotiff
from ..helpers import write_clip


@pytest.fixture
def speck(tmp_path):
    image = Image.new("RGB", (330, 200), (70, 70, 70))
    image.paste("white", (244, 54, 256, 66))
    image.save(path := tmp_path / "speck $1_$.png")
    return path


@pytest.mark.parametrize("scan", [{}, {"scale": 1.5, "tile": 192}])
def test_the_finest_stage_is_hottest_on_the_object(speck, scan):
    maps = feature_maps(Detector.load("starter", runner="torch", **scan), speck)
    assert list(maps) == ["P3", "P4", "P5"]
    assert {picture.size for picture in maps.values()} == {(330, 200)}
    red, _, blue = np.asarray(maps["P3"], int).transpose(2, 0, 1)
    rows, columns = np.nonzero(red - blue > 50)
    assert (np.median(columns), np.median(rows)) == pytest.approx((250, 60), abs=8)


def test_the_sheet_has_a_row_for_each_set_of_weights(run, speck, weights, tmp_path):
    odd, out = weights.rename(tmp_path / "$a_$.safetensors"), tmp_path / "new" / "a.png"
    assert run("feature-maps", speck, "--weights", odd, "--weights=starter", "--out", out)[0] == 0
    with Image.open(out) as sheet:
        cells = np.asarray(sheet.convert("L").resize((5, 2), Image.Resampling.BOX))
    assert (cells < 240).tolist() == [[1, 1, 1, 1, 1], [1, 0, 1, 1, 1]]  # The starter has no P2.


def test_bad_requests_are_refused_and_change_nothing(run, speck, tmp_path):
    content, clip = speck.read_bytes(), write_clip(tmp_path / "a.mp4", 2)
    assert "is the picture itself" in run("feature-maps", speck, "--out", speck)[0]
    assert "must end in .png" in run("feature-maps", speck, "--out", tmp_path / "a.jpg")[0]
    assert "need one picture" in run("feature-maps", clip, "--out", tmp_path / "a.png")[0]
    assert speck.read_bytes() == content
    assert set(tmp_path.iterdir()) == {speck, clip}


def test_a_raster_over_the_limit_is_refused_before_any_work(tmp_path, monkeypatch):
    pieces = {(0, 0): np.ones((8, 8, 3), np.uint8)}
    raster = write_geotiff(tmp_path / "a.tif", (40_000, 40_000), pieces, **TILED)
    monkeypatch.setattr("uavkernels.models.deploy.feature_maps.cut_frame", None)
    with pytest.raises(InputError, match="over the limit"):
        feature_maps(Detector.load("starter", runner="torch"), raster)
