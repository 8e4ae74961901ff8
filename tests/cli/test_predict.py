import csv
import json
import shutil
import weakref

import numpy as np
import pytest
from PIL import Image

from uavkernels.data import video
from uavkernels.data.video_frames import DecodedFrame
from uavkernels.models import Detector, InferenceSettings, create_model
from uavkernels.models.deploy.plan import runner
from uavkernels.models.deploy.torch_runner import TorchRunner

from ..helpers import TINY_MODEL, write_clip


def read_lines(folder):
    return [json.loads(line) for line in (folder / "detections.jsonl").read_text().splitlines()]


def test_predict_writes_detections_and_pictures(run, dataset, weights, tmp_path):
    source = dataset / "val" / "0001.jpg"
    assert run("predict", source, "--weights", weights, "--out", tmp_path / "out")[0] == 0
    (line,) = read_lines(tmp_path / "out")
    assert [line[key] for key in ("source", "frame", "width", "height")] == [
        str(source),
        0,
        128,
        96,
    ]
    x0, y0, x1, y1 = line["detections"][0]["box"]
    assert 0 <= x0 < x1 <= 128
    assert 0 <= y0 < y1 <= 96
    picture = Image.open(tmp_path / "out" / "0001.jpg.boxes.jpg")
    assert np.abs(np.asarray(picture, float) - Image.open(source)).max() > 100


def test_a_folder_gets_a_plan_and_one_photo_does_not(run, dataset, weights, tmp_path, monkeypatch):
    attempts = []
    monkeypatch.setattr(runner, "try_to_plan", lambda _, size, sibling: attempts.append(size))
    for count, source in enumerate([dataset / "val" / "0001.jpg", dataset / "val"]):
        assert run("predict", source, "--weights", weights, "--out", tmp_path / "out")[0] == 0
        assert len(attempts) == count


def test_the_scale_and_the_tile_reach_the_network(run, tmp_path, monkeypatch):
    model = create_model("hsf-detr-nano", num_classes=1, local=True, **TINY_MODEL)
    Detector(model, ["car"], InferenceSettings(object_side=None)).save(tmp_path / "w")
    Image.new("RGB", (128, 96)).save(tmp_path / "a.png")
    shapes, original = [], TorchRunner.run
    monkeypatch.setattr(TorchRunner, "run", lambda *a: shapes.append(a[1].shape) or original(*a))
    command = "predict", tmp_path / "a.png", "--weights", tmp_path / "w", "--out", tmp_path / "out"
    for options in [("--scale", 3), ("--tile", 96), ("--scale", 0.5, "--tile", 64)]:
        assert run(*command, *options)[0] == 0
    assert shapes == [(1, 288, 384, 3), (2, 96, 96, 3), (1, 64, 64, 3)]
    assert run(*command, "--scale", 9)[0] != 0


def test_predicting_into_the_source_folder_loses_nothing(run, dataset, weights):
    folder = dataset / "val"
    Image.open(folder / "0000.jpg").save(folder / "0000.png")
    shutil.copytree(dataset / "train", folder / "sub")
    inputs = {path: path.read_bytes() for path in folder.rglob("*.*")}
    for _ in range(2):
        assert run("predict", folder, "--weights", weights, "--out", folder)[0] == 0
        assert len(read_lines(folder)) == len(list(folder.rglob("*.boxes.jpg"))) == len(inputs)
    assert all(path.read_bytes() == content for path, content in inputs.items())


def test_an_unreadable_file_is_reported_and_the_rest_go_on(run, dataset, weights, tmp_path):
    (dataset / "val" / "0000.jpg").write_text("no image")
    status, printed = run("predict", dataset / "val", "--weights", weights, "--out", tmp_path)
    assert (status, len(read_lines(tmp_path))) == (1, 1)
    assert "0000.jpg is not a JPEG" in printed.err


def test_a_refused_prediction_keeps_the_earlier_results(run, dataset, weights, tmp_path):
    arguments = ["predict", dataset / "val", "--weights", weights, "--out", tmp_path]
    run(*arguments)
    assert "threshold" in run(*arguments, "--threshold", 50)[0]
    assert len(read_lines(tmp_path)) == 2


def test_a_pattern_keeps_files_of_one_name_apart(run, dataset, weights, tmp_path):
    out = tmp_path / "out"
    assert run("predict", dataset / "*" / "0001.*", "--weights", weights, "--out", out)[0] == 0
    pictures = sorted(str(path.relative_to(out)) for path in out.rglob("*.jpg"))
    assert pictures == ["train/0001.jpg.boxes.jpg", "val/0001.jpg.boxes.jpg"]


@pytest.mark.parametrize("link", ["symlink_to", "hardlink_to"])
def test_an_input_is_not_overwritten_through_a_link(run, dataset, weights, tmp_path, link):
    source = dataset / "val" / "0000.jpg"
    before = source.read_bytes()
    getattr(tmp_path / "0000.jpg.boxes.jpg", link)(source)
    status, _ = run("predict", source, "--weights", weights, "--out", tmp_path)
    assert source.read_bytes() == before
    assert status == 0 if link == "hardlink_to" else "would replace the input" in status


