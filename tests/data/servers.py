"""Small servers on the loopback address, which stand in for cameras."""

import base64
import re
import socketserver
import struct
import threading
import time
from contextlib import contextmanager, suppress
from fractions import Fraction
from types import SimpleNamespace

import av
import numpy as np

FPS = 50
PASSWORD = "hunter2"


def grey_pictures(count, start=0):
    """Picture n is a grey of 2n, which starts again at 200."""
    return (np.full((48, 64, 3), 2 * n % 200, np.uint8) for n in range(start, start + count))


def encoded(pictures, format_name, codec="h264", fps=FPS):
    """Yields the bytes of each picture, as a stream of that format has them."""
    written = bytearray()
    sink = SimpleNamespace(write=lambda data: written.extend(data) or len(data))
    with av.open(sink, "w", format_name, {"flush_packets": "1"}) as container:
        options = {"tune": "zerolatency", "preset": "ultrafast", "g": "10", "threads": "1"}
        stream = container.add_stream(codec, fps, options if codec == "h264" else {})
        stream.pix_fmt = "yuv420p" if codec == "h264" else "yuvj420p"
        for number, pixels in enumerate(pictures):
            if number == 0:
                stream.height, stream.width = pixels.shape[:2]
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
            frame.pts, frame.time_base = number, Fraction(1, fps)
            container.mux(stream.encode(frame))
            yield bytes(written)
            written.clear()


def paced(chunks, fps=FPS):
    start = time.monotonic()
    for number, chunk in enumerate(chunks):
        time.sleep(max(0, start + number / fps - time.monotonic()))
        yield chunk


class _Handler(socketserver.StreamRequestHandler):
    def handle(self):
        with suppress(OSError):  # The client hung up.
            while request := b"".join(iter(self.next_line, b"")).decode():
                self.server.requests.append(request)
                secret = base64.b64encode(f"admin:{PASSWORD}".encode()).decode()
                is_allowed = not self.server.is_locked or f"Basic {secret}" in request
                answer = self.answer_rtsp if " RTSP/1.0" in request else self.answer_http
                if answer(request, is_allowed) == "hang up":
                    return

    def next_line(self):
        line = self.rfile.readline()
        return line if line.strip() else b""

    def answer_http(self, _, is_allowed):
        if not is_allowed:
            self.wfile.write(b'HTTP/1.0 401 No\r\nWWW-Authenticate: Basic realm="x"\r\n\r\n')
        elif (chunks := next(self.server.visits, None)) is None:
            self.wfile.write(b"HTTP/1.0 503 Away\r\n\r\n")
        else:
            self.wfile.write(f"HTTP/1.0 200 OK\r\n{self.server.headers}\r\n".encode())
            for chunk in chunks:
                self.wfile.write(chunk)
        return "hang up"

    def answer_rtsp(self, request, is_allowed):
        method, status, headers, body = request.split()[0], "200 OK", "Session: 1\r\n", ""
        if not is_allowed:
            status, headers = "401 Unauthorized", 'WWW-Authenticate: Basic realm="x"\r\n'
        elif method == "DESCRIBE":
            body = "v=0\r\nm=video 0 RTP/AVP 96\r\na=rtpmap:96 H264/90000\r\na=control:a\r\n"
            headers = f"Content-Type: application/sdp\r\nContent-Length: {len(body)}\r\n"
        elif method == "SETUP":
            headers += "Transport: RTP/AVP/TCP;unicast;interleaved=0-1\r\n"
        number = re.search(r"CSeq: (\d+)", request)[1]
        self.wfile.write(f"RTSP/1.0 {status}\r\nCSeq: {number}\r\n{headers}\r\n{body}".encode())
        if method == "PLAY" and is_allowed:
            self.send_rtp(next(self.server.visits, ()))
            return "hang up"
        return None

    def send_rtp(self, chunks):
        """Each chunk is a frame of raw H.264, and each of its units gets a packet."""
        count = 0
        for number, chunk in enumerate(chunks):
            units = re.split(b"\0?\0\0\1", chunk)[1:]
            for place, unit in enumerate(units, 1):
                kind, count = 96 | 128 * (place == len(units)), count + 1
                packet = struct.pack("!BBHII", 128, kind, count, number * 90_000 // FPS, 1) + unit
                self.wfile.write(struct.pack("!cBH", b"$", 0, len(packet)) + packet)


@contextmanager
def serving(*visits, is_locked=False, headers="", tls=None):
    """Speaks HTTP and RTSP. Each connection gets the chunks of the next visit, and is then cut."""
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), _Handler) as server:
        if tls is not None:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        server.daemon_threads = True
        server.visits, server.requests = iter(visits), []
        server.is_locked, server.headers = is_locked, headers
        server.place = f"127.0.0.1:{server.server_address[1]}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
