import io
import resource
from contextlib import closing
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

from uavkernels.data.video import VideoWriter, read_frames
from uavkernels.errors import InputError

from ..helpers import write_clip
from .clips import overwrite, set_display_matrix, shown_number, write_frames, write_numbered

KINDS = [
    (".mp4", "h264"),
    (".mkv", "h264"),
    (".ts", "h264"),
    (".flv", "h264"),
    (".avi", "h264"),
    (".avi", "mpeg4"),
    (".avi", "mjpeg"),
    (".mpg", "mpeg2video"),
    (".wmv", "wmv2"),
]
UNEVEN = np.cumsum([0, *np.random.default_rng(0).choice([20, 33, 90, 500], 59)])
RED, GREEN = (200, 40, 40), (30, 180, 60)


def read_until_error(path):
    frames = []
    with pytest.raises(InputError, match=rf"{path.name} is (damaged or )?cut off") as raised:
        frames.extend(read_frames(path))
    return frames, str(raised.value)


@pytest.mark.parametrize("suffix", [".mp4", ".MOV", ".mkv", ".avi", ".ts"])
def test_frames_come_in_order_with_their_times(tmp_path, suffix):
    frames = list(read_frames(write_clip(tmp_path / f"a b:é{suffix}", 12)))
    assert [frame.seconds for frame in frames] == pytest.approx(np.arange(12) / 25, abs=1e-3)
    assert [round(image.getpixel((2, 2))[0] / 4) for image, *_ in frames] == list(range(12))


@pytest.mark.parametrize("suffix", [".mp4", ".mkv", ".avi"])
def test_a_cut_off_copy_gives_its_finished_frames_and_says_so(tmp_path, suffix):
    path = write_clip(tmp_path / f"a{suffix}", 60)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    frames, message = read_until_error(path)
    assert 10 < len(frames) < 60
    assert f" {len(frames)} frames" in message


def test_a_playlist_under_a_videos_name_opens_nothing(tmp_path):
    write_clip(tmp_path / "other.mkv", 2)
    (tmp_path / "a.mp4").write_text("ffconcat version 1.0\nfile other.mkv\n")
    with pytest.raises(InputError, match=r"a\.mp4 cannot be read as a video"):
        next(read_frames(tmp_path / "a.mp4"))


def test_a_written_video_keeps_uneven_times_and_takes_odd_sides(tmp_path):
    times = [0, 0.04, 0.5, 0.52]
    with closing(VideoWriter(tmp_path / "a.mp4")) as writer:
        for seconds in times:
            writer.write(Image.new("RGB", (33, 21), "red"), seconds)
    with av.open(tmp_path / "a.mp4") as container:
        frames = list(container.decode())
    assert [frame.time for frame in frames] == pytest.approx(times)
    assert frames[-1].to_image().getpixel((32, 20)) == pytest.approx((255, 0, 0), abs=4)


def test_a_title_in_another_encoding_does_not_matter(tmp_path):
    path = write_clip(tmp_path / "a.avi", 3)
    assert b"Lavf" in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(b"Lavf", b"caf\xe9"))
    assert len(list(read_frames(path))) == 3


def test_a_lossless_trim_is_not_taken_for_a_cut(tmp_path):
    path = tmp_path / "a.mp4"
    with av.open(path, "w") as container:
        stream = container.add_stream("h264", 25, {"g": "5", "bf": "0"}, width=32, height=32)
        for _ in range(50):
            container.mux(stream.encode(av.VideoFrame.from_image(Image.new("RGB", (32, 32)))))
        container.mux(stream.encode())
    content = path.read_bytes()
    duration = content.index(b"elst") + 12  # Of the edit list's one entry, in milliseconds.
    path.write_bytes(content[:duration] + (800).to_bytes(4) + content[duration + 4 :])
    assert len(list(read_frames(path))) == 20


@pytest.mark.parametrize(("suffix", "codec"), KINDS)
@pytest.mark.parametrize("rate", [5, Fraction(30000, 1001)], ids=str)
def test_reordered_frames_have_rising_times_and_no_false_cut(tmp_path, suffix, codec, rate):
    frames = list(read_frames(write_numbered(tmp_path / f"a{suffix}", 13, codec, rate)))
    assert [(f.number, shown_number(f.image)) for f in frames] == [(n, n) for n in range(13)]
    assert [f.seconds for f in frames] == pytest.approx(np.arange(13) / float(rate), abs=1e-3)


