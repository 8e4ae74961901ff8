import itertools
import shutil
import signal
import ssl
import subprocess
import threading
import time
import traceback
import warnings

import av
import numpy as np
import pytest

from uavkernels.data import live, live_connection
from uavkernels.data.addresses import without_secrets
from uavkernels.data.clips import list_clips
from uavkernels.data.sources import read_frames
from uavkernels.errors import DataWarning, InputError

from ..helpers import write_clip
from .servers import FPS, PASSWORD, encoded, grey_pictures, paced, serving

KINDS = {
    "rtsp": ("rtsp", "h264", "h264"),
    "mpegts": ("http", "mpegts", "h264"),
    "mjpeg": ("http", "mpjpeg", "mjpeg"),
}


@pytest.fixture(autouse=True)
def _no_proxy(monkeypatch):
    monkeypatch.delenv("http_proxy", raising=False)


def frames_of(address, **options):
    (clip,) = list_clips(address, **options)
    return clip.frames


def shade(frame):
    return frame.pixels((0, 0, 2, 2)).mean()


def read_until_it_fails(address, **options):
    frames = []
    with pytest.raises(InputError) as raised:
        frames.extend(frames_of(address, **options))
    return frames, "".join(traceback.format_exception(raised.value))


@pytest.mark.parametrize("kind", KINDS)
def test_a_stream_that_is_cut_goes_on_and_never_shows_its_password(kind):
    scheme, *form = KINDS[kind]
    visits = [paced(encoded(grey_pictures(20, start), *form)) for start in (0, 50)]
    frames = []
    with (
        serving(*visits, is_locked=True) as server,
        warnings.catch_warnings(record=True, action="always") as notices,
    ):
        for frame in frames_of(f"{scheme}://admin:{PASSWORD}@{server.place}/a", reconnect=30):
            frames.append(frame)
            if shade(frame) > 95:
                break
    assert shade(frames[0]) < 45
    assert (np.diff([[frame.seconds, frame.number] for frame in frames], axis=0) > 0).all()
    assert frames[-1].seconds - frames[-2].seconds >= 0.2  # The break counts.
    broke, back = (str(notice.message) for notice in notices)
    assert broke.startswith(f"{scheme}://{server.place}/a broke off at")
    assert back.startswith(f"{scheme}://{server.place}/a is back")
    assert PASSWORD not in str(frames[0].path)


@pytest.mark.parametrize("scheme", ["rtsp", "http"])
def test_a_wrong_password_is_refused_at_once_and_not_shown(scheme):
    with serving(is_locked=True) as server:
        secret = PASSWORD.upper()
        _, error = read_until_it_fails(f"{scheme}://admin:{secret}@{server.place}/a?pwd={secret}")
    assert f"{scheme}://{server.place}/a cannot be opened" in error
    assert "401" in error
    assert secret not in error


@pytest.mark.parametrize(
    ("address", "shown"),
    [
        ("rtsp://cam.invalid:554/live", "rtsp://cam.invalid:554/live"),
        ("rtsp://me:p@s/s#w?d@cam.invalid/live", "rtsp://cam.invalid/live"),
        ("http://cam.invalid/v?channel=2&p=123#x", "http://cam.invalid/v?channel=2"),
        ("rtsp://cam.invalid/user=me&psw=abc&x=1", "rtsp://cam.invalid/user=***"),
        ("http://cam.invalid/v?pwd=abc@def", "http://***"),
        ("http://cam.invalid/v?YWJjZA==", "http://cam.invalid/v"),
    ],
)
def test_what_is_shown_of_an_address(address, shown):
    assert without_secrets(address) == shown


def test_other_schemes_and_predict_refuse_an_address_without_showing_its_password():
    with serving() as server:
        rest = f"://admin:{PASSWORD}@{server.place}/a"
        for scheme in ("ftp", "file", "concat"):
            with pytest.raises(InputError, match=f"^{scheme}://{server.place}/a cannot be read"):
                list_clips(scheme + rest)
        with pytest.raises(InputError, match=f"^http://{server.place}/a is an address"):
            next(read_frames("http" + rest))
        for mistyped in (
            f"rtsp{rest[1:]}",
            f" rtsp{rest}",
            rest[3:],
            f"rtsp{rest}".replace("@", "/@"),
        ):
            with pytest.raises(InputError) as raised:
                list_clips(mistyped)
            assert PASSWORD not in str(raised.value)
    assert server.requests == []


def test_a_stream_cannot_point_to_another_source(tmp_path):
    with serving() as other:
        clip = write_clip(tmp_path / "a.ts", 3)
        playlists = [
            f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nhttp://{other.place}/a.ts\n",
            f"ffconcat version 1.0\nfile {clip}\n",
        ]
        for playlist in playlists:
            with serving([playlist.encode()]) as server:
                frames, error = read_until_it_fails(f"http://{server.place}/a.m3u8")
            assert (frames, "cannot be opened" in error) == ([], True)
    assert other.requests == []


