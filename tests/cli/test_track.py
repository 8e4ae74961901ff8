"""`uavkernels track`, with a runner that finds painted squares."""

import json
import signal
import threading
from datetime import datetime
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from uavkernels.data import video
from uavkernels.data.sources import list_sources
from uavkernels.models import Detector

from ..data.servers import PASSWORD, encoded, paced, serving
from ..runtime.painted import FindsPaint, detector, scene

EVERYTHING = "--save", "jsonl,pictures,mot,events", "--out", "out"


@pytest.fixture(autouse=True)
def _painted(monkeypatch, tmp_path):
    monkeypatch.setattr(Detector, "load", lambda *_, **__: detector())
    monkeypatch.delenv("http_proxy", raising=False)
    monkeypatch.chdir(tmp_path)


def pictures(count, shown=None):
    """A red square flies to the right and starts again, in the first so many pictures."""
    for n in range(count):
        x = 10 + 4 * (n % 40)
        yield scene(200, 96, [(x, 60, x + 12, 72)] if shown is None or n < shown else [])


def write_video(name, count, shown=None):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_bytes(b"".join(encoded(pictures(count, shown), "mpegts", fps=10)))
    return name


def lines(name):
    return list(map(json.loads, Path("out", name).read_text().splitlines()))


def test_every_format_tells_the_same_story(run):
    status, printed = run("track", write_video("a.ts", 80, shown=15), *EVERYTHING)
    assert status == 0
    assert " s: red #1 confirmed\n" in printed.out
    assert "confirmed 1 red in 80 frames" in printed.out

    frames = lines("detections.jsonl")
    assert [line["seconds"] for line in frames] == pytest.approx(np.arange(80) / 10)
    seen = [(line["frame"], found) for line in frames for found in line["detections"]]
    assert [(frame, found["track_id"]) for frame, found in seen] == [(n, 1) for n in range(15)]
    rows = np.loadtxt("out/a.ts.tracks.txt", delimiter=",")
    expected = [[n + 1, 1, 11 + 4 * n, 61, 12, 12, 0.9, -1, -1, -1] for n in range(15)]
    np.testing.assert_allclose(rows, expected, atol=0.01)

    confirmed, ended = lines("events.jsonl")
    assert (confirmed["event"], confirmed["label"], confirmed["time"]) == ("confirmed", "red", None)
    assert confirmed["frame"] == min(frame for frame, found in seen if found["confirmed"])
    assert (ended["event"], ended["first_seen"], ended["last_seen"]) == ("ended", 0, 1.4)
    assert (ended["box"], ended["frame"] < 79) == (seen[-1][1]["box"], True)

    drawn = list(video.read_frames(Path("out/a.ts.tracks.mp4")))
    assert [frame.seconds for frame in drawn] == pytest.approx(np.arange(80) / 10)
    assert np.asarray(drawn[14].image)[66, 25:55].max(-1).min() > 60  # The trail.
    assert list_sources(Path()).paths == [Path("a.ts")]


def test_each_video_and_each_folder_of_images_is_tracked_by_itself(run):
    for name in ("in/a.ts", "in/b.ts"):
        write_video(name, 8)
    Path("in/bad.mp4").write_text("no video")
    Path("in/stills").mkdir()
    for number, pixels in enumerate(pictures(12)):
        Image.fromarray(pixels).save(f"in/stills/{number}.png")
    for _ in range(2):  # The second run replaces the first.
        status, printed = run("track", "in", "--fps", 10, *EVERYTHING)
        assert (status, "in/bad.mp4 cannot be read" in printed.err) == (1, True)
        assert [(e["source"], e["event"], e["track_id"]) for e in lines("events.jsonl")] == [
            (f"in/{name}", event, 1)
            for name in ("a.ts", "b.ts", "stills")
            for event in ("confirmed", "ended")
        ]
        assert len(lines("detections.jsonl")) == 28
        lefts = np.loadtxt("out/stills.tracks.txt", delimiter=",")[:, 2]
        np.testing.assert_allclose(lefts, 11 + 4 * np.arange(12))
        assert len(list(video.read_frames(Path("out/stills.tracks.mp4")))) == 12


