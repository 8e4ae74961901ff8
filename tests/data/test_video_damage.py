import numpy as np
import pytest

from uavkernels.data.video import read_frames
from uavkernels.errors import InputError

from .clips import numbered_frame, overwrite, shown_number, write_frames, write_numbered


@pytest.mark.parametrize(
    ("suffix", "codec"),
    [(".flv", "h264"), (".mpg", "h264"), (".mpg", "mpeg2video"), (".vob", "mpeg2video")],
)
@pytest.mark.parametrize("bit_rate", [60_000, 10**6])
def test_a_hole_anywhere_is_reported_and_moves_no_later_frame(tmp_path, suffix, codec, bit_rate):
    frames = list(map(numbered_frame, range(120)))
    path = write_frames(tmp_path / f"a{suffix}", frames, codec, bit_rate=bit_rate)
    assert [f.seconds for f in read_frames(path)] == pytest.approx(np.arange(120) / 25)
    whole = path.read_bytes()
    for start in np.arange(0.25, 0.6, 0.05):
        path.write_bytes(whole)
        overwrite(path, start, 0.1)
        read = []
        with pytest.raises(InputError, match="damaged"):
            read.extend(read_frames(path))
        assert [(f.number, shown_number(f.image)) for f in read[-3:]] == [
            (number, number) for number in range(117, 120)
        ]


def test_a_whole_program_stream_keeps_its_times_wherever_its_blocks_begin(tmp_path):
    frames = list(map(numbered_frame, range(60)))
    for bit_rate in range(40_000, 100_000, 2_000):
        path = write_frames(tmp_path / "a.mpg", frames, bit_rate=bit_rate)
        assert [round(25 * f.seconds, 2) for f in read_frames(path)] == list(range(60)), bit_rate


@pytest.mark.parametrize("suffix", [".flv", ".mpg", ".vob", ".ts", ".m2ts"])
def test_a_pause_in_a_whole_file_is_no_damage(tmp_path, suffix):
    times = [40 * number + 400 * (number > 20) for number in range(40)]
    path = write_numbered(tmp_path / f"a{suffix}", 40, milliseconds=times, bit_rate=10**7)
    assert [frame.number for frame in read_frames(path)] == list(range(40))
