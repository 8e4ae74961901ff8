"""A photo's pixels land where cases worked by hand put them, or nowhere."""

import numpy as np
import pytest
from PIL import Image
from PIL.ExifTags import GPS, Base

from uavkernels.data.camera import Unplaced
from uavkernels.data.camera_tags import read_camera
from uavkernels.data.images import read_image

from .drone_photos import east_and_north, save_photo

WIDTH, HEIGHT = Base.ExifImageWidth, Base.ExifImageHeight
UNCALIBRATED = {"CalibratedFocalLength": None}


# From 40 m, with a focal length of 400 pixels and the centre at (200, 150).
@pytest.mark.parametrize("at", [(10, 50), (-70.5, -33.25), (151.25, -33.5), (-179.9999, 16)])
@pytest.mark.parametrize(
    ("yaw", "pitch", "roll", "pixel", "metres"),
    [
        (0, -90, 0, (200, 150), (0, 0)),
        (0, -90, 0, (300, 100), (10, 5)),
        (90, -90, 0, (300, 100), (5, -10)),  # The top is east, so the right is south.
        (-135, -90, 0, (200, 50), (-7.071, -7.071)),
        (180, -90, 180, (300, 100), (10, 5)),  # As a gimbal states it just past straight down.
        (0, -45, 0, (200, 150), (0, 40)),
        (0, -45, 0, (300, 150), (14.142, 40)),  # A quarter of the 56.57 m to the centre.
        (-90, -45, 0, (200, 50), (-66.667, 0)),  # tan(45 degrees + atan(1/4)) is 5/3.
        (180, -30, 0, (200, 150), (0, -69.282)),
        (0, -45, 90, (300, 150), (0, 24)),  # The right is down: tan(45 - atan(1/4)) is 3/5.
        (90, 0, 0, (200, 250), (160, 0)),
    ],
)
def test_worked_cases(tmp_path, at, yaw, pitch, roll, pixel, metres):
    angles = {"GimbalYawDegree": yaw, "GimbalPitchDegree": pitch, "GimbalRollDegree": roll}
    camera = read_camera(save_photo(tmp_path / "a.jpg", at=at, **angles))
    positions = camera.to_map(np.array([pixel]))
    assert east_and_north(positions, at)[0] == pytest.approx(metres, abs=0.01)
    assert camera.to_pixels(positions)[0] == pytest.approx(pixel, abs=0.02)


def test_the_sky_and_the_horizon_have_no_position(tmp_path):
    camera = read_camera(save_photo(tmp_path / "a.jpg", GimbalPitchDegree=0))
    positions = camera.to_map(np.array([(200, 20), (200, 150), (200, 180), (200, 190)]))
    assert np.isnan(positions[:, 0]).tolist() == [True, True, True, False]


def test_xmp_is_read_as_elements_too(tmp_path):
    attributes = save_photo(tmp_path / "a.jpg", GimbalYawDegree="-12.5")
    elements = save_photo(tmp_path / "b.jpg", GimbalYawDegree="-12.5", as_elements=True)
    assert read_camera(elements) == read_camera(attributes)
    assert read_camera(elements).yaw == -12.5


@pytest.mark.parametrize("orientation", range(1, 9))
def test_an_orientation_moves_nothing_on_the_ground(tmp_path, orientation):
    pixels = np.zeros((300, 400, 3), np.uint8)
    pixels[96:104, 296:304] = 255
    path = save_photo(tmp_path / "a.jpg", pixels, exif={Base.Orientation: orientation})
    upright = np.argwhere(np.asarray(read_image(path))[..., 0] > 128).mean(axis=0)[::-1] + 0.5
    positions = read_camera(path).to_map(upright[None])
    assert east_and_north(positions, (10, 50))[0] == pytest.approx((10, 5), abs=0.01)


