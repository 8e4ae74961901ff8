"""The frames of a stream or camera: always fresh ones, and through any break."""

import math
import time
import warnings
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import av

from uavkernels.data.live_connection import MICROSECOND, TIMEOUT, Connection
from uavkernels.data.video_frames import DecodedFrame
from uavkernels.errors import DataWarning, InputError

_LONGEST_LAG = 0.3  # Seconds. A frame that has waited longer is dropped, unless it is the newest.
_FIRST_FRAME_TIMEOUT = 20.0  # Seconds. It must be a key frame, and some cameras send few.
_LEAST_STEP = 0.001  # Seconds from one frame to the next.
_FIRST_PAUSE, _LONGEST_PAUSE = 0.2, 2.0  # Seconds between tries to connect again.


class LiveSource:
    """Yields the frames of a stream or camera, when it is iterated.

    Frames are numbered as they come, so those that are dropped leave gaps. Their seconds count
    from the first frame, and go on through a break.

    Args:
        address: A URL or a camera's device.
        shown: What messages call it.
        path: The path that its frames state.
        duration: The seconds after which to stop, even during a break.
        reconnect: For how many seconds to try again after a break.

    Raises:
        InputError: It cannot be opened at first, or has not come back in time.
    """

    def __init__(
        self, address: str, shown: str, path: Path, duration: float, reconnect: float
    ) -> None:
        self._address, self._shown, self._path = address, shown, path
        self._duration, self._reconnect = duration, reconnect
        self._count, self._seconds = 0, -_LEAST_STEP  # Of the frames so far, and of the last one.
        self._last_arrival = self._end = math.inf  # By the monotonic clock.
        self._is_broken = False

    def __iter__(self) -> Iterator[DecodedFrame]:
        try:
            connection: Connection | None = Connection(self._address)
        except InputError as error:
            raise InputError(f"{self._shown} cannot be opened: {error}") from None
        while connection is not None:
            with closing(connection):
                yield from self._read(connection)
                failure = (
                    "it sends no pictures" if connection.failure is None else connection.failure
                )
            if self._last_arrival == math.inf:
                raise InputError(f"{self._shown} gave no frame that can be decoded")
            if connection.is_recording and failure:
                raise InputError(f"{self._shown} is cut off, after {self._count} frames")
            if connection.is_recording or time.monotonic() >= self._end:
                return
            connection = self._connect_again(failure or "it ended")

    def _read(self, connection: Connection) -> Iterator[DecodedFrame]:
        """Decode every packet, as frames rest on earlier ones, and yield the fresh frames."""
        origin: float | None = None  # What to add to the connection's times.
        deadline, has_ended = time.monotonic() + _FIRST_FRAME_TIMEOUT, False
        while not has_ended and (connection.is_recording or time.monotonic() < self._end):
            if (arrival := connection.take(timeout=0.1)) is not None:
                self._count += arrival.dropped
                decoded, came = _decode(connection, arrival.packet), arrival.time
            else:
                has_ended = connection.failure is not None and not connection.has_waiting
                decoded, came = _decode(connection, None) if has_ended else [], time.monotonic()
            if not decoded and came > deadline and not connection.is_recording:
                return
            for stored in decoded:
                own_seconds = float((stored.pts or 0) * MICROSECOND)
                if origin is None:
                    origin = self._begin(came) - own_seconds
                self._seconds = max(origin + own_seconds, self._seconds + _LEAST_STEP)
                self._count, self._last_arrival, deadline = self._count + 1, came, came + TIMEOUT
                is_stale = time.monotonic() - came > _LONGEST_LAG and connection.has_waiting
                if connection.is_recording or not is_stale:
                    yield DecodedFrame(
                        stored,
                        connection.screen.place(stored),
                        path=self._path,
                        number=self._count - 1,
                        seconds=round(self._seconds, 6),
                    )

    def _begin(self, now: float) -> float:
        """Return the seconds of a connection's first frame, which came at this time."""
        if not self._is_broken:
            self._end = now + self._duration
            return 0.0
        self._is_broken, gap = False, now - self._last_arrival
        _warn(f"{self._shown} is back, after {gap:.1f} seconds without a frame")
        return self._seconds + gap

    def _connect_again(self, cause: str) -> Connection | None:
        """Return a new connection, or None if the duration is over first."""
        if not self._is_broken and self._reconnect > 0:
            _warn(f"{self._shown} broke off at {self._seconds:.1f} s ({cause}); trying again")
        self._is_broken, pause = True, _FIRST_PAUSE
        while time.monotonic() - self._last_arrival < self._reconnect:
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)
            if time.monotonic() >= self._end:
                return None
            try:
                return Connection(self._address)
            except InputError as error:
                cause = str(error)
        raise InputError(f"{self._shown} broke off and did not come back: {cause}")


def _decode(connection: Connection, packet: av.Packet | None) -> list[av.VideoFrame]:
    """Return a packet's frames, or for None those that the decoder still holds."""
    try:
        return connection.codec.decode(packet)
    except av.FFmpegError:  # A stream is joined between key frames. Later packets will be whole.
        return []


def _warn(message: str) -> None:
    """Unlike `warnings.warn`, this keeps no record, by which a repeated text would be left out."""
    warnings.warn_explicit(message, DataWarning, __file__, 0)
