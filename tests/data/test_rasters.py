import pickle

import numpy as np
import pytest
import rasterio
from PIL import Image
from rasterio.transform import Affine
from scipy.ndimage import gaussian_filter

from tests.data.geotiffs import TILED, write_geotiff, write_whole
from uavkernels.data import rasters
from uavkernels.data.images import read_image
from uavkernels.data.rasters import open_raster
from uavkernels.errors import InputError


def scene(bands=3, top=255, dtype="uint8"):
    values = gaussian_filter(np.random.default_rng(0).random((300, 420, bands)), (4, 4, 0))
    return (1 + (top - 1) * (values - values.min()) / np.ptp(values)).astype(dtype)


def difference(first, second):
    return np.abs(np.asarray(first, int) - np.asarray(second, int))


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(rasters, "_PIECE_PIXELS", 20_000)
    monkeypatch.setattr(rasters, "_WIDEST_PIECE", 200)


@pytest.mark.parametrize(
    ("pixels", "options"),
    [
        (scene(), TILED | {"compress": "deflate", "bigtiff": "yes", "endianness": "big"}),
        (scene(), TILED | {"compress": "jpeg", "photometric": "ycbcr"}),
        (scene(), {"compress": "lzw", "interleave": "band"}),
        (scene(1), {"photometric": "miniswhite"}),
        (scene(5, 9000, "uint16"), TILED),
        (scene(1, 40, "float32"), {"nodata": np.nan}),
    ],
)
def test_a_window_is_that_part_of_the_whole_image_at_any_size(tmp_path, pixels, options):
    path = write_whole(tmp_path / "a.tif", pixels, **options)
    frame, whole = pickle.loads(pickle.dumps(open_raster(path))), read_image(path)
    window = 13, 21, 120, 80
    assert frame.read() == whole
    assert frame.read(window) == whole.crop(window)
    for size in [(131, 97), (700, 290)]:
        expected = whole.resize(size, Image.Resampling.BILINEAR)
        assert difference(frame.resized(size).read(), expected).max() <= 1
        assert difference(frame.resized(size).read(window), expected.crop(window)).max() <= 1


def test_a_shrunken_raster_is_read_from_its_overviews_with_their_masks(tmp_path):
    mask = np.ones((300, 420), bool)
    mask[:, :100] = False
    path = write_whole(tmp_path / "a.tif", scene(), overviews=(2, 4), mask=mask, **TILED)
    with rasterio.open(path, "r+") as raster:  # Only the overviews still have the scene.
        raster.write(np.full((3, 300, 420), 7, np.uint8))
    small = open_raster(path).resized((105, 75)).pixels((0, 0, 105, 75))
    assert not small[:, :25].any()
    assert difference(small, Image.fromarray(scene()).reduce(4))[:, 26:].max() <= 2


def test_overviews_that_a_file_names_elsewhere_are_not_read(tmp_path):
    other = write_whole(tmp_path / "other.tif", np.full((75, 105, 3), 7, np.uint8))
    path = write_whole(tmp_path / "a.tif", scene())
    with rasterio.open(path, "r+") as raster:
        raster.update_tags(ns="OVERVIEWS", OVERVIEW_FILE=str(other))
    assert np.asarray(open_raster(path).resized((105, 75)).read()).mean() > 100


@pytest.mark.parametrize("no_data", [None, 65535])
def test_a_deep_raster_has_one_stretch_which_its_empty_parts_do_not_set(
    tmp_path, monkeypatch, no_data
):
    monkeypatch.setattr(rasters, "_SAMPLE_PIXELS", 30_000)
    cool, warm = 7000 + scene(1, 500, "uint16"), 7500 + scene(1, 500, "uint16")
    pieces = {(50, 50): cool, (9000, 7000): warm}
    frame = open_raster(
        write_geotiff(tmp_path / "a.tif", (20_000, 9000), pieces, nodata=no_data, **TILED)
    )
    dark, bright = frame.pixels((50, 50, 470, 350)), frame.pixels((9000, 7000, 9420, 7300))
    assert dark.min() < 10 < 115 < dark.max() < 140
    assert 115 < bright.min() < 140 < 245 < bright.max()