@pytest.mark.parametrize("backlog", [100, 0], ids=["decoded", "skipped"])
def test_a_slow_reader_gets_the_newest_frames_with_their_own_numbers_and_times(
    backlog, monkeypatch
):
    monkeypatch.setattr(live_connection, "_LONGEST_BACKLOG", backlog)
    count = 100
    chunks, has_begun = encoded(grey_pictures(50 + count), "mpegts"), threading.Event()

    def visit():
        yield from itertools.islice(chunks, 50)
        has_begun.wait(30)
        yield from chunks

    with serving(visit()) as server:
        before = set(threading.enumerate())
        frames = iter(frames_of(f"http://{server.place}/", reconnect=0))
        first = next(frames)
        has_begun.set()
        for thread in set(threading.enumerate()) - before:
            thread.join(30)  # All has been sent and received.
        time.sleep(0.35)
        rest = []
        with pytest.raises(InputError, match="did not come back"):
            rest.extend(frames)
    assert len(rest) == 1
    assert rest[-1].number == 50 + count - 1
    assert rest[-1].seconds == pytest.approx((rest[-1].number - first.number) / FPS, abs=0.001)
    assert shade(rest[-1]) == pytest.approx(2 * rest[-1].number % 200, abs=3)


def test_a_reader_that_keeps_up_loses_nothing_of_a_burst(monkeypatch):
    monkeypatch.setattr(live, "_LONGEST_LAG", 30)
    with serving([b"".join(encoded(grey_pictures(60), "mpegts"))]) as server:
        frames, _ = read_until_it_fails(f"http://{server.place}/", reconnect=0)
    assert [frame.number for frame in frames] == list(range(60))


def test_a_signal_is_heeded_while_a_camera_does_not_answer():
    def interrupt_and_stay_mute():
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        is_over.wait(30)
        yield b""

    is_over = threading.Event()
    with serving(interrupt_and_stay_mute()) as server, pytest.raises(KeyboardInterrupt):
        list(frames_of(f"http://{server.place}/"))
    is_over.set()


def test_a_stream_that_goes_on_without_pictures_counts_as_broken(monkeypatch):
    monkeypatch.setattr(live, "TIMEOUT", 0.2)
    filler = paced(itertools.repeat(b"\x47\x1f\xff\x10" + bytes(184), 1500))
    with serving(itertools.chain(encoded(grey_pictures(40), "mpegts"), filler)) as server:
        assert "sends no pictures" in read_until_it_fails(f"http://{server.place}/", reconnect=0)[1]


def test_a_silent_stream_counts_as_broken_and_the_duration_ends_a_break(monkeypatch):
    monkeypatch.setattr(live_connection, "TIMEOUT", 0.5)
    is_over = threading.Event()

    def visit():
        yield b"".join(encoded(grey_pictures(40), "mpegts"))
        is_over.wait(30)

    with serving(visit()) as server, pytest.warns(DataWarning, match="broke off"):
        assert list(frames_of(f"http://{server.place}/", duration=1.5))
    is_over.set()


@pytest.mark.parametrize("share", [1, 0.6])
def test_a_file_on_a_server_is_read_whole_and_once(tmp_path, share):
    content = write_clip(tmp_path / "a.mp4", 40).read_bytes()
    sent, headers = content[: int(share * len(content))], f"Content-Length: {len(content)}\r\n"
    with serving([sent], headers=headers) as server:
        address = f"http://{server.place}/a.mp4"
        if share < 1:
            frames, error = read_until_it_fails(address)
            assert (len(frames) > 10, "is cut off" in error) == (True, True)
            return
        seconds = [time.sleep(0.002) or frame.seconds for frame in frames_of(address)]
    assert seconds == pytest.approx(np.arange(40) / 25, abs=0.001)


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")
def test_a_certificate_must_be_trusted(tmp_path, monkeypatch):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    make += " -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*make.split(), "-keyout", key, "-out", certificate], check=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    with serving(encoded(grey_pictures(40), "mpegts"), tls=tls) as server:
        address = f"https://{server.place}/"
        assert "cannot be opened" in read_until_it_fails(address, reconnect=0)[1]
        assert server.requests == []
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        assert read_until_it_fails(address, reconnect=0)[0]


@pytest.mark.parametrize("source", [7, "7", "/dev/video7"])
def test_a_camera_is_opened_as_a_device(source, tmp_path, monkeypatch):
    clip, opened, usual_open = write_clip(tmp_path / "a.mkv", 3), [], av.open

    def open_a_file_instead(name, _, format, **__):
        opened.append((name, format))
        return usual_open(clip)

    monkeypatch.setattr(av, "open", open_a_file_instead)
    assert len(list(frames_of(source))) == 3
    assert opened == [("/dev/video7", "v4l2")]
    assert av.format.ContainerFormat("v4l2").is_input
