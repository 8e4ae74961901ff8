"""A photo that a program has turned upside down is placed rightly, or not at all."""

import numpy as np
import pytest
from PIL.ExifTags import Base
from scipy import ndimage

from uavkernels.data.camera_tags import read_camera

from .drone_photos import east_and_north, save_photo

VIEWER, METRE = "Microsoft Windows Photo Viewer 6.1", 1 / 111_229  # Degrees of latitude.
NOISE = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(600, 400)), 6)
GROUND = (128 + 30 * NOISE / NOISE.std()).clip(0, 255).astype(np.uint8)


def photo(path, north, turned=False, editor=VIEWER, ground=GROUND, gps_error=0):
    pixels = ground[300 - 10 * north :][:300]
    pixels = pixels[::-1, ::-1] if turned else pixels
    at = 10, 50 + (north + gps_error) * METRE
    return save_photo(path, pixels, at, exif={Base.Software: editor})


def top_left(path):
    return east_and_north(read_camera(path).to_map(np.zeros((1, 2))), (10, 50))[0]


@pytest.mark.parametrize("editor", [VIEWER, "GIMP 3"])
@pytest.mark.parametrize("turned", [False, True])
@pytest.mark.parametrize("other", [{}, {"turned": True}, {"editor": "v01.02.03"}])
def test_the_overlap_tells_which_way_up_a_photo_is(tmp_path, editor, turned, other):
    path = photo(tmp_path / "a.jpg", 0, turned, editor)
    (tmp_path / "b.jpg").write_bytes(photo(tmp_path / "c.jpg", 12).read_bytes()[:2000])
    photo(tmp_path / "c.jpg", 12, gps_error=2, **other)
    assert top_left(path) == pytest.approx((20, -15) if turned else (-20, 15), abs=0.01)
    assert read_camera(path).editor is None


@pytest.mark.parametrize(
    "other",
    [None, {"north": 0}, {"north": 12, "gps_error": 500}, {"north": 12, "ground": GROUND * 0}],
    ids=["alone", "hovering", "far away", "blank"],
)
def test_without_evidence_a_viewers_photo_has_no_position(tmp_path, other):
    if other is not None:
        photo(tmp_path / "b.jpg", **other)
    assert "which way up" in read_camera(photo(tmp_path / "a.jpg", 0)).cause
    assert read_camera(photo(tmp_path / "a.jpg", 0, editor="GIMP 3")).editor == "GIMP 3"