def test_patterns_keep_each_others_results_and_a_damaged_image_leaves_a_gap(run):
    for number, pixels in enumerate(pictures(4)):
        for name in "ab":
            Image.fromarray(pixels).save(f"{name}{number}.png")
    Path("b1.png").write_bytes(b"")
    assert [run("track", f"{name}*.png", *EVERYTHING)[0] for name in "ab"] == [0, 1]
    assert [line["frame"] for line in lines("detections.jsonl")] == [0, 1, 2, 3, 0, 2, 3]
    assert len(list(Path("out").glob("*.tracks.*"))) == 4


def test_the_video_goes_on_after_a_break_of_hours(run):
    for number, pixels in enumerate(pictures(3)):
        Image.fromarray(pixels).save(f"{number}.png")
    assert run("track", "*.png", "--fps", 1 / 30_000, *EVERYTHING)[0] == 0
    drawn = video.read_frames(Path("out/0.png-series.tracks.mp4"))
    assert [frame.seconds for frame in drawn] == [0, 60, 120]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_leaves_every_file_whole_and_an_earlier_run_as_it_was(run, monkeypatch, number):
    usual_run = FindsPaint.run

    def run_until_the_signal(runner, pixels):
        if len(runner.shapes) == 20:
            signal.raise_signal(number)
        return usual_run(runner, pixels)

    monkeypatch.setattr(FindsPaint, "run", run_until_the_signal)
    status, printed = run("track", write_video("a.ts", 30), *EVERYTHING)
    assert (status, "confirmed 1 red" in printed.out) == (128 + number, True)
    count = len(lines("detections.jsonl"))
    assert 5 < count == len(list(video.read_frames(Path("out/a.ts.tracks.mp4")))) < 30
    assert len(np.loadtxt("out/a.ts.tracks.txt", delimiter=",")) == count
    assert [event["event"] for event in lines("events.jsonl")] == ["confirmed", "ended"]

    before = {path: path.read_bytes() for path in Path("out").iterdir()}
    status, printed = run("track", "a.ts", "--threshold", 1, *EVERYTHING)
    assert (status, "earlier results of a.ts are kept" in printed.err) == (128 + number, True)
    assert {path: path.read_bytes() for path in Path("out").iterdir()} == before


def test_a_streams_alert_is_written_at_once_and_later_runs_add_to_it(run):
    def until_the_alert(earlier):
        for chunk in paced(encoded(pictures(3000), "mpegts")):
            file = Path("out/events.jsonl")
            if file.exists() and file.read_text().count("\n") > earlier:
                was_in_time.set()
                return
            yield chunk

    was_in_time, earlier = threading.Event(), []
    with serving(until_the_alert(0), until_the_alert(2), is_locked=True) as server:
        for runs in (1, 2):
            address = f"http://admin:{PASSWORD}@{server.place}/cam"
            status, printed = run("track", address, "--reconnect", 0, *EVERYTHING)
            assert (status, "did not come back" in printed.err) == (1, True)
            assert was_in_time.is_set()
            assert lines("events.jsonl")[: len(earlier)] == earlier
            earlier = lines("events.jsonl")
            assert len(list(Path("out").glob("127.0.0.1-*-cam-*.tracks.*"))) == 2 * runs
            assert PASSWORD not in printed.out + printed.err
    assert {event["source"] for event in earlier} == {f"http://{server.place}/cam"}
    assert datetime.fromisoformat(earlier[0]["time"]).tzinfo is not None
    # Both runs count their frames and identities from the start, so only the times tell them apart.
    times = [line["time"] for line in lines("detections.jsonl")]
    assert times == sorted(times)
    assert {event["time"] for event in earlier} <= set(times)
    for file in Path("out").iterdir():
        assert PASSWORD.encode() not in bytes(file) + file.read_bytes()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--save", "csv"], "must be one of jsonl, pictures, mot, events"),
        (["--classes", "blue"], "has no class 'blue'"),
        (["b.ts"], "takes one source; put"),
        (["--sweep", -1], "sweep must be"),
        (["--threshold", 2], "threshold must be"),
    ],
)
def test_bad_options_are_refused_before_anything_is_written(run, options, message):
    assert message in run("track", write_video("a.ts", 2), "--out", "out", *options)[0]
    assert not Path("out").exists()
