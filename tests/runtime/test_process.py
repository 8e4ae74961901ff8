"""`predict` and `track` as processes of their own, in which torch cannot be imported."""

import json
import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
from PIL import Image

from uavkernels.data import video
from uavkernels.runtime import Detector

from ..data.servers import encoded, grey_pictures, paced, serving
from ..helpers import ONE_THREAD, write_clip
from ..test_structure import NEED_TORCH

SCRIPT = f"""
import resource, sys
sys.modules.update(dict.fromkeys({NEED_TORCH}))
import uavkernels.runtime
from uavkernels.cli import main
if limit := int(sys.argv.pop(1)):
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
main()
"""


@pytest.fixture
def start(onnx_file, tmp_path):
    def start(source, *options, limit=0, weights=onnx_file, out="out", command="predict"):
        arguments = [limit, command, source, "--weights", weights, "--out", out, *options]
        return subprocess.Popen(
            [sys.executable, "-B", "-c", SCRIPT, *map(str, arguments)],
            cwd=tmp_path,
            env=ONE_THREAD,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
        )

    return start


def finish(process):
    errors = process.communicate(timeout=120)[1]
    assert "Traceback" not in errors
    return process.returncode, errors


def read_lines(out):
    return list(map(json.loads, (out / "detections.jsonl").read_text().splitlines()))


def pause_when(process, condition):
    while process.poll() is None and not condition():
        time.sleep(0.002)
    process.send_signal(signal.SIGSTOP)


def test_an_onnx_file_predicts_in_every_format_and_weights_say_what_they_need(
    start, onnx_file, tmp_path
):
    clip, out = write_clip(tmp_path / os.fsdecode(b"\xe9.mkv"), 3), os.fsdecode(b"\xff")
    options = "--save", "jsonl,pictures, csv,coco,yolo", "--threshold", 0
    assert finish(start(clip, *options, out=out))[0] == 0
    scores = [[d["score"] for d in line["detections"]] for line in read_lines(tmp_path / out)]
    np.testing.assert_allclose(
        scores, [r.scores for r in Detector.load(onnx_file).predict(clip, 0)]
    )
    assert len(list((tmp_path / out).glob("[!.]*"))) == 6
    status, errors = finish(start(clip, weights="starter"))
    assert (status, "Without torch, --weights must be an ONNX" in errors) == (1, True)


def test_the_folder_is_locked_and_no_signal_loses_anything(start, tmp_path):
    clip, out = write_clip(tmp_path / "a.mp4", 400), tmp_path / "out"
    log = out / "detections.jsonl"
    with start(clip, "--batch-size", 1) as job:
        try:
            pause_when(job, lambda: log.exists() and log.read_text().count("\n") >= 5)
            status, errors = finish(start(clip))
        finally:
            job.terminate()
            job.send_signal(signal.SIGCONT)
        assert finish(job)[0] == 128 + signal.SIGTERM
    assert (status, "another run is writing" in errors) == (1, True)
    assert 5 <= len(read_lines(out)) == len(list(video.read_frames(out / "a.mp4.boxes.mp4"))) < 400

    before = {path: path.read_bytes() for path in out.glob("[!.]*")}
    with start(clip, "--batch-size", 1) as job:
        pause_when(job, lambda: len(list(out.glob(".*.partial"))) >= 2)
        job.kill()
    assert {path: path.read_bytes() for path in out.glob("[!.]*")} == before
    assert finish(start(write_clip(tmp_path / "b.mp4", 1)))[0] == 0
    assert not list(out.glob(".*.partial"))


def test_an_onnx_file_tracks_a_stream_until_it_is_terminated(start, tmp_path):
    log = tmp_path / "out" / "detections.jsonl"
    with (
        serving(paced(encoded(grey_pictures(10**4), "h264"))) as server,
        start(f"rtsp://{server.place}/", "--threshold", 0, command="track") as job,
    ):
        pause_when(job, lambda: log.exists() and log.read_text().count("\n") >= 5)
        job.terminate()
        job.send_signal(signal.SIGCONT)
        assert finish(job)[0] == 128 + signal.SIGTERM
    (drawn,) = log.parent.glob("*.tracks.mp4")
    assert 5 <= len(read_lines(log.parent)) == len(list(video.read_frames(drawn)))


@pytest.mark.parametrize(
    ("name", "save", "blamed"),
    [
        ("a.png", "pictures", "a.png.boxes.jpg"),
        ("a.mp4", "pictures", "a.mp4.boxes.mp4"),
        ("a.mp4", "jsonl", "detections.jsonl"),
    ],
)
def test_a_short_write_is_an_error_and_leaves_nothing_cut_off(start, tmp_path, name, save, blamed):
    write_clip(tmp_path / "a.mp4", 40)
    Image.effect_noise((96, 64), 80).save(tmp_path / "a.png")
    status, errors = finish(start(name, "--save", save, "--threshold", 0, limit=3000))
    assert (status, f"File too large: 'out/{blamed}'" in errors) == (1, True)
    assert not [*(tmp_path / "out").glob("*.boxes.*"), *(tmp_path / "out").glob(".*.partial")]
    if save == "jsonl":
        assert read_lines(tmp_path / "out")
