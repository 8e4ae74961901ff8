"""One connection to a stream or camera, whose packets are received on a thread of their own."""

import math
import ssl
import threading
import time
from collections import deque
from fractions import Fraction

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


class Connection:
    """Receives packets as they come, so that none waits in the network while we are busy.

    Each packet's `pts` is set to its microseconds since the connection's first packet.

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

    def __init__(self, address: str) -> None:
        try:
            container = _open(address)
        except av.ExitError:
            raise InputError("it does not answer") from None
        except av.ArgumentError:  # FFmpeg's word for a format or protocol that is not allowed.
            raise InputError("it is no video of a format that can be read") from None
        except (av.FFmpegError, OSError) as error:
            raise InputError(error.strerror) from None
        stream = next(iter(container.streams.video), None)
        if stream is None or stream.codec_context is None:
            container.close()
            raise InputError("it holds no video that can be decoded")
        self.codec, self.screen = stream.codec_context, Screen(stream)
        self.is_recording = (container.size or 0) > 0
        self.failure: str | None = None
        self._waiting: deque[av.Packet] = deque()
        self._dropped, self._is_closed = 0, False
        self._changed = threading.Condition()
        self._thread = threading.Thread(target=self._run, args=(container, stream), daemon=True)
        self._thread.start()

    def take(self, timeout: float) -> tuple[int, list[av.Packet]] | None:
        """Take the packets that have come, or of a recording the next one.

        Args:
            timeout: The seconds to wait if there are none.

        Returns:
            How many packets were dropped before these, and the packets. None is the end.
        """
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self.failure is not None, timeout)
            if not self._waiting:
                return (0, []) if self.failure is None else None
            count = 1 if self.is_recording else len(self._waiting)
            dropped, self._dropped = self._dropped, 0
            self._changed.notify_all()
            return dropped, [self._waiting.popleft() for _ in range(count)]

    def close(self) -> None:
        """Hang up. On a silent line, the thread ends by itself within the timeout."""
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
        self._thread.join(0.5)

    def _run(self, container: av.container.InputContainer, stream: av.VideoStream) -> None:
        failure = "it cannot be read"
        try:
            with container:
                self._receive(container, stream)
            failure = ""
        except av.ExitError:
            failure = f"it was silent for {TIMEOUT:g} seconds"
        except (av.FFmpegError, OSError) as error:
            failure = error.strerror or failure
        finally:
            with self._changed:
                self.failure = failure
                self._changed.notify_all()

    def _receive(self, container: av.container.InputContainer, stream: av.VideoStream) -> None:
        # A series of JPEG pictures has no times, and FFmpeg would make up 25 a second.
        has_stamps = self.is_recording or container.format.name != "mpjpeg"
        clock, tick = _PacketClock(), float(stream.time_base or 0)
        for packet in container.demux(stream):
            if packet.size == 0:
                continue
            stamp = packet.pts * tick if has_stamps and packet.pts is not None else None
            packet.pts = packet.dts = round(clock.place(stamp) / MICROSECOND)
            with self._changed:
                if self.is_recording:
                    self._changed.wait_for(lambda: not self._waiting or self._is_closed)
                if self._is_closed:
                    return
                if self._is_far_behind(packet):
                    self._dropped += len(self._waiting)
                    self._waiting.clear()
                self._waiting.append(packet)
                self._changed.notify_all()

    def _is_far_behind(self, newest: av.Packet) -> bool:
        if not self._waiting:
            return False
        backlog = ((newest.pts or 0) - (self._waiting[0].pts or 0)) * MICROSECOND
        can_skip = newest.is_keyframe and backlog > _LONGEST_BACKLOG
        return can_skip or len(self._waiting) >= _MOST_WAITING


class _PacketClock:
    """Times packets by their stamps, and by their arrival where stamps are missing or jump."""

    def __init__(self) -> None:
        self._stamp: float | None = None
        self._arrival: float | None = None
        self._seconds = 0.0

    def place(self, stamp: float | None) -> float:
        """Return the seconds since the first packet, of a packet that has just arrived."""
        now = time.monotonic()
        step = 0.0 if self._arrival is None else now - self._arrival
        stated = math.inf if stamp is None or self._stamp is None else stamp - self._stamp
        # A stamp may lie before the last, as frames are not sent in the order of showing.
        if -_LONGEST_JUMP < stated < step + _LONGEST_JUMP:
            step = stated
        self._stamp, self._arrival, self._seconds = stamp, now, self._seconds + step
        return self._seconds