@pytest.mark.parametrize("kind", ["sparse", "no-data", "alpha", "mask"])
def test_pixels_without_data_are_known(tmp_path, kind):
    pixels, holds = scene(), np.zeros((300, 420), bool)
    holds[:128, 256:] = True
    if kind == "sparse":
        write_geotiff(tmp_path / "a.tif", (420, 300), {(256, 0): pixels[:128, 256:]}, **TILED)
    elif kind == "no-data":
        pixels[~holds], pixels[5, 300, 0] = 255, 255
        write_whole(tmp_path / "a.tif", pixels, nodata=255)
    elif kind == "alpha":
        write_whole(tmp_path / "a.tif", np.dstack([pixels, holds * np.uint8(255)]))
    else:
        write_whole(tmp_path / "a.tif", pixels, mask=holds)
    frame = open_raster(tmp_path / "a.tif")
    assert np.array_equal(frame.holds_data((0, 0, 420, 300)), holds)
    assert frame.is_stored((0, 0, 256, 300)) == (kind != "sparse")


@pytest.mark.parametrize("dtype", ["uint8", "uint16"])
@pytest.mark.parametrize("bands", [(4, 2, 1), (4,)])
def test_bands_are_chosen_and_a_missing_one_is_named(tmp_path, dtype, bands):
    pixels = scene(4, dtype=dtype)
    path = write_whole(tmp_path / "a.tif", pixels)
    chosen = write_whole(tmp_path / "b.tif", pixels[..., np.subtract(bands, 1)])
    assert open_raster(path, bands).read() == read_image(path, 0, bands) == read_image(chosen)
    with pytest.raises(InputError, match=r"a\.tif: it has no band 5, as its last is band 4"):
        open_raster(path, [5])


@pytest.mark.parametrize(
    ("crs", "transform", "size"),
    [
        ("EPSG:32617", Affine(0.105, 0, 500_000, 0, -0.105, 3e6), (420, 300)),
        ("EPSG:32617", Affine(0.03, 0.04, 500_000, 0.04, -0.03, 3e6), (210, 150)),
        ("EPSG:2236", Affine(1, 0, 656_000, 0, -1, 1e6), (1280, 914)),  # In feet.
        ("EPSG:4326", Affine(1e-6, 0, 10, 0, -1e-6, 60), (234, 334)),
        ("EPSG:3857", Affine(0.1, 0, 0, 0, -0.1, 8_399_738), (211, 150)),  # At 60 degrees north.
    ],
)
def test_the_size_at_a_resolution_follows_the_ground(tmp_path, crs, transform, size):
    frame = open_raster(write_whole(tmp_path / "a.tif", scene(), crs=crs, transform=transform))
    assert frame.size_at(0.1) == size
    assert frame.resized(size).pixel_size() == pytest.approx((0.1, 0.1), rel=0.06)


@pytest.mark.parametrize("options", [TILED | {"compress": "deflate"}, {}])
def test_a_raster_that_is_cut_off_anywhere_is_refused_before_it_is_read(tmp_path, options):
    content = write_whole(tmp_path / "a.tif", scene(), **options).read_bytes()
    for length in (20, 260, 400, len(content) // 2, len(content) - 1):
        (tmp_path / "cut.tif").write_bytes(content[:length])
        with pytest.raises(InputError, match=r"cut\.tif: .* cut off"):
            open_raster(tmp_path / "cut.tif")


def test_a_raster_past_the_limit_is_refused_and_a_large_one_is_not_read_whole(tmp_path):
    pieces = {(0, 0): scene()}
    with pytest.raises(InputError, match=r"a\.tif: 500001x300 is over the limit of 500,000 a side"):
        open_raster(write_geotiff(tmp_path / "a.tif", (500_001, 300), pieces, **TILED))
    with pytest.raises(InputError, match=r"b\.tif: 40000x30000 is over the limit"):
        open_raster(write_geotiff(tmp_path / "b.tif", (40_000, 30_000), pieces, **TILED)).read()
