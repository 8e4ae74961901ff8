import csv
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import yaml
from PIL import Image

from uavkernels.data import video
from uavkernels.data.dataset import Category
from uavkernels.data.own_files import PREDICTIONS_MARK, SOURCES_FILE
from uavkernels.data.sources import list_sources
from uavkernels.data.splits import DataSet
from uavkernels.errors import DataWarning, InputError
from uavkernels.runtime.prediction import predict_to_folder
from uavkernels.runtime.writers import WRITERS, row_file
from uavkernels.runtime.writers.submission import SUBMISSION_WRITERS

from ..helpers import train_tiny, write_clip
from .white import CLASSES, detector, save_scene

A, B, TALL = (4, 4, 20, 12), (30, 30, 50, 36), (40, 8, 48, 24)
ALL = tuple(WRITERS)


@pytest.fixture(autouse=True)
def _in_its_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def predict(source, save=ALL, out="out", model=None, stop_after=None, **options):
    """Returns the errors that cost only one source."""
    reports = []

    def report(item):
        reports.append(item)
        if len(reports) == stop_after:
            raise KeyboardInterrupt

    formats = [(WRITERS | SUBMISSION_WRITERS)[name] for name in save]
    sources = list_sources(Path(source))
    predict_to_folder(model or detector(), sources, Path(out), formats, report, **options)
    return [str(item) for item in reports if isinstance(item, InputError)]


def lines(out="out"):
    return list(map(json.loads, Path(out, "detections.jsonl").read_text().splitlines()))


def table(name):
    with Path("out", name).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def labelled(folder):
    """Returns each image's classes and boxes, as training would read them."""
    split = DataSet(Path(folder)).for_scoring(None, None)
    return {
        Path(path).name: [
            (split.classes[label].name, *np.round(box).astype(int).tolist())
            for box, label in zip(*split.objects(index), strict=True)
        ]
        for index, path in enumerate(split.paths)
    }


def assert_every_format_has(*boxes):
    expected = sorted(boxes)
    assert sorted(tuple(d["box"]) for line in lines() for d in line["detections"]) == expected
    rows = table("detections.csv")
    assert sorted(tuple(float(r[k]) for k in ("x0", "y0", "x1", "y1")) for r in rows) == expected
    assert sum(int(row["count"]) for row in table("counts.csv")) == len(boxes)
    for folder in ("out/coco", "out/yolo"):
        assert sorted(row[1:] for rows in labelled(folder).values() for row in rows) == expected


def snapshot(folder="out"):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {str(path): path.read_bytes() for path in files}


def test_later_runs_keep_other_sources_and_replace_their_own(monkeypatch, tmp_path):
    save_scene(Path("day1/a.png"), A)
    save_scene(Path("day2/a.png"), B, TALL)
    predict("day1")
    first = Path("out/a.png.boxes.jpg").read_bytes()
    monkeypatch.chdir("day2")
    predict("a.png", out="../out")
    monkeypatch.chdir("../day1")
    predict("a.png", out="../out")  # The same words as before, for another file.
    monkeypatch.chdir(tmp_path)
    assert_every_format_has(A, B, TALL)
    assert len({line["source"] for line in lines()}) == 2
    assert Path("out/a.png.boxes.jpg").read_bytes() == first
    assert Path("out/day2/a.png.boxes.jpg").read_bytes() != first

    Path("link").symlink_to("day2")
    for spelling in ("day2", "day1/../day2/a.png", tmp_path / "day2", "link", "[dl]*[2k]/*.png"):
        predict(spelling, threshold=0.9)
        assert_every_format_has(A, B)
    predict("day2", threshold=1)
    assert_every_format_has(A)
    assert (len(lines()), len(list(Path("out").rglob("*.boxes.jpg")))) == (2, 2)


def test_sources_are_still_known_after_their_project_has_moved():
    predict(save_scene(Path("old/a.png"), A), out="old/out")
    Path("old").rename("new")
    predict("new/a.png", out="new/out")
    assert [line["source"] for line in lines("new/out")] == ["new/a.png"]


def test_results_with_no_index_keep_their_lines_and_pictures():
    save_scene(Path("day1/a.png"), A)
    save_scene(Path("day2/a.png"), B)
    predict("day1", ["jsonl", "pictures"])
    Path("out", SOURCES_FILE).unlink()
    picture = Path("out/a.png.boxes.jpg").read_bytes()
    predict("day2", ["jsonl", "pictures"])
    assert Path("out/a.png.boxes.jpg").read_bytes() == picture
    predict("./day1/../day1", ["jsonl", "pictures"])
    assert (len(lines()), len(list(Path("out").rglob("*.jpg")))) == (2, 2)


