import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from uavkernels.data.images import checked_size, read_image, stated_size, to_rgb
from uavkernels.data.sources import list_sources
from uavkernels.errors import DataWarning, InputError

RAMP = np.tile(np.arange(256, dtype=np.uint8), (8, 1))


@pytest.mark.parametrize(
    ("mode", "kind"),
    [("L", "PNG"), ("LA", "PNG"), ("P", "PNG"), ("RGBA", "WEBP"), ("CMYK", "TIFF"), ("RGB", "BMP")],
)
def test_every_mode_becomes_the_same_rgb_whatever_the_suffix(tmp_path, mode, kind):
    Image.fromarray(RAMP).convert(mode).save(tmp_path / "a.jpg", kind, lossless=True)
    assert np.array_equal(read_image(tmp_path / "a.jpg"), np.dstack([RAMP] * 3))


@pytest.mark.parametrize(
    ("dtype", "name"), [(np.uint16, "a.png"), (">u2", "a.tif"), (np.float32, "a.tif")]
)
def test_a_deep_image_keeps_its_contrast(tmp_path, dtype, name):
    Image.fromarray((7000 + 3.0 * RAMP).astype(dtype)).save(tmp_path / name)
    assert np.array_equal(np.asarray(read_image(tmp_path / name))[..., 0], RAMP)


def test_dead_pixels_do_not_flatten_a_thermal_frame(tmp_path):
    frame = 7000 + np.tile(RAMP, (32, 1)).astype(np.uint16)
    frame[0, :2] = 0, 65535
    Image.fromarray(frame).save(tmp_path / "a.png")
    assert np.array_equal(np.asarray(read_image(tmp_path / "a.png"))[-1, :, 0], RAMP[0])


@pytest.mark.parametrize("value", [5.0, np.nan])
def test_a_flat_deep_image_is_black(tmp_path, value):
    Image.fromarray(np.full((4, 4), value, np.float32)).save(tmp_path / "a.tif")
    assert not np.asarray(read_image(tmp_path / "a.tif")).any()


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.tif"])
def test_images_are_turned_upright_once(tmp_path, orientation, name):
    image = Image.fromarray(RAMP).convert("RGB")
    image.getexif()[0x0112] = orientation
    image.save(tmp_path / name, exif=image.getexif())
    upright = ImageOps.exif_transpose(image)
    assert checked_size(tmp_path / name) == stated_size(tmp_path / name) == upright.size
    np.testing.assert_allclose(read_image(tmp_path / name), np.asarray(upright, float), atol=3)


@pytest.mark.parametrize(
    "content", [b"", b"text", b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n"]
)
def test_other_files_are_refused_by_name(tmp_path, content):
    (tmp_path / "a.jpg").write_bytes(content)
    with pytest.raises(InputError, match=r"a\.jpg is not a JPEG"):
        read_image(tmp_path / "a.jpg")


def test_a_folder_lists_its_images_at_any_depth(tmp_path):
    for name in ("b.JPG", "sub/a.png", "notes.txt", "._b.JPG", ".cache/c.png"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    with pytest.warns(DataWarning, match=r"notes\.txt"):
        assert list_sources(tmp_path).paths == [tmp_path / "b.JPG", tmp_path / "sub/a.png"]


def png_of_16_bit_colour(values):
    """Pillow cannot write one."""

    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    height, width, channels = values.shape
    header = struct.pack(">IIBBBBB", width, height, 16, {2: 4, 3: 2, 4: 6}[channels], 0, 0, 0)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    return (
        b"\x89PNG\r\n\x1a\n"
        + chunk(b"IHDR" + header)
        + chunk(b"IDAT" + zlib.compress(rows))
        + chunk(b"IEND")
    )


@pytest.mark.parametrize("channels", [3, 4])
def test_12_bit_colour_in_a_16_bit_file_keeps_its_contrast(tmp_path, channels):
    colours = np.dstack([RAMP, 255 - RAMP, RAMP // 2, RAMP])[..., :channels]
    (tmp_path / "a.png").write_bytes(png_of_16_bit_colour(16 * colours.astype(int)))
    assert np.array_equal(read_image(tmp_path / "a.png"), colours[..., :3])


@pytest.mark.parametrize(
    ("empty", "tags"), [(-9999, {}), (0, {42113: "0"}), (np.nan, {42113: "nan"})]
)
def test_a_no_data_border_does_not_flatten_a_map(tmp_path, empty, tags):
    kelvin = np.vstack([280 + RAMP / 8, np.full((4, 256), empty)]).astype(np.float32)
    Image.fromarray(kelvin).save(tmp_path / "a.tif", tiffinfo=tags)
    assert np.array_equal(np.asarray(read_image(tmp_path / "a.tif"))[:8, :, 0], RAMP)


def test_deep_grey_with_alpha_keeps_its_contrast(tmp_path):
    (tmp_path / "a.png").write_bytes(
        png_of_16_bit_colour(7000 + np.dstack([RAMP, 0 * RAMP]).astype(int))
    )
    assert np.array_equal(read_image(tmp_path / "a.png"), np.dstack([RAMP] * 3))


def test_a_tag_of_the_wrong_type_does_not_stop_a_photo_from_being_turned_once(tmp_path):
    orientation, resolution_as_text = (0x112, 3, 1, b"\6"), (0x11A, 2, 3, b"72")
    entries = b"".join(struct.pack("<HHI4s", *tag) for tag in (orientation, resolution_as_text))
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + entries + bytes(4)
    Image.fromarray(RAMP).save(tmp_path / "a.jpg", exif=exif)
    assert to_rgb(read_image(tmp_path / "a.jpg")).size == (8, 256)


@pytest.mark.parametrize("colours", [1, 3])
def test_a_deep_png_leaves_out_transparent_pixels_from_a_file_and_from_memory(tmp_path, colours):
    pixels = np.dstack([7000 + RAMP.astype(int)] * colours + [np.full(RAMP.shape, 65535)])
    pixels[0] = [65535] * colours + [0]
    (tmp_path / "a.png").write_bytes(png_of_16_bit_colour(pixels))
    picture = read_image(tmp_path / "a.png")
    assert np.array_equal(np.asarray(picture)[1:], np.dstack([RAMP[1:]] * 3))
    with Image.open(tmp_path / "a.png") as image:
        assert np.array_equal(to_rgb(image), picture)


def test_a_cut_off_deep_png_is_refused(tmp_path):
    content = png_of_16_bit_colour(np.random.default_rng(0).integers(0, 65536, (20, 20, 3)))
    (tmp_path / "a.png").write_bytes(content[:-500])
    with pytest.raises(InputError, match=r"a\.png: .*(truncated|cut off)"):
        read_image(tmp_path / "a.png")
