"""Decodes a video stream past any damage, and tells whether there was any."""

import itertools
import math
import os
import re
import struct
from collections.abc import Iterator
from typing import BinaryIO

import av
from av.video.frame import PictureType

from uavkernels.data.video_clock import FrameClock
from uavkernels.data.video_mpeg import is_whole_between

_USUAL_RATE = 25
_MOST_OVERHEAD = 80  # Bytes between two packets of Matroska or FLV.
_MOST_ASF_OVERHEAD = 40  # Bytes for each block that a packet lies in.
_AVI_CHUNK_HEADER = 8  # Bytes.
_LONGEST_MPEG_STEP = 1.75  # Frames. One that repeats a field lasts for 1.5.
_SLACK = 0.1  # Seconds by which a whole video may fall short of its stated length.


def _without_twin_stamps(packets: Iterator[av.Packet]) -> Iterator[av.Packet]:
    """Take the stamps off a packet that has the next one's.

    Where a frame begins at the very start of a program stream's block, FFmpeg may give its stamp
    to the frame before it as well.
    """
    for packet, following in itertools.pairwise(itertools.chain(packets, [None])):
        assert packet is not None
        if following is not None and packet.pts is not None and packet.pts == following.pts:
            packet.pts = packet.dts = None
        yield packet


class Decoder:
    """Yields each frame of a stream with its seconds and number, when it is iterated.

    Args:
        stream: A video stream that has not been read yet.
        file: The open file that holds it.
    """

    def __init__(self, stream: av.VideoStream, file: BinaryIO) -> None:
        assert isinstance(stream.container, av.container.InputContainer)
        self._stream, self._container, self._file = stream, stream.container, file
        self._format = self._container.format.name.split(",")[0]
        rate = stream.guessed_rate
        if (self._format, stream.codec_context.name) == ("mpeg", "h264"):
            # Few of its frames have stamps, and FFmpeg may guess the rate of those alone.
            rate = stream.codec_context.framerate or rate
        self._step = 1 / float(rate or _USUAL_RATE)
        self._tick = float(stream.time_base or 0)
        self._clock = FrameClock(
            self._step,
            is_broadcast=self._format in ("mpeg", "mpegts"),
            lists_frames=self._format == "mov",
        )
        self._packets, self._corrupt_packets, self._end = 0, 0, 0.0
        self._is_damaged, self._indexed = False, len(stream.index_entries)

    def __iter__(self) -> Iterator[tuple[av.VideoFrame, float, int]]:
        for packet in self._read_packets():
            self._packets += packet.size > 0
            if packet.size > 0 and not packet.is_discard:
                self._clock.expect(self._seconds(packet.pts), self._seconds(packet.dts))
            if packet.is_corrupt:
                self._corrupt_packets += 1
                self._clock.note_doubt()
            try:
                frames = self._stream.decode(packet)
            except (av.InvalidDataError, av.UndefinedError, av.PermissionError):
                self._note_damage()  # Later frames may well be whole.
                continue
            for frame in frames:
                if frame.is_corrupt:
                    self._note_damage()
                place = self._clock.place(
                    self._seconds(frame.pts),
                    is_b=frame.pict_type == PictureType.B,
                    overtaken=0 if frame.key_frame else self._stream.codec_context.reorder_depth,
                )
                if place is not None:
                    self._end = self._clock.stamp + (self._seconds(frame.duration) or self._step)
                    seconds, number = place
                    yield frame, round(seconds, 6), number

    def _seconds(self, ticks: int | None) -> float | None:
        return None if ticks is None else ticks * self._tick

    def _note_damage(self) -> None:
        self._is_damaged = True
        self._clock.note_damage()

    def _read_packets(self) -> Iterator[av.Packet]:
        if self._format == "avi":
            return self._read_avi_packets()
        if self._format == "mpeg":
            return self._read_program_packets()
        if self._format == "mpegts":
            return self._read_checking_the_framing()
        if self._format in ("asf", "flv", "matroska"):
            return self._read_watching_for_holes()
        return self._container.demux(self._stream)

    def _read_avi_packets(self) -> Iterator[av.Packet]:
        """Stamp packets by the file's index, as FFmpeg counts on over those that are lost."""
        stamps = {e.pos + _AVI_CHUNK_HEADER: e.timestamp for e in self._stream.index_entries}
        shift = 0
        for packet in self._container.demux(self._stream):
            if packet.dts is not None:
                stamp = stamps.get(packet.pos or 0, packet.dts + shift)
                if stamp > packet.dts + shift:
                    shift = stamp - packet.dts
                    self._note_damage()
                packet.pts = packet.dts = packet.dts + shift
            yield packet

    def _read_checking_the_framing(self) -> Iterator[av.Packet]:
        last, is_transport = 0, self._format == "mpegts"
        for packet in self._container.demux(self._stream):
            if packet.pos is not None and packet.pos > last:
                start, last = last, packet.pos
                if start and not is_whole_between(self._file, start, last, is_transport):
                    self._clock.note_doubt()
            yield packet

    def _read_program_packets(self) -> Iterator[av.Packet]:
        """Watch for gaps in time, as a program stream has no counters that would show a loss."""
        has_fixed_rate = self._stream.codec_context.name in ("mpeg1video", "mpeg2video")
        due = math.inf
        for packet in _without_twin_stamps(self._read_checking_the_framing()):
            if has_fixed_rate and packet.dts is not None:
                if packet.dts * self._tick > due:
                    self._clock.note_doubt()
                step = max(self._seconds(packet.duration) or 0, self._step)
                due = packet.dts * self._tick + _LONGEST_MPEG_STEP * step
            # FFmpeg guesses the stamps of a packet that shares its place with another. After
            # damage it may guess one from before the gap, which would look like a join.
            if packet.pos is None:
                packet.dts = None
            yield packet

    def _read_watching_for_holes(self) -> Iterator[av.Packet]:
        """Watch for bytes that are passed over, which FFmpeg does in silence."""
        first, end, block = None, 0, 0
        for packet in self._container.demux():
            if packet.pos is not None:
                first = packet.pos if first is None else first
                # ASF is made of blocks of one size, which may end in padding.
                block = math.gcd(block, packet.pos - first)
                overhead = block if self._format == "asf" else _MOST_OVERHEAD
                if end > 0 and packet.pos > end + overhead:
                    self._clock.note_doubt()
                # Several packets may share one place.
                end = max(end, packet.pos) + packet.size
                end += sum(extra.data_size for extra in packet.iter_sidedata())
                if self._format == "asf" and block > 0:
                    end += _MOST_ASF_OVERHEAD * (1 + packet.size // block)
            if packet.stream is self._stream:
                yield packet

    def met_damage(self) -> bool:
        """Return whether any frame so far was lost or decoded with errors."""
        # Where two recordings are joined, FFmpeg flags a packet that is whole.
        has_corrupt_packets = self._corrupt_packets > self._clock.joins
        return self._is_damaged or self._clock.has_lost_frames or has_corrupt_packets

    def ends_early(self) -> bool:
        """Return whether the frames fell short of what the file states, once all are read."""
        stream = self._stream
        if self._format == "avi":
            # Its count includes frames that it does not store, which may be the last ones.
            is_short = self._end < stream.frames * self._tick - _SLACK
            return is_short and (self._packets != self._indexed or self._riff_is_cut())
        if stream.frames:
            if self._packets >= stream.frames or stream.duration is None:
                return self._packets < stream.frames
            # A lossless trim also counts the frames that it hides.
            return self._end < stream.duration * self._tick - _SLACK
        if stated := re.fullmatch(r"(\d+):(\d+):(\d+\.?\d*)", stream.metadata.get("DURATION", "")):
            hours, minutes, seconds = map(float, stated.groups())
            return self._end < 3600 * hours + 60 * minutes + seconds - _SLACK
        return False

    def _riff_is_cut(self) -> bool:
        """Return whether an AVI is shorter than the lengths of its outermost chunks."""
        length, end = self._file.seek(0, os.SEEK_END), 0
        while end + _AVI_CHUNK_HEADER <= length:
            self._file.seek(end)
            name, size = struct.unpack("<4sI", self._file.read(_AVI_CHUNK_HEADER))
            if name != b"RIFF":
                break
            end += _AVI_CHUNK_HEADER + size
        return end > length