@pytest.mark.parametrize("kept_share", [0, 0.5])
def test_a_source_that_has_become_corrupt_keeps_its_results(kept_share):
    clip = write_clip(Path("a.mp4"), 12)
    predict(clip, threshold=1)
    before = snapshot()
    clip.write_bytes(clip.read_bytes()[: int(kept_share * clip.stat().st_size)])
    with pytest.warns(DataWarning, match="earlier results of a.mp4 are kept"):
        assert len(predict(clip, threshold=1)) == 1
    after = snapshot()
    for name in ("out/detections.jsonl", "out/counts.csv", "out/a.mp4.boxes.mp4"):
        assert after[name] == before[name]
    assert after.keys() == before.keys()


def test_a_damaged_video_is_replaced_by_as_many_frames_and_a_shorter_one_by_all_of_its_own():
    clip = write_clip(Path("a.mp4"), 12)
    clip.write_bytes(clip.read_bytes()[: clip.stat().st_size // 2])
    predict(clip)
    frames = len(lines())
    assert (frames > 2, all(line["detections"] for line in lines())) == (True, True)
    predict(clip, threshold=1)
    assert [line["detections"] for line in lines()] == [[]] * frames
    predict(write_clip(clip, 2))
    assert len(lines()) == 2


def test_an_interrupted_run_keeps_a_new_sources_frames_and_an_old_sources_whole_results():
    clip = write_clip(Path("a.mp4"), 6)
    for stop_after, frames in [(3, 3), (None, 6), (2, 6)]:
        try:
            predict(clip, stop_after=stop_after)
        except KeyboardInterrupt:
            assert stop_after
        assert [line["frame"] for line in lines()] == list(range(frames))
        assert len(list(video.read_frames(Path("out/a.mp4.boxes.mp4")))) == frames
        assert len(labelled("out/coco")) == len(table("counts.csv")) / 2 == frames
    assert not list(Path("out").rglob("*.partial"))


def test_frame_numbers_and_times_are_the_readers_own(monkeypatch):
    frames = [video.VideoFrame(Image.new("RGB", (64, 48)), n / 25, n) for n in (3, 4, 9)]
    monkeypatch.setattr(video, "read_frames", lambda _: iter(frames))
    Path("a.mp4").touch()
    predict("a.mp4")
    assert [(line["frame"], line["seconds"]) for line in lines()] == [
        (3, 0.12),
        (4, 0.16),
        (9, 0.36),
    ]
    assert Path("out/yolo/images/a-frame000009.jpg").exists()
    assert Path("out/a.mp4.boxes.mp4").stat().st_size > 0


def test_half_a_row_from_a_crash_is_dropped_and_other_text_is_kept():
    predict(save_scene(Path("a.png"), A))
    with Path("out/detections.jsonl").open("a") as file:
        file.write('{"source": "b.png", "fra')
    with Path("out/detections.csv").open("a") as file:
        file.write('"b.p')
    predict(save_scene(Path("b.png"), B))
    assert_every_format_has(A, B)
    with Path("out/detections.jsonl").open("a") as file:
        file.write('{"note": "mine"}')
    predict("a.png")
    assert [line.get("source") for line in lines()] == ["b.png", None, "a.png"]


def test_rows_are_read_twice_at_most_however_many_sources_there_are(monkeypatch):
    for number in range(30):
        save_scene(Path(f"in/{number}.png"), A)
    predict("in", ["jsonl"])
    reads = []
    monkeypatch.setattr(row_file.RowFile, "rows", lambda _, file: reads.append(1) or iter(file))
    predict("in", ["jsonl"])
    assert (len(reads), len(lines())) == (2, 30)


NAMES = ["=1+1", "-2", "@x", "'q", 'a,"b"\nc', os.fsdecode(b"caf\xe9"), "classes", "x.boxes"]
NAMES += ["test/a", "images/a", "images_a", "A", "a", "clip-frame000000"]


def test_odd_names_stay_text_stay_apart_and_are_replaced():
    for name in NAMES:
        save_scene(Path(f"in/{name}.png"), A)
    Image.open("in/a.png").save("in/a.bmp")
    Image.open("in/a.png").save(
        "in/clip.tif", save_all=True, append_images=[Image.open("in/a.png")]
    )
    model = detector([Category(0, "=cmd|' /C calc'!A0"), Category(1, "no")])
    os.chdir("in")
    for _ in range(2):
        assert predict(".", out="../out", model=model) == []
    os.chdir("..")
    assert_every_format_has(*[A] * (len(NAMES) + 3))
    assert len(list(Path("out").rglob("*.jpg"))) == len(NAMES) + 3
    assert {f"{name}.png" for name in NAMES} < {line["source"] for line in lines()}
    for row in (*table("detections.csv"), *table("counts.csv")):
        assert not any(row[column].startswith(tuple("=+-@")) for column in ("source", "label"))
    assert yaml.safe_load(Path("out/yolo/data.yaml").read_text())["names"][1] == "no"


def test_only_the_chosen_classes_and_formats_are_written(monkeypatch):
    monkeypatch.delattr(video.VideoWriter, "write")
    save_scene(Path("in/a.png"), A, TALL)
    write_clip(Path("in/b.mp4"), 1)
    predict("in", ["csv"], classes=["TALL"])
    assert sorted(path.name for path in Path("out").glob("[!.]*")) == [
        "counts.csv",
        "detections.csv",
    ]
    assert {row["label"] for row in (*table("detections.csv"), *table("counts.csv"))} == {"tall"}
    with pytest.raises(InputError, match="no class 'car'; it has 'wide', 'tall'"):
        predict("in", classes=["tall", "car"])


@pytest.mark.parametrize("form", ["coco", "yolo"])
@pytest.mark.usefixtures("blank_plots")
def test_a_folder_of_labels_holds_copies_trains_and_is_no_input(form):
    for number in range(5):
        save_scene(Path(f"in/{number}.png"), A, TALL)
    originals, folder = snapshot("in"), Path("in/out", form)
    for _ in range(2):
        predict("in", [form], "in/out")
    assert labelled(folder) == {f"{n}.png": [("wide", *A), ("tall", *TALL)] for n in range(5)}
    assert (folder / PREDICTIONS_MARK).read_bytes() == b""
    with pytest.warns(DataWarning, match="held out"):
        assert {row.name for row in train_tiny(folder).scores.classes} == {"wide", "tall"}
    with pytest.raises(InputError, match="lies in"):
        predict(folder / "images", [form], "in/out")
    for image in (folder / "images").iterdir():
        image.write_bytes(b"")
    assert originals.items() <= snapshot("in").items()


def test_corrections_survive_a_second_run():
    for name in "abcd":
        save_scene(Path(f"in/{name}.png"), A, TALL)
    predict("in", threshold=0.9)
    Path("out/yolo/labels/a.txt").write_text("1 0.5 0.5 0.5 0.5\n")
    Path("out/yolo/labels/b.txt").unlink()
    file = Path("out/coco/annotations/instances.json")
    content = json.loads(file.read_text()) | {"info": {"by": "me"}}
    content["annotations"][0] |= {"bbox": [16, 12, 32, 24], "category_id": 3}
    del content["annotations"][1]
    file.write_text(json.dumps(content))
    for form in ("coco", "yolo"):
        save_scene(Path(f"out/{form}/images/c.png"), TALL)
    for _ in range(2):
        with pytest.warns(DataWarning, match="kept the labels of 3 images"):
            predict("in")
    expected = [[("tall", 16, 12, 48, 36)], [], [("wide", *A)], [("wide", *A), ("tall", *TALL)]]
    for form in ("coco", "yolo"):
        assert [rows for _, rows in sorted(labelled(f"out/{form}").items())] == expected
        assert Image.open(f"out/{form}/images/c.png").getpixel(A[:2]) == (0, 0, 0)
    assert json.loads(file.read_text())["info"] == {"by": "me"}


def test_another_models_classes_are_added_by_name():
    predict(save_scene(Path("a.png"), A, TALL))
    predict(save_scene(Path("b.png"), A, TALL), model=detector([CLASSES[1], Category(7, "new")]))
    for form in ("coco", "yolo"):
        names = {name: [row[0] for row in rows] for name, rows in labelled(f"out/{form}").items()}
        assert names == {"a.png": ["wide", "tall"], "b.png": ["tall", "new"]}


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("coco/mine.json", "not written by predict"),
        ("yolo/data.yaml", "not written by predict"),
        ("counts.csv", "other columns"),
        (SOURCES_FILE, "is damaged"),
    ],
)
def test_a_users_own_files_are_refused_before_anything_is_written(name, message):
    Path("out", name).parent.mkdir(parents=True)
    Path("out", name).write_text("mine")
    with pytest.raises(InputError, match=message):
        predict(save_scene(Path("a.png")))
    assert snapshot() == {f"out/{name}": b"mine"}


@pytest.mark.parametrize("form", SUBMISSION_WRITERS)
def test_a_submission_gathers_the_images_of_several_runs(form):
    def rows():
        files = Path(f"out/{form}-submission").iterdir()
        return sorted(len(file.read_text().splitlines()) for file in files)

    model = detector([Category(0, "car"), Category(1, "bus")])
    predict(save_scene(Path("day1/a.png"), A, B), [form], model=model)
    predict(save_scene(Path("day2/b.png"), TALL), [form], model=model)
    assert rows() == [1, 2]
    predict(save_scene(Path("day1/a.png"), A), [form], model=model)
    assert rows() == [1, 1]
    Path("day1/a.png").write_text("corrupt")
    with pytest.warns(DataWarning, match="are kept"):
        predict("day1", [form], model=model)
    predict(shutil.copy("day2/b.png", "b.png"), ["jsonl"])
    with pytest.raises(InputError, match="takes one image named b"):
        predict("b.png", [form], model=model)
    assert rows() == [1, 1]
