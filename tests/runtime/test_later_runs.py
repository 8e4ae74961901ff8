import codecs
import csv
import json
import shutil
import signal
import warnings
from pathlib import Path

import pytest

from uavkernels.data.dataset import Category
from uavkernels.data.sources import list_sources
from uavkernels.errors import DataWarning, InputError
from uavkernels.interruption import Interruption, unwinding_on_signals
from uavkernels.runtime.prediction import predict_to_folder
from uavkernels.runtime.writers import WRITERS, source_index

from ..data.clips import numbered_frame, write_frames
from .test_writers import TALL, A, B, assert_every_format_has, labelled, lines, predict, snapshot
from .white import detector, save_scene

COCO = Path("out/coco/annotations/instances.json")


@pytest.fixture(autouse=True)
def _in_its_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_coco_corrections_made_during_a_run_are_kept():
    for name in "ab":
        save_scene(Path(f"in/{name}.png"), A)
    predict("in", ["coco"])
    Path("in/b.png").rename("b.png")
    save_scene(Path("in/c.png"), B)

    def correct(result):
        if result.source == "in/c.png":
            content = json.loads(COCO.read_text())
            for row in content["annotations"]:
                row["bbox"] = [1, 1, 8, 8]
            content["annotations"].append(content["annotations"][1] | {"id": 3, "category_id": 3})
            COCO.write_text(json.dumps(content))

    sources = list_sources(Path("in"))
    with pytest.warns(DataWarning, match="kept the labels of 1 images"):
        predict_to_folder(detector(), sources, Path("out"), [WRITERS["coco"]], correct)
    mine = (1, 1, 9, 9)
    assert labelled("out/coco") == {
        "a.png": [("wide", *mine)],
        "b.png": [("wide", *mine), ("tall", *mine)],
        "c.png": [("wide", *B)],
    }
    assert sorted(row["id"] for row in json.loads(COCO.read_text())["annotations"]) == [1, 2, 3, 4]


def test_another_photo_at_a_known_path_joins_the_data_sets_and_replaces_the_line():
    for box in (A, B, A, B):
        predict(save_scene(Path("card/a.png"), box))
        assert [[d["box"] for d in line["detections"]] for line in lines()] == [[[*box]]]
    for form in ("coco", "yolo"):
        assert labelled(f"out/{form}") == {"a.png": [("wide", *A)], "a-2.png": [("wide", *B)]}


@pytest.mark.parametrize("sample_size", [16, 2**16])
def test_another_video_at_a_known_path_joins_the_data_set(monkeypatch, sample_size):
    monkeypatch.setattr(source_index, "_SAMPLE_SIZE", sample_size)
    predict(write_frames(Path("a.mp4"), [numbered_frame(n) for n in (1, 2, 3)]), ["yolo"])
    before = snapshot("out/yolo/images") | snapshot("out/yolo/labels")
    for _ in range(2):
        predict(write_frames(Path("a.mp4"), [numbered_frame(n) for n in (8, 9)]), ["yolo"])
    assert before.items() < snapshot().items()
    assert len(labelled("out/yolo")) == 5


@pytest.mark.parametrize("change", [shutil.copytree, shutil.move])
def test_a_copied_or_renamed_project_doubles_nothing(monkeypatch, change):
    predict(save_scene(Path("0/in/a.png"), A).absolute(), out="0/out")
    for number in (1, 2):
        change(str(number - 1), str(number))
        with monkeypatch.context() as inside:
            inside.chdir(str(number))
            predict("in")
            assert_every_format_has(A)


def test_a_moved_or_linked_file_is_the_same_source_and_an_equal_one_is_another():
    card = save_scene(Path("card/a.png"), A).absolute()
    predict(card)
    Path("card").rename("kept")
    Path("kept/a.png").rename("kept/b.png")
    Path("kept/link.png").symlink_to("b.png")
    for source in ("kept", "kept/link.png"):
        predict(source)
        assert_every_format_has(A)
    assert Path("out/b.png.boxes.jpg").exists()
    predict(save_scene(card, B))
    shutil.copy("kept/b.png", "kept/c.png")
    for source in ("kept", card, "kept"):
        predict(source)
        assert_every_format_has(A, A, B)


def test_a_run_that_drops_an_earlier_runs_class_says_so():
    photo = save_scene(Path("a.png"), A, TALL)
    predict(photo, classes=["wide"])
    with pytest.warns(DataWarning, match="leaves out 'wide'.*background") as caught:
        predict(photo, classes=["tall"])
    assert len(caught) == 1
    with warnings.catch_warnings(action="error"):
        predict(photo, classes=["tall"])
        predict(photo)


@pytest.mark.parametrize("file", [Path("out/yolo/data.yaml"), COCO])
def test_a_renamed_class_keeps_its_number(file):
    predict(save_scene(Path("a.png"), A, TALL))
    file.write_text(file.read_text().replace("wide", "broad"))
    predict(save_scene(Path("b.png"), A, TALL))
    rows = [("broad", *A), ("tall", *TALL)]
    assert labelled(Path(*file.parts[:2])) == {"a.png": rows, "b.png": rows}
    assert "wide" not in file.read_text()


def test_no_cell_is_a_formula_whatever_the_spreadsheet_splits_on():
    names = ["x;=1+1;", "x\t@a", 'x;"=1', "x; -1", "x\n+1", "x;'y", "x;y"]
    for name in names:
        save_scene(Path(f"in/{name}.png"), A)
    model = detector([Category(0, "a;=2"), Category(1, "b")])
    for _ in range(2):
        predict("in", ["csv"], model=model)
    with Path("out/detections.csv").open(newline="") as file:
        assert len(list(csv.DictReader(file))) == len(names)
        for delimiter in ",;\t":
            file.seek(0)
            cells = [cell for row in csv.reader(file, delimiter=delimiter) for cell in row]
            assert not [cell for cell in cells if cell.lstrip(' "').startswith(tuple("=+-@"))]


def test_a_csv_has_a_byte_order_mark_only_while_it_needs_one():
    photo, table = save_scene(Path("a.png"), A), Path("out/counts.csv")
    for name, marks in [("bird", 0), ("птица", 1), ("птица", 1), ("bird", 0)]:
        predict(photo, ["csv"], model=detector([Category(0, name), Category(1, "b")]))
        assert table.read_bytes().startswith(codecs.BOM_UTF8 * marks + b"source,")
        assert len(table.read_bytes().splitlines()) == 3


def test_our_own_files_among_the_inputs_cause_no_warning():
    save_scene(Path("in/a.png"), A)
    for name in ("best.safetensors", "scores.json", "metrics.jsonl"):
        Path("in", name).touch()
    with warnings.catch_warnings(action="error"):
        for _ in range(2):
            predict("in", out="in")
    assert len(lines("in")) == 1


def test_an_out_that_is_a_file_is_refused():
    with pytest.raises(InputError, match=r"a\.png is a file, but out must be a folder"):
        predict(save_scene(Path("a.png")), out="a.png")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_waits_for_a_write_and_then_unwinds_unless_it_is_ignored(number):
    written = []

    def run():
        with unwinding_on_signals(), Interruption().held_back():
            signal.raise_signal(number)
            written.append(number)

    usual = signal.signal(number, signal.SIG_IGN)
    try:
        run()
        signal.signal(number, lambda *_: None)
        with pytest.raises(SystemExit, match=str(128 + number)):
            run()
    finally:
        signal.signal(number, usual)
    assert len(written) == 2
