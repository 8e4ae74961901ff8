import av
import numpy as np
import pytest

from uavkernels.data.video_frames import DecodedFrame, Placement
from uavkernels.errors import InputError

WINDOWS = [(0, 0, 16, 16), (3, 5, 40, 30), (33, 1, 34, 2), (21, 17, 70, 46), (0, 0, 70, 46)]


def decoded(format_name, size=(70, 46), degrees=0, colorspace=1, color_range=1):
    pixels = np.random.default_rng(0).integers(0, 256, (*size[::-1], 3), dtype=np.uint8)
    stored = av.VideoFrame.from_ndarray(pixels, "rgb24").reformat(format=format_name)
    stored.colorspace, stored.color_range = colorspace, color_range
    return DecodedFrame(stored, Placement(size, False, degrees))


@pytest.mark.parametrize("format_name", ["yuv420p", "yuvj420p", "yuv422p", "yuv444p"])
@pytest.mark.parametrize(("colorspace", "color_range"), [(1, 1), (5, 2), (2, 0)])
def test_a_window_is_converted_alone_to_the_same_pixels(format_name, colorspace, color_range):
    frame = decoded(format_name, colorspace=colorspace, color_range=color_range)
    parts = [frame.pixels(window) for window in WINDOWS[:-1]]
    grey = frame.brightness(4)
    assert not {"_whole", "_image"} & set(vars(frame))
    for part, window in zip(parts, WINDOWS, strict=False):
        np.testing.assert_array_equal(part, frame.read().crop(window))
    assert grey.shape == frame.converted().brightness(4).shape


@pytest.mark.parametrize(
    "frame",
    [
        decoded("yuv420p", (46, 70), degrees=90),
        decoded("yuv420p", (71, 47)),
        decoded("yuyv422"),
        decoded("yuv420p10le"),
        decoded("gray16le"),
    ],
)
def test_other_frames_give_the_windows_of_the_shown_picture(frame):
    for window in WINDOWS:
        np.testing.assert_array_equal(frame.pixels(window), frame.read().crop(window))
    assert frame.brightness(4).shape == (12, 18)


@pytest.mark.parametrize("window", [WINDOWS[0], WINDOWS[-1]])
def test_colours_that_cannot_be_converted_cost_only_their_file(window):
    with pytest.raises(InputError, match="colours that cannot be converted"):
        decoded("yuv420p", colorspace=8).pixels(window)
