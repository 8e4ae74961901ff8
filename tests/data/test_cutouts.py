import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from uavkernels.data.cutouts import cut_out


def sky(size=(160, 120)):
    """A gradient with some noise."""
    y, x = np.indices(size[::-1])
    pixels = np.dstack([90 + 30 * x / size[0], 130 + 20 * y / size[1], 190 + 0 * x])
    return (pixels + np.random.default_rng(0).normal(0, 1, pixels.shape)).astype(np.uint8)


@given(
    st.integers(3, 40),
    st.integers(3, 30),
    st.lists(st.floats(0, 25), min_size=4, max_size=4),
    st.sampled_from([0, 60, 255]),
)
def test_a_loose_box_shrinks_onto_a_dark_or_light_object(width, height, slack, shade):
    pixels, box = sky(), np.array([60, 45, 60 + width, 45 + height])
    pixels[box[1] : box[3], box[0] : box[2]] = shade
    cutout = cut_out(Image.fromarray(pixels), box + np.array(slack) * [-1, -1, 1, 1])
    assert cutout.tight_box.tolist() == box.tolist()
    channels = np.frombuffer(cutout.picture.tobytes(), np.uint8).reshape(-1, 4)
    assert channels[:, 3].sum() / 255 == pytest.approx(width * height, rel=0.1)
    assert (channels[channels[:, 3] == 255, :3] == shade).all()


def test_a_neighbour_in_a_loose_box_is_left_out():
    pixels = sky()
    pixels[56:64, 74:84] = pixels[46:49, 96:99] = 20
    cutout = cut_out(Image.fromarray(pixels), np.array([58.0, 42, 102, 78]))
    assert cutout.tight_box.tolist() == [74, 56, 84, 64]


def test_a_huge_object_is_measured_on_a_reduced_copy():
    pixels = sky((1800, 1400))
    pixels[500:900, 500:1300] = 20
    cutout = cut_out(Image.fromarray(pixels), np.array([400.0, 400, 1400, 1000]))
    assert max(cutout.picture.size) <= 512
    np.testing.assert_allclose(cutout.tight_box, [500, 500, 1300, 900], atol=3)


@pytest.mark.parametrize("kind", ["nothing", "clutter", "wire", "whole image", "outside"])
def test_what_does_not_stand_alone_is_not_cut_out(kind):
    pixels, box = sky(), np.array([60.0, 40, 100, 80])
    if kind == "clutter":
        pixels = np.random.default_rng(0).integers(256, size=pixels.shape, dtype=np.uint8)
    if kind != "nothing":
        pixels[55:65, 75:85] = 0
    if kind == "wire":
        pixels[60] = 0
    box = {"whole image": np.array([0.0, 0, 160, 120]), "outside": box + 500}.get(kind, box)
    assert cut_out(Image.fromarray(pixels), box) is None