@pytest.mark.parametrize(("suffix", "codec"), KINDS)
@pytest.mark.parametrize("hole", [(0.3, 0.1), (0.42, 0.2)])
def test_frames_after_damage_keep_their_numbers_and_times(tmp_path, suffix, codec, hole):
    overwrite(path := write_numbered(tmp_path / f"a{suffix}", 60, codec), *hole)
    frames, _ = read_until_error(path)
    assert len(frames) < 60
    assert (np.diff([(f.number, f.seconds) for f in frames], axis=0) > 0).all()
    assert [(f.number, shown_number(f.image)) for f in frames[-10:]] == [
        (number, number) for number in range(50, 60)
    ]
    assert frames[-1].seconds == pytest.approx(59 / 25)


def test_frames_lost_at_the_start_are_counted(tmp_path):
    overwrite(path := write_numbered(tmp_path / "a.mp4", 30), 0.01, 0.3)
    frames, _ = read_until_error(path)
    assert frames[0].number > 0
    assert (frames[-1].number, frames[-1].seconds) == pytest.approx((29, 29 / 25))


@pytest.mark.parametrize("suffix", [".mp4", ".mkv", ".ts"])
def test_a_variable_frame_rate_has_no_gaps_in_its_numbers(tmp_path, suffix):
    frames = list(read_frames(write_numbered(tmp_path / f"a{suffix}", 60, milliseconds=UNEVEN)))
    assert [frame.number for frame in frames] == list(range(60))
    assert [frame.seconds for frame in frames] == pytest.approx(UNEVEN / 1000)


def test_a_damaged_mp4_of_variable_rate_keeps_its_numbers(tmp_path):
    overwrite(path := write_numbered(tmp_path / "a.mp4", 60, milliseconds=UNEVEN), 0.3, 0.2)
    frames, _ = read_until_error(path)
    assert [frame.number for frame in frames[-10:]] == list(range(50, 60))


@pytest.mark.parametrize(("suffix", "codec"), [(".ts", "h264"), (".mpg", "mpeg2video")])
def test_joined_recordings_play_on(tmp_path, suffix, codec):
    parts = [
        write_numbered(tmp_path / f"a{suffix}", 12, codec).read_bytes(),
        write_numbered(tmp_path / f"b{suffix}", 15, codec).read_bytes(),
    ]
    (path := tmp_path / f"joined{suffix}").write_bytes(b"".join(parts * 2))
    frames = list(read_frames(path))
    assert [frame.number for frame in frames] == list(range(54))
    assert [frame.seconds for frame in frames] == pytest.approx(np.arange(54) / 25)


