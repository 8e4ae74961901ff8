import multiprocessing
import os
import struct
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import rasterio
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps
from rasterio.enums import ColorInterp

from uavkernels.data import stretch, tiff
from uavkernels.data.images import checked_size, count_pages, read_image, stated_size, to_rgb
from uavkernels.errors import InputError

RAMP = np.tile(np.arange(256, dtype=np.uint8), (40, 1))
GREY = np.dstack([RAMP] * 3)
COLOURS = np.dstack([RAMP, 255 - RAMP, np.roll(RAMP, 50, 1)])
PHOTO = Image.fromarray(np.random.default_rng(0).integers(0, 256, (5, 7, 3), np.uint8))
PHOTO = PHOTO.resize((56, 40), Image.Resampling.BILINEAR)


def deep(levels, dtype="uint16"):
    return (7000 + 3 * levels.astype(int)).astype(dtype)


def write(path, pixels, *, colours=None, mask=None, overviews=None, **options):
    bands = np.moveaxis(np.atleast_3d(pixels), -1, 0)
    count, height, width = bands.shape
    place = rasterio.Affine(2, 0, 0, 0, -2, 0)
    with (
        rasterio.Env(GDAL_TIFF_INTERNAL_MASK=True),
        rasterio.open(
            path, "w", "GTiff", width, height, count, None, place, bands.dtype, **options
        ) as file,
    ):
        if colours:
            file.colorinterp = [ColorInterp[name] for name in colours.split()]
        file.write(bands)
        if mask is not None:
            file.write_mask(mask)
        if overviews:
            file.build_overviews(overviews)
    return path