@pytest.mark.parametrize(
    ("stored", "taken", "millimetres", "dji", "full_size"),
    [
        ((400, 300), (4000, 3000), 20, UNCALIBRATED, 2314),  # A Phantom 3: 3.61 mm over 1.56 um.
        ((400, 225), (4000, 2250), 20, UNCALIBRATED, 2314),
        ((456, 304), (5472, 3648), 24, UNCALIBRATED, 3651),  # A Phantom 4 Pro: 8.8 over 2.41.
        ((608, 342), (5472, 3078), 24, UNCALIBRATED, 3651),
        ((304, 228), (4864, 3648), 24, UNCALIBRATED, 3651),
        ((528, 396), (5280, 3956), 24, {"CalibratedFocalLength": 3725}, 3725),
        ((528, 396), (528, 396), 24, {"CalibratedOpticalCenterX": 2640}, 40),
    ],
)
def test_focal_lengths_of_crops_and_resized_copies(
    tmp_path, stored, taken, millimetres, dji, full_size
):
    exif = {WIDTH: taken[0], HEIGHT: taken[1], Base.FocalLengthIn35mmFilm: millimetres}
    pixels = np.zeros((*stored[::-1], 3), np.uint8)
    camera = read_camera(save_photo(tmp_path / "a.jpg", pixels, exif=exif, **dji))
    assert camera.focal_length * taken[0] / stored[0] == pytest.approx(full_size, rel=0.002)


@pytest.mark.parametrize(
    ("tags", "cause"),
    [
        ({"at": (0, 0)}, "no fix"),
        ({"GpsStatus": "Invalid"}, "no fix"),
        ({"at": (10, 95)}, "no valid GPS"),
        ({"gps": {GPS.GPSLatitude: None}}, "no valid GPS"),
        ({"gps": {GPS.GPSLongitudeRef: None}}, "no valid GPS"),
        ({"RelativeAltitude": None}, "no relative altitude"),
        ({"RelativeAltitude": "inf"}, "no relative altitude"),
        ({"RelativeAltitude": "-12.0"}, "under 1 m"),
        ({"GimbalYawDegree": None, "FlightYawDegree": 30}, "no gimbal yaw"),
        ({"GimbalPitchDegree": "down"}, "no gimbal pitch"),
        ({"GimbalPitchDegree": 0, "FlightYawDegree": 30}, "all 0"),
        ({"exif": {Base.FocalLengthIn35mmFilm: 0}, **UNCALIBRATED}, "focal length"),
        ({"exif": {Base.DigitalZoomRatio: 2}}, "digital zoom"),
        ({"exif": {WIDTH: 4000, HEIGHT: 2250}}, "cropped or turned"),
        ({"exif": {Base.Software: "GIMP"}, "pixels": np.zeros((40, 30), np.uint8)}, "its side"),
    ],
)
def test_no_position_is_invented(tmp_path, tags, cause):
    georeference = read_camera(save_photo(tmp_path / "a.jpg", **tags))
    assert isinstance(georeference, Unplaced)
    assert cause in georeference.cause
    assert np.isnan(georeference.to_map(np.ones((3, 2)))).all()


@pytest.mark.parametrize("name", ["a.jpg", "a.png"])
def test_a_picture_with_no_tags_has_no_georeference(tmp_path, name):
    Image.new("RGB", (8, 8)).save(tmp_path / name)
    assert read_camera(tmp_path / name) is None


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_damaged_tags_raise_nothing(tmp_path):
    whole = np.frombuffer(save_photo(tmp_path / "a.jpg").read_bytes(), np.uint8)
    rng, kinds = np.random.default_rng(0), set()
    for _ in range(300):
        damaged = whole.copy()
        damaged[rng.integers(30, 400, 3)] = rng.integers(0, 256, 3)
        (tmp_path / "a.jpg").write_bytes(damaged.tobytes())
        kinds.add(type(read_camera(tmp_path / "a.jpg")).__name__)
    assert {"Camera", "Unplaced"} <= kinds
