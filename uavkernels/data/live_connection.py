"""One connection to a stream or camera, whose packets are received on a thread of their own."""

import math
import ssl
import threading
import time
from collections import deque
from fractions import Fraction
from typing import NamedTuple

import av

from uavkernels.data.video import FORMATS
from uavkernels.data.video_frames import Screen
from uavkernels.errors import InputError

TIMEOUT = 5.0  # Seconds of silence after which a connection counts as broken.
MICROSECOND = Fraction(1, 1_000_000)
_LONGEST_BACKLOG = 1.0  # Seconds. Beyond it, the packets before a key frame are dropped undecoded.
_MOST_WAITING = 1000  # Packets, which bounds the memory of a stream that has few key frames.
_LONGEST_JUMP = 2.0  # Seconds by which a stamp may run ahead of the time that has passed.

# A stream may open nothing but its own address: no file, and no playlist of other addresses.
_HTTP = {"format_whitelist": f"{FORMATS},mpjpeg", "protocol_whitelist": "http,https,tcp,tls"}
# Over UDP, the packets that are lost while we are busy would smear the picture.
_RTSP = {"format_whitelist": "rtsp", "protocol_whitelist": "tcp,tls,rtp", "rtsp_transport": "tcp"}
_RTSP |= {"allowed_media_types": "video"}
SCHEMES = {"rtsp": _RTSP, "rtsps": _RTSP, "http": _HTTP, "https": _HTTP}


def _open(address: str) -> av.container.InputContainer:
    scheme, is_url, rest = address.partition("://")
    if not is_url:
        return av.open(address, "r", format="v4l2", timeout=TIMEOUT)
    options = SCHEMES[scheme.lower()] | {"analyzeduration": "500000", "tls_verify": "1"}
    if (authorities := ssl.get_default_verify_paths().cafile) is not None:
        options["ca_file"] = authorities
    return av.open(
        f"{scheme.lower()}://{rest}",
        "r",
        container_options=options,
        metadata_errors="replace",
        timeout=(2 * TIMEOUT, TIMEOUT),
    )


class Arrival(NamedTuple):
    """Holds a packet of the video.

    Attributes:
        packet: Its `pts` is in microseconds since the connection's first packet.
        time: When it came, by the monotonic clock.
        dropped: How many packets just before it were dropped undecoded.
    """

    packet: av.Packet
    time: float
    dropped: int


class Connection:
    """Receives packets as they come, so that none waits in the network while we are busy.

    It is opened on that thread too, as a signal that comes during a call of FFmpeg's would be lost.

    Args:
        address: A URL of one of the `SCHEMES`, or a camera's device.

    Raises:
        InputError: It cannot be opened. The message has only the cause, and never the address.

    Attributes:
        codec: Decodes the packets.
        screen: Places the decoded frames.
        is_recording: Whether the server states a length. Then it is a file, which can wait for
            us, and no packet is dropped.
        failure: Once no more packets will come, why; it is "" if the stream simply ended.
    """

    codec: av.VideoCodecContext
    screen: Screen

    def __init__(self, address: str) -> None:
        self.is_recording = self._is_open = self._is_closed = False
        self.failure: str | None = None
        self._waiting: deque[Arrival] = deque()
        self._changed = threading.Condition()
        self._thread = threading.Thread(target=self._run, args=(address,), daemon=True)
        self._thread.start()
        try:
            with self._changed:
                self._changed.wait_for(lambda: self._is_open or self.failure is not None)
        except BaseException:
            self.close()
            raise
        if not self._is_open:
            raise InputError(self.failure)

    @property
    def has_waiting(self) -> bool:
        """Return whether a packet has come that is yet to be taken."""
        return bool(self._waiting)

    def take(self, timeout: float) -> Arrival | None:
        """Return the next packet, or None if none comes within these seconds."""
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self.failure is not None, timeout)
            self._changed.notify_all()
            return self._waiting.popleft() if self._waiting else None

    def close(self) -> None:
        """Hang up. On a silent line, the thread ends by itself within the timeout."""
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
        self._thread.join(0.5)

    def _run(self, address: str) -> None:
        failure = "it cannot be read"
        try:
            with _open(address) as container:
                stream = next(iter(container.streams.video), None)
                if stream is None or stream.codec_context is None:
                    failure = "it holds no video that can be decoded"
                    return
                self._receive(container, stream)
            failure = ""
        except av.ExitError:
            failure = "it does not answer"
        except av.ArgumentError:  # FFmpeg's word for a format or protocol that is not allowed.
            failure = "it is no video of a format that can be read"
        except (av.FFmpegError, OSError) as error:
            failure = error.strerror or failure
        finally:
            with self._changed:
                self.failure = failure
                self._changed.notify_all()

    def _receive(self, container: av.container.InputContainer, stream: av.VideoStream) -> None:
        with self._changed:
            self.codec, self.screen = stream.codec_context, Screen(stream)
            self.is_recording, self._is_open = (container.size or 0) > 0, True
            self._changed.notify_all()
        # A series of JPEG pictures has no times, and FFmpeg would make up 25 a second.
        has_stamps = self.is_recording or container.format.name != "mpjpeg"
        clock, tick = _PacketClock(self.is_recording), float(stream.time_base or 0)
        for packet in container.demux():  # Sound too, or we could not hang up on sound alone.
            if self._is_closed:
                return
            if packet.size > 0 and packet.stream is stream:
                stamp = packet.pts * tick if has_stamps and packet.pts is not None else None
                packet.pts = packet.dts = round(clock.place(stamp) / MICROSECOND)
                self._add(packet)

    def _add(self, packet: av.Packet) -> None:
        with self._changed:
            if self.is_recording:
                self._changed.wait_for(lambda: not self._waiting or self._is_closed)
            now, dropped = time.monotonic(), 0
            is_behind = bool(self._waiting) and now - self._waiting[0].time > _LONGEST_BACKLOG
            if (is_behind and packet.is_keyframe) or len(self._waiting) >= _MOST_WAITING:
                dropped = sum(1 + arrival.dropped for arrival in self._waiting)
                self._waiting.clear()
            self._waiting.append(Arrival(packet, now, dropped))
            self._changed.notify_all()


class _PacketClock:
    """Times packets by their stamps, and by their arrival where stamps are missing or jump."""

    def __init__(self, is_recording: bool) -> None:
        self._longest_jump = math.inf if is_recording else _LONGEST_JUMP
        self._stamp: float | None = None
        self._arrival: float | None = None
        self._seconds = 0.0

    def place(self, stamp: float | None) -> float:
        """Return the seconds since the first packet, of a packet that has just arrived."""
        now = time.monotonic()
        step = 0.0 if self._arrival is None else now - self._arrival
        stated = math.inf if stamp is None or self._stamp is None else stamp - self._stamp
        # A stamp may lie before the last, as frames are not sent in the order of showing.
        if -_LONGEST_JUMP < stated < step + self._longest_jump:
            step = stated
        self._stamp, self._arrival, self._seconds = stamp, now, self._seconds + step
        return self._seconds
