"""The tracker on the val clips: against its rivals, against whole scans, and in its alerts."""

import json
import re
import runpy
import time
import warnings
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from uavkernels.allocator import keep_freed_memory
from uavkernels.data.boxes import centre
from uavkernels.data.clips import list_clips
from uavkernels.data.video import VideoWriter
from uavkernels.models import Detector
from uavkernels.runtime.tracking.to_folder import track_to_folder
from uavkernels.runtime.tracking.tracker import SWEEP
from uavkernels.runtime.writers import TRACK_WRITERS

from .tracking import scenes

needs_clips = pytest.mark.skipif(
    not scenes.clips("val", "DRONE"), reason="set HALMSTAD_CLIPS to the folder of labelled clips"
)


@pytest.fixture(scope="module")
def detector():
    keep_freed_memory()  # As the command does.
    return Detector.load("starter", "cpu")


@pytest.fixture(scope="module")
def replay():
    for package in ("trackers", "trackeval"):
        pytest.importorskip(package, reason=f"pip install {package}")
    from .tracking import replay

    return replay


def note(benchmark, *lines):
    benchmark.extra_info["note"] = "\n".join(lines)


def drone_alerts(results):
    """Return when each track first raised an alert as a drone, by its identity."""
    alerts = {}
    for result in results:
        for event in result.events:
            if event.detection.label == "drone" and event.event != "ended":
                alerts.setdefault(event.detection.track_id, (result, event.detection))
    return alerts


@needs_clips
@pytest.mark.parametrize("condition", scenes.CONDITIONS, ids=lambda name: name.split()[0])
def test_association(benchmark, detector, replay, condition):
    from .tracking.tune_rivals import OPTIONS_FILE

    own_scenes = scenes.CONDITIONS[condition]("val")
    recordings = [replay.record(scene, detector) for scene in own_scenes]
    truths, card = [scene.truth for scene in own_scenes], detector.runner.card
    tracks = benchmark.pedantic(lambda: [list(replay.our_tracks(r, card)) for r in recordings])
    lines = [f"HOTA, {condition}: ours {replay.hota(truths, tracks):.1f}"]
    for freedom, rivals in json.loads(OPTIONS_FILE.read_text())[condition].items():
        scores = []
        for name, options in rivals.items():
            tracks = [replay.rivals_tracks(moments, name, options) for moments in recordings]
            scores.append(f"{name} {replay.hota(truths, tracks):.1f}")
        lines.append(f"  with {freedom}: {', '.join(scores)}")
    note(benchmark, *lines)


@needs_clips
def test_alerts(benchmark, detector):
    def count(*kinds):
        return [len(drone_alerts(detector.track(path))) for path in scenes.clips("val", *kinds)]

    drones, others = benchmark.pedantic(
        lambda: (count("DRONE"), count("BIRD", "AIRPLANE", "HELICOPTER"))
    )
    note(
        benchmark,
        f"{drones.count(1)} of {len(drones)} drone clips raise exactly one drone alert: {drones}",
        f"{np.count_nonzero(others)} of {len(others)} other clips raise any: {others}",
    )


def write_video(path, frames):
    writer = VideoWriter(path)
    for frame in frames:
        writer.write(frame.read(), frame.seconds)
    writer.close()
    return path


def run_as_the_command(detector, source, out, formats, report, sweep=SWEEP, **options):
    writers = [TRACK_WRITERS[name] for name in formats]
    track_to_folder(detector, list_clips(source, **options), out, writers, report, sweep=sweep)


@needs_clips
def test_six_clips(benchmark, detector, replay, tmp_path):
    scene = scenes.side_by_side(scenes.clips("val", "DRONE")[:6])
    video, runs = write_video(tmp_path / "six.mp4", scene.frames), iter(range(100))

    def run(sweep, duration=None):
        results, out = [], tmp_path / str(next(runs))
        start = time.perf_counter(), time.process_time()
        run_as_the_command(
            detector, video, out, ["jsonl", "events"], results.append, sweep, duration=duration
        )
        seconds = np.subtract((time.perf_counter(), time.process_time()), start)
        tracks = [replay.as_boxes(result.detections) for result in results]
        return seconds / len(results), tracks

    run(SWEEP, duration=1)  # It makes the plans.
    (whole, whole_tracks), (swept, swept_tracks) = run(0), benchmark.pedantic(run, (SWEEP,))
    scores = [replay.hota([scene.truth], [tracks]) for tracks in (whole_tracks, swept_tracks)]
    note(
        benchmark,
        f"six clips, every frame whole: {1 / whole[0]:.1f} frames a second, HOTA {scores[0]:.1f}",
        f"six clips, with the sweep: {1 / swept[0]:.1f} frames a second, HOTA {scores[1]:.1f}",
        f"  {whole[0] / swept[0]:.2f} times the rate, and {whole[1] / swept[1]:.2f} by CPU time",
    )


@needs_clips
def test_time_to_confirm(benchmark, detector):
    """Each of the six clips is black until its turn, so its drone appears anywhere in the sweep."""
    starts = [1 + 13 * place for place in range(6)]  # In frames.
    scene = scenes.side_by_side(scenes.clips("val", "DRONE")[:6], starts)
    results = benchmark.pedantic(lambda: list(detector.track(scene.frames, duration=5)))
    delays = [np.inf] * 6
    for result, found in drone_alerts(results).values():
        ids, boxes = scene.truth[result.frame]
        point = centre(np.array(found.box))
        for place in ids[((boxes[:, :2] < point) & (point < boxes[:, 2:])).all(1)] // 100:
            delays[place] = min(delays[place], result.seconds - starts[place] / scenes.FPS)
    note(benchmark, f"seconds from a drone's appearing to its alert: {np.round(delays, 2)}")


@needs_clips
def test_memory_of_a_stream_that_is_cut(benchmark, detector, tmp_path):
    """A clip is sent ten times at its own pace, and the connection is cut after each."""
    # The tests are not on the path, which would put the unbuilt sources there too.
    servers = SimpleNamespace(**runpy.run_path(Path(__file__).parents[1] / "tests/data/servers.py"))
    frames = scenes.single(scenes.clips("val", "DRONE")[0], count=3 * scenes.FPS).frames
    pictures = (np.asarray(frame.read()) for frame in frames)
    chunks, megabytes, seen = list(servers.encoded(pictures, "mpegts", fps=scenes.FPS)), [], []

    def visit():
        yield from servers.paced(chunks, scenes.FPS)
        status = Path("/proc/self/status").read_text()
        megabytes.append(int(re.search(r"VmRSS:\s+(\d+)", status)[1]) / 1000)

    def report(result):
        seen.append(getattr(result, "frame", None))  # The last is the error that it has gone.

    with (
        servers.serving(*(visit() for _ in range(10))) as server,
        warnings.catch_warnings(action="ignore"),
    ):
        arguments = detector, f"http://{server.place}/", tmp_path, TRACK_WRITERS, report
        benchmark.pedantic(run_as_the_command, arguments, {"reconnect": 2})
    assert seen[-2] + 1 == 10 * len(chunks)
    note(
        benchmark,
        f"a stream that is cut 9 times: {len(seen) - 1} of {10 * len(chunks)} frames tracked; "
        f"MB after each part: {np.round(megabytes)}",
    )
