"""The scales and tiles that are chosen for a picture."""

import math

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from uavkernels.runtime.passes import LARGEST_SIDE, choose_passes

from .painted import FITTED


def sides(least):
    return st.one_of(st.integers(least, 900), st.integers(2040, 2400), st.integers(least, 40000))


@settings(max_examples=200)
@given(sides(512), sides(640), st.booleans(), st.sampled_from([112, 128, 144]))
@example(513, 641, False, 128)
@example(513, 865, False, 128)
@example(2049, 2049, False, 144)
@example(513, 40000, True, 144)
def test_fitted_tiles_cover_a_picture_with_few_pixels(height, width, is_turned, object_side):
    picture = (width, height) if is_turned else (height, width)
    passes = choose_passes(picture, FITTED.replace(object_side=object_side))
    pixels = 0
    for each in passes:
        assert all(side % 32 == 0 and 192 <= side <= LARGEST_SIDE for side in each.tile)
        windows = each.grid().windows()
        pixels += len(windows) * math.prod(each.tile)
        for axis, length in enumerate(each.scene[::-1]):
            starts, ends = np.unique(windows[:, axis]), np.unique(windows[:, axis + 2])
            assert (starts[0], ends[-1]) == (0, length)
            assert (ends[:-1] - starts[1:] >= object_side).all()
    assert pixels <= 1.3 * height * width
    reach = object_side * math.prod(each.step for each in passes)
    assert reach >= min(0.9 * max(picture), 3 * min(picture))


@pytest.mark.parametrize("picture", [(1, 1), (1, 9000), (9000, 3), (100, 130)])
def test_a_tiny_or_thin_picture_has_one_pass(picture):
    assert len(choose_passes(picture, FITTED)) == 1


def test_a_1080p_frame_is_one_tile():
    finest = choose_passes((1080, 1920), FITTED)[0]
    assert (finest.tile, finest.count_pixels()) == ((1088, 1920), 1088 * 1920)


def test_pictures_of_nearly_one_size_share_their_tiles():
    pictures = [(h, w) for h in range(1000, 1088, 7) for w in range(1800, 1920, 7)]
    assert len({each.tile for size in pictures for each in choose_passes(size, FITTED)}) == 3