def test_a_name_too_long_for_its_picture_costs_only_that(run, dataset, weights, tmp_path):
    (dataset / "val" / "0000.jpg").rename(dataset / "val" / f"{'0' * 250}.jpg")
    status, printed = run("predict", dataset / "val", "--weights", weights, "--out", tmp_path)
    assert (status, len(read_lines(tmp_path)), len(list(tmp_path.glob("*.jpg")))) == (1, 2, 1)
    assert "gets no picture" in printed.err


def test_a_video_gives_a_line_for_each_frame_and_two_videos(run, weights, tmp_path):
    clip, out = write_clip(tmp_path / "clip.mkv", 5), tmp_path / "out"
    assert run("predict", clip, "--weights", weights, "--out", out, "--heatmap")[0] == 0
    assert [line["frame"] for line in read_lines(out)] == list(range(5))
    for kind in ("boxes", "heatmap"):
        frames = list(video.read_frames(out / f"clip.mkv.{kind}.mp4"))
        assert [image.size for image, *_ in frames] == [(96, 64)] * 5


def test_a_cut_off_video_keeps_its_frames_and_the_next_file_goes_on(run, weights, tmp_path):
    clip, out = write_clip(tmp_path / "a.mp4", 30), tmp_path / "out"
    clip.write_bytes(clip.read_bytes()[: clip.stat().st_size // 2])
    write_clip(tmp_path / "b.mp4", 2)
    status, printed = run("predict", tmp_path, "--weights", weights, "--out", out)
    kept = [line for line in read_lines(out) if line["source"] == str(clip)]
    assert (status, len(read_lines(out)) - len(kept)) == (1, 2)
    assert f"a.mp4 is cut off: it ends early, after {len(kept)} frames" in printed.err
    assert len(list(video.read_frames(out / "a.mp4.boxes.mp4"))) == len(kept) > 5


def test_a_long_video_holds_only_a_batch_of_frames(weights, tmp_path, monkeypatch):
    frames, to_image = [], DecodedFrame.read

    def watched(frame):
        frames.append(weakref.ref(image := to_image(frame)))
        return image

    monkeypatch.setattr(DecodedFrame, "read", watched)
    results = Detector.load(weights, batch_size=4).stream(write_clip(tmp_path / "a.mp4", 60))
    held = [sum(frame() is not None for frame in frames) for _ in results]
    assert (len(held), max(held) <= 2 * 4) == (60, True)


def test_a_submission_has_the_weak_detections_too(run, dataset, weights, tmp_path):
    detector = Detector.load(weights)
    Detector(detector.model, ["car", "truck", "bus"], detector.inference).save(weights)
    arguments = ["--weights", weights, "--out", tmp_path, "--threshold", 0.99]
    assert run("predict", dataset / "val", *arguments, "--submission", "visdrone")[0] == 0
    assert [line["detections"] for line in read_lines(tmp_path)] == [[], []]
    assert (tmp_path / "visdrone-submission" / "0001.txt").read_text().endswith(",-1,-1\n")


def test_with_no_weights_the_starter_predicts(run, tmp_path):
    Image.new("RGB", (320, 256), (150, 180, 220)).save(tmp_path / "sky.png")
    status, printed = run("predict", tmp_path / "sky.png", "--out", tmp_path / "out")
    assert (status, "found nothing in 1 of 1 images" in printed.out) == (0, True)
    assert Detector.load().class_names == ["drone", "bird", "aircraft"]


def test_a_photo_turned_by_its_exif_tag_gives_the_upright_boxes(run, dataset, weights, tmp_path):
    upright, exif = Image.open(dataset / "val" / "0000.jpg"), Image.Exif()
    exif[0x0112] = 6
    upright.save(tmp_path / "a.png")
    upright.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "b.png", exif=exif)
    run("predict", tmp_path / "*.png", "--weights", weights, "--out", tmp_path, "--batch-size", 1)
    first, second = read_lines(tmp_path)
    assert first["detections"]
    assert first | {"source": ""} == second | {"source": ""}


def test_formats_and_classes_are_chosen_by_name(run, dataset, weights, tmp_path):
    detector, out = Detector.load(weights), tmp_path / "out"
    Detector(detector.model, ["car, small", "car", "bus"], detector.inference).save(weights)
    arguments = ["predict", dataset / "val", "--weights", weights, "--out", out]
    assert "must be one of jsonl, pictures, csv, coco, yolo" in run(*arguments, "--save", "xml")[0]
    assert "no class 'small'" in run(*arguments, "--classes", "bus,small")[0]
    assert not out.exists()
    assert run(*arguments, "--save", "csv,coco", "--classes", "car, small,bus")[0] == 0
    with (out / "counts.csv").open() as file:
        assert [row["label"] for row in csv.DictReader(file)] == ["car, small", "bus"] * 2
    assert run("check-data", out / "coco", "--json")[0] == 0