def set_tag(path, tag, value):
    """Overwrite a 16-bit tag of a little-endian file."""
    content = bytearray(path.read_bytes())
    struct.pack_into("<H", content, content.index(struct.pack("<HHI", tag, 3, 1)) + 8, value)
    path.write_bytes(content)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    dtype=st.sampled_from(["u1", "i1", "u2", "i2", "u4", "i4", "i8", "f4", "f8"]),
    bands=st.integers(1, 6),
    options=st.fixed_dictionaries(
        {
            "interleave": st.sampled_from(["pixel", "band"]),
            "endianness": st.sampled_from(["little", "big"]),
            "compress": st.sampled_from(["none", "deflate", "lzw", "zstd"]),
            "bigtiff": st.sampled_from(["yes", "no"]),
            "tiled": st.booleans(),
        }
    ),
)
def test_every_storage_gives_the_same_picture_in_parts(tmp_path_factory, dtype, bands, options):
    levels = np.dstack([COLOURS, COLOURS // 2])[..., :bands].astype(float)
    levels[:, :, 0] = np.roll(RAMP, 3, 1)
    levels = np.stack([np.roll(row, shift, 0) for shift, row in enumerate(levels)])
    # The last two have differences that float32 cannot hold.
    scale, start = {"u1": (1, 0), "i1": (1, -128), "u4": (1, 4e9), "f8": (1e-9, 300)}.get(
        dtype, (3, 7000 if dtype == "u2" else -300)
    )
    path = tmp_path_factory.getbasetemp() / "storage.png"
    pixels = (start + scale * levels).astype(dtype)
    write(path, pixels, photometric="minisblack", blockxsize=16, blockysize=16, **options)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tiff, "_VALUES_AT_ONCE", 1)
        patch.setattr(stretch, "_VALUES_AT_ONCE", 3000)
        picture = read_image(path)
    assert np.array_equal(picture, levels[..., [0, 1, 2] if bands >= 3 else [0, 0, 0]])


@pytest.mark.parametrize("pixels", [COLOURS, deep(COLOURS)], ids=["8", "16"])
def test_the_bands_tagged_as_colours_are_used(tmp_path, pixels):
    bands = np.dstack([0 * pixels[..., :1], pixels[..., ::-1], 0 * pixels[..., :1]])
    write(tmp_path / "a.tif", bands, colours="undefined blue green red undefined")
    assert np.array_equal(read_image(tmp_path / "a.tif"), COLOURS)


@pytest.mark.parametrize("bits", [1, 2, 4, 8, 12, 16])
@pytest.mark.parametrize("photometric", ["minisblack", "miniswhite"])
def test_grey_of_any_depth_and_either_polarity(tmp_path, bits, photometric):
    values = RAMP >> (8 - bits) if bits <= 8 else RAMP.astype(np.uint16) * 9
    write(tmp_path / "a.tif", values, nbits=bits, photometric=photometric)
    expected = np.round(values / values.max() * 255)
    if photometric == "miniswhite":
        expected = 255 - expected
    assert np.array_equal(np.asarray(read_image(tmp_path / "a.tif"))[..., 1], expected)


@pytest.mark.parametrize("mode", ["1", "LA", "P", "RGBA", "CMYK", "YCbCr", "LAB"])
@pytest.mark.parametrize("orientation", [1, 3, 6])
def test_colour_models_read_as_pillow_converts_them(tmp_path, mode, orientation):
    image = PHOTO.convert(mode)
    image.save(
        tmp_path / "a.tif", compression="tiff_lzw", tiffinfo={274: orientation}, strip_size=600
    )
    expected = image.convert("RGB").rotate({1: 0, 3: 180, 6: -90}[orientation], expand=True)
    np.testing.assert_allclose(read_image(tmp_path / "a.tif"), np.asarray(expected, int), atol=1)


@pytest.mark.parametrize(
    ("pixels", "options", "tolerance"),
    [
        (np.asarray(PHOTO), {"compress": "jpeg", "photometric": "ycbcr", "jpeg_quality": 99}, 16),
        (np.asarray(PHOTO.convert("CMYK"), np.uint16) * 257, {"photometric": "cmyk"}, 0),
        (
            np.dstack([np.asarray(PHOTO) // 3, np.full((40, 56), 85, np.uint8)]),
            {"photometric": "rgb", "alpha": "premultiplied"},
            2,
        ),
    ],
    ids=["subsampled", "deep-cmyk", "premultiplied"],
)
def test_colour_models_that_pillow_cannot_write(tmp_path, pixels, options, tolerance):
    picture = read_image(write(tmp_path / "a.tif", pixels, **options))
    np.testing.assert_allclose(picture, np.asarray(PHOTO, int), atol=tolerance)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("pixels", [RAMP, deep(RAMP)], ids=["8", "16"])
def test_a_grey_page_is_turned_from_a_file_and_from_memory(tmp_path, orientation, pixels):
    path, upright = tmp_path / "a.tif", Image.fromarray(np.triu(RAMP))
    upright.getexif()[274] = orientation
    Image.fromarray(np.where(np.triu(RAMP), pixels, pixels.min())).save(
        path, tiffinfo={274: orientation}
    )
    upright = ImageOps.exif_transpose(upright).convert("RGB")
    assert stated_size(path) == checked_size(path) == upright.size
    assert np.array_equal(read_image(path), upright)
    with Image.open(path) as image:
        assert np.array_equal(to_rgb(image), upright)


def test_an_opened_image_agrees_with_its_file_until_it_is_changed(tmp_path):
    with Image.open(write(tmp_path / "a.tif", deep(COLOURS), photometric="rgb")) as image:
        image.load()
        assert np.array_equal(to_rgb(image), COLOURS)
        image.paste((1, 2, 3), (0, 0, 4, 4))
        assert to_rgb(image).getpixel((0, 0)) == (1, 2, 3)


@pytest.mark.parametrize("levels", [RAMP, COLOURS], ids=["grey", "colour"])
@pytest.mark.parametrize("dtype", ["uint16", "float32"])
@pytest.mark.parametrize("way", ["nodata", "alpha", "mask"])
def test_hidden_pixels_are_left_out_of_the_stretch(tmp_path, levels, dtype, way):
    pixels, visible = deep(levels, dtype), np.full(RAMP.shape, 255, np.uint8)
    pixels[:10], visible[:10] = 65535, 0
    options = {"nodata": {"nodata": 65535}, "mask": {"mask": visible}}.get(way, {})
    if way == "alpha":
        pixels = np.dstack([pixels, visible])
        options = {"colours": "gray alpha" if levels is RAMP else "red green blue alpha"}
    picture = np.asarray(read_image(write(tmp_path / "a.tif", pixels, **options)))
    assert np.array_equal(picture[10:], (GREY if levels is RAMP else COLOURS)[10:])
    assert (picture[:10] == (0 if way == "nodata" else 255)).all()


@pytest.mark.parametrize("levels", [RAMP, COLOURS], ids=["grey", "colour"])
@pytest.mark.parametrize(("dtype", "fill"), [("u2", 0), ("i2", -32768), ("f4", -3.4e38)])
def test_a_border_with_no_tag_is_left_out_of_the_stretch(tmp_path, levels, dtype, fill):
    pixels = deep(levels, dtype)
    pixels[:30] = fill
    picture = np.asarray(read_image(write(tmp_path / "a.tif", pixels)))
    assert np.array_equal(picture[30:], (GREY if levels is RAMP else COLOURS)[30:])
    assert not picture[:30].any()


@pytest.mark.parametrize(
    "levels",
    [
        np.maximum(RAMP, 100) * (RAMP > 99),
        np.where(RAMP < 128, 0, np.where(RAMP < 200, 240, 255)),
        np.where(RAMP > 235, RAMP, 0),
    ],
    ids=["shadows", "three-levels", "lights-at-night"],
)
def test_real_zeros_count_towards_the_stretch(tmp_path, levels):
    picture = read_image(write(tmp_path / "a.tif", levels.astype(np.uint16) * 200))
    assert np.array_equal(np.asarray(picture)[..., 0], levels)


def test_overviews_and_masks_are_not_pages(tmp_path):
    path = write(tmp_path / "a.tif", COLOURS, mask=RAMP > 5, overviews=[2, 4])
    assert count_pages(path) == 1
    assert np.array_equal(read_image(path), COLOURS)
    with pytest.raises(InputError, match=r"a\.tif: it has pages 0 to 0, not page 1"):
        read_image(path, 1)


def write_pages(path):
    """Write a thumbnail, then three pages of different sizes."""
    pages = [Image.fromarray(deep(np.roll(RAMP[:rows], rows, 1))) for rows in (2, 10, 20, 30)]
    pages[0].save(path, save_all=True, append_images=pages[1:], tiffinfo={254: 0})
    content = path.read_bytes()
    entry = struct.pack("<HHI", 254, 4, 1)
    path.write_bytes(content.replace(entry + b"\0", entry + b"\1", 1))
    return path


def test_each_page_is_read_and_a_thumbnail_is_passed_over(tmp_path):
    path = write_pages(tmp_path / "a.tif")
    assert (count_pages(path), stated_size(path)) == (3, (256, 10))
    with Image.open(path) as image:
        for page, rows in enumerate((10, 20, 30)):
            image.seek(page + 1)
            assert np.array_equal(read_image(path, page), np.roll(GREY[:rows], rows, 1))
            assert np.array_equal(to_rgb(image), read_image(path, page))


def test_a_cut_off_stack_gives_its_whole_pages_and_says_so(tmp_path):
    path = write_pages(tmp_path / "a.tif")
    assert count_pages(path) == 3
    os.truncate(path, path.stat().st_size // 3)
    assert read_image(path).size == (256, 10)
    assert count_pages(path) == 3
    for page in (1, 2):
        with pytest.raises(InputError, match=r"a\.tif: it is cut off"):
            read_image(path, page)


@pytest.mark.parametrize("options", [{}, {"compress": "jpeg"}, {"compress": "lzw", "tiled": True}])
def test_a_file_cut_anywhere_is_refused(tmp_path, options):
    path = write(tmp_path / "a.tif", COLOURS, **options)
    for length in np.geomspace(path.stat().st_size - 10, 4, 20, dtype=int):
        os.truncate(path, length)
        for read in (read_image, checked_size):
            with pytest.raises(InputError, match=r"a\.tif: .*cut off"):
                read(path)


def test_sizes_past_the_limit_or_past_the_pixels_are_refused(tmp_path):
    path = write(tmp_path / "a.tif", RAMP)
    set_tag(path, 257, 60_000)
    with pytest.raises(InputError, match=r"a\.tif: .* do not fill its stated size"):
        read_image(path)
    set_tag(path, 256, 60_000)
    for read in (read_image, stated_size, checked_size):
        with pytest.raises(InputError, match=r"a\.tif: 60000x60000 is over the limit"):
            read(path)


def test_numbers_that_are_no_picture_are_refused_by_kind(tmp_path):
    with pytest.raises(InputError, match=r"a\.tif: a TIFF of 1 complex64 bands"):
        read_image(write(tmp_path / "a.tif", RAMP.astype(np.complex64)))


@pytest.mark.parametrize("name", [b"caf\xe9.tif", b"zip:a!b.tif", b"GTIFF_DIR:2:a<&.tif"])
def test_a_name_is_only_a_name(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    path = write(tmp_path / "a.tif", COLOURS).rename(os.fsdecode(name))
    with warnings.catch_warnings(action="error"):
        assert np.array_equal(read_image(path), COLOURS)


def test_side_files_and_virtual_rasters_are_not_followed(tmp_path):
    path = write(tmp_path / "a.tif", deep(RAMP))
    band = '<PAMRasterBand band="1"><NoDataValue>7300</NoDataValue></PAMRasterBand>'
    (tmp_path / "a.tif.aux.xml").write_text(f"<PAMDataset>{band}</PAMDataset>")
    assert np.array_equal(read_image(path), GREY)
    source = f"<SimpleSource><SourceFilename>{path}</SourceFilename></SimpleSource>"
    (tmp_path / "b.tif").write_text(
        f'<VRTDataset rasterXSize="256" rasterYSize="40"><VRTRasterBand>{source}</VRTRasterBand>'
        "</VRTDataset>"
    )
    with pytest.raises(InputError, match=r"b\.tif is not a JPEG"):
        read_image(tmp_path / "b.tif")


def test_threads_and_forked_workers_read_their_own_files_with_no_warning(tmp_path):
    expected = [np.roll(GREY, shift, 1) for shift in range(8)] * 4
    paths = [tmp_path / f"{shift}.tif" for shift in range(8)] * 4
    for path, levels in zip(paths, expected, strict=True):
        Image.fromarray(deep(levels[..., 0])).save(path, compression="tiff_lzw")
    with warnings.catch_warnings(action="error"), ThreadPoolExecutor(8) as threads:
        assert np.array_equal(list(threads.map(read_image, paths)), expected)
    with multiprocessing.get_context("fork").Pool(2) as workers:
        assert np.array_equal(workers.map_async(read_image, paths).get(60), expected)


def test_other_images_do_not_import_rasterio(tmp_path):
    PHOTO.save(tmp_path / "a.png")
    program = (
        "import sys; from uavkernels.data.images import read_image;"
        "read_image(sys.argv[1]); sys.exit('rasterio' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", program, tmp_path / "a.png"]).returncode == 0
