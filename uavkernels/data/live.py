"""The frames of a stream or camera: always fresh ones, and through any break."""

import math
import time
import warnings
from collections import deque
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path

import av

from uavkernels.data.live_connection import MICROSECOND, Connection
from uavkernels.data.video_frames import DecodedFrame
from uavkernels.errors import DataWarning, InputError

_LONGEST_LAG = 0.1  # Seconds. A frame that is so much older than the newest one is dropped.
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
            if self._last_arrival == math.inf:
                raise InputError(f"{self._shown} gave no frame that can be decoded")
            if connection.is_recording and connection.failure:
                raise InputError(f"{self._shown} is cut off, after {self._count} frames")
            if connection.is_recording or time.monotonic() >= self._end:
                return
            connection = self._connect_again(connection.failure or "it ended")

    def _read(self, connection: Connection) -> Iterator[DecodedFrame]:
        """Decode all that has come, as frames rest on earlier ones, and yield the fresh frames."""
        fresh: deque[DecodedFrame] = deque()
        origin: float | None = None  # What to add to the connection's times.
        has_ended = False
        while fresh or not has_ended:
            if not connection.is_recording and time.monotonic() >= self._end:
                return
            packets: list[av.Packet | None] = []
            if (taken := connection.take(timeout=0 if fresh else 0.1)) is not None:
                self._count += taken[0]
                packets += taken[1]
            elif not has_ended:
                has_ended, packets = True, [None]  # It flushes the decoder.
            for stored in _decode(connection, packets):
                own_seconds = float((stored.pts or 0) * MICROSECOND)
                if origin is None:
                    origin = self._begin() - own_seconds
                self._seconds = max(origin + own_seconds, self._seconds + _LEAST_STEP)
                fresh.append(
                    DecodedFrame(
                        stored,
                        connection.screen.place(stored),
                        path=self._path,
                        number=self._count,
                        seconds=round(self._seconds, 6),
                    )
                )
                self._count, self._last_arrival = self._count + 1, time.monotonic()
                while not connection.is_recording and self._is_stale(fresh[0]):
                    fresh.popleft()
            if fresh:
                yield fresh.popleft()

    def _is_stale(self, frame: DecodedFrame) -> bool:
        return self._seconds - frame.seconds > _LONGEST_LAG

    def _begin(self) -> float:
        """Return the seconds of a connection's first frame, which has just been decoded."""
        now = time.monotonic()
        if not self._is_broken:
            self._end = now + self._duration
            return 0.0
        self._is_broken, gap = False, now - self._last_arrival
        message = f"{self._shown} is back, after {gap:.1f} seconds without a frame"
        warnings.warn(message, DataWarning, stacklevel=2)
        return self._seconds + gap

    def _connect_again(self, cause: str) -> Connection | None:
        """Return a new connection, or None if the duration is over first."""
        if not self._is_broken and self._reconnect > 0:
            message = f"{self._shown} broke off at {self._seconds:.1f} s ({cause}); trying again"
            warnings.warn(message, DataWarning, stacklevel=2)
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


def _decode(connection: Connection, packets: list[av.Packet | None]) -> Iterator[av.VideoFrame]:
    for packet in packets:
        # A stream is joined between key frames, and may lose packets. Later ones will be whole.
        with suppress(av.FFmpegError):
            yield from connection.codec.decode(packet)