def two_colours(width=64, height=48):
    pixels = np.full((height, width, 3), RED, np.uint8)
    pixels[:, width // 2 :] = GREEN
    return pixels


def frames_of(pixels, count=12):
    return [av.VideoFrame.from_ndarray(pixels, "rgb24") for _ in range(count)]


def assert_two_colours(image):
    middle = image.height // 2
    assert image.getpixel((image.width // 3, middle)) == pytest.approx(RED, abs=4)
    assert image.getpixel((2 * image.width // 3, middle)) == pytest.approx(GREEN, abs=4)


@pytest.mark.parametrize("x_sign", [1, -1])
@pytest.mark.parametrize("y_sign", [1, -1])
@pytest.mark.parametrize("swapped", [False, True])
def test_every_turn_and_mirror_is_shown(tmp_path, x_sign, y_sign, swapped):
    pixels = np.zeros((48, 64, 3), np.uint8)
    pixels[:16, :32] = 255
    path = write_frames(tmp_path / "a.mp4", frames_of(pixels))
    set_display_matrix(path, *((0, y_sign, x_sign, 0) if swapped else (x_sign, 0, 0, y_sign)))
    shown = (pixels.swapaxes(0, 1) if swapped else pixels)[::y_sign, ::x_sign]
    for frame in read_frames(path):
        assert np.array_equal(np.asarray(frame.image) > 127, shown > 127)


def test_frames_with_a_cameras_tags_are_read_and_turned(tmp_path):
    image, content = Image.fromarray(two_colours()), io.BytesIO()
    image.getexif()[0x010F] = "maker"
    image.save(content, "JPEG", exif=image.getexif(), quality=95)
    with av.open(path := tmp_path / "a.mov", "w") as container:
        stream = container.add_stream("mjpeg", 25, width=64, height=48, pix_fmt="yuvj420p")
        packet = av.Packet(content.getvalue())
        packet.stream, packet.pts, packet.dts = stream, 0, 0
        packet.time_base, packet.duration = Fraction(1, 25), 1
        container.mux(packet)
    set_display_matrix(path, -1, 0, 0, -1)
    (frame,) = read_frames(path)
    assert_two_colours(frame.image.rotate(180))


@pytest.mark.parametrize("suffix", [".mp4", ".ts"])
@pytest.mark.parametrize(("aspect", "size"), [("3/2", (96, 48)), ("3/4", (64, 64))])
def test_pixels_are_made_square_by_the_longer_side(tmp_path, suffix, aspect, size):
    path = tmp_path / f"a{suffix}"
    write_frames(path, frames_of(two_colours()), sample_aspect_ratio=Fraction(aspect))
    assert {frame.image.size for frame in read_frames(path)} == {size}
    if suffix == ".mp4":
        set_display_matrix(path, 0, 1, -1, 0)
        assert {frame.image.size for frame in read_frames(path)} == {size[::-1]}


@pytest.mark.parametrize(("matrix", "code"), [("ITU709", 1), ("ITU601", 6)])
@pytest.mark.parametrize("full_range", [False, True])
def test_colours_follow_the_stated_matrix_and_range(tmp_path, matrix, code, full_range):
    red, blue = {"ITU709": (0.2126, 0.0722), "ITU601": (0.299, 0.114)}[matrix]
    rgb = two_colours() / 255
    luma = rgb @ [red, 1 - red - blue, blue]
    chroma = [(rgb[..., 2] - luma) / (2 - 2 * blue), (rgb[..., 0] - luma) / (2 - 2 * red)]
    planes = [255 * luma if full_range else 16 + 219 * luma]
    planes += [128 + (255 if full_range else 224) * plane[::2, ::2] for plane in chroma]
    stored = np.concatenate([plane.round().ravel() for plane in planes]).astype(np.uint8)
    frame = av.VideoFrame.from_ndarray(stored.reshape(-1, 64), "yuv420p")
    frame.colorspace, frame.color_range = code, 1 + full_range
    path = write_frames(tmp_path / "a.mp4", [frame], colorspace=code, color_range=1 + full_range)
    (shown,) = read_frames(path)
    assert_two_colours(shown.image)


def test_a_change_of_size_is_read_as_it_is_and_written_between_bars(tmp_path):
    parts = [
        write_frames(tmp_path / "part.ts", frames_of(two_colours(*size), 5)).read_bytes()
        for size in [(64, 48), (128, 48)]
    ]
    (tmp_path / "a.ts").write_bytes(b"".join(parts))
    frames = list(read_frames(tmp_path / "a.ts"))
    assert [frame.image.size for frame in frames] == [(64, 48)] * 5 + [(128, 48)] * 5
    with closing(VideoWriter(tmp_path / "a.mp4")) as writer:
        for frame in frames:
            writer.write(frame.image, frame.seconds)
    *_, last = read_frames(tmp_path / "a.mp4")
    assert (last.number, last.image.size) == (9, (64, 48))
    assert max(last.image.getpixel((10, 3))) < 8
    assert last.image.getpixel((10, 24)) == pytest.approx(RED, abs=8)


def test_a_written_video_states_its_colours(tmp_path):
    with closing(VideoWriter(tmp_path / "a.mp4")) as writer:
        writer.write(Image.fromarray(two_colours()), 0)
    with av.open(tmp_path / "a.mp4") as container:
        assert next(container.decode()).colorspace == 1
    assert_two_colours(next(read_frames(tmp_path / "a.mp4")).image)


@pytest.mark.parametrize("share", [0, 0.3, 0.9, 0.9999])
def test_a_write_that_falls_short_is_an_error(tmp_path, share):
    noise = np.random.default_rng(0).integers(0, 256, (40, 96, 96, 3), dtype=np.uint8)

    def write():
        with closing(VideoWriter(tmp_path / "a.mp4")) as writer:
            for number, pixels in enumerate(noise):
                writer.write(Image.fromarray(pixels), number / 25)

    write()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    room = int(share * (tmp_path / "a.mp4").stat().st_size)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        with pytest.raises(OSError, match=r"File too large: '.*a\.mp4'"):
            write()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
