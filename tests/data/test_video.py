from contextlib import closing

import av
import numpy as np
import pytest
from PIL import Image

from uavkernels.data.video import VideoWriter, read_frames
from uavkernels.errors import InputError

from ..helpers import write_clip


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
