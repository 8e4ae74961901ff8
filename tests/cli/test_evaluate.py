import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from matplotlib.text import Text
from PIL import Image

from uavkernels.errors import DataWarning, InputError
from uavkernels.metrics.error_pictures import GREEN, RED, YELLOW
from uavkernels.models import Detector, create_model, evaluate
from uavkernels.runtime.card import InferenceSettings

from ..data.writers import HEIGHT, NAMES, SCENES, WIDTH, as_sides, save, voc_file, write_set
from ..helpers import LEAN_MODEL


def line(source, objects, score=0.05):
    detections = [{"label": name, "score": score, "box": box} for name, box in objects]
    frame = {"source": str(source), "frame": 0, "width": WIDTH, "height": HEIGHT}
    return json.dumps(frame | {"detections": detections}) + "\n"


def save_lines(data, scenes=SCENES, folder=None):
    images = sorted((data / "val").iterdir())
    sources = [Path(folder or data / "val", image.name) for image in images]
    save(file := data.parent / "detections.jsonl", "".join(map(line, sources, scenes)))
    return file


@pytest.fixture
def data(tmp_path):
    return write_set(tmp_path / "set", "coco")


def test_predicts_own_file_scores_as_the_weights_do_under_other_class_names(run, data, tmp_path):
    weights, out = tmp_path / "a.safetensors", tmp_path / "out"
    model = create_model("hsf-detr-nano", num_classes=2, **LEAN_MODEL)
    Detector(model, ["coach", "auto"], InferenceSettings(size=64)).save(weights)
    run("predict", data, "--weights", weights, "--out", out, "--threshold", 0.01, "--save", "jsonl")
    assert "--map bus=coach" in run("evaluate", data, "--weights", weights)[0]

    # The model's best boxes become the labels, so that the score is not 0.
    file = data / "annotations" / "instances_val.json"
    content, best = json.loads(file.read_text()), Detector.load(weights).predict(data / "val", 0.01)
    content["annotations"] = [
        {"image_id": id, "category_id": d.class_index, "bbox": [x, y, right - x, bottom - y]}
        for id, result in enumerate(best, start=1)
        for d in result.detections[1::3]
        for x, y, right, bottom in [d.box]
    ]
    save(file, json.dumps(content))
    first, second = (
        json.loads(run("evaluate", data, *given, "--json")[1].out)
        for given in (
            ["--weights", weights, "--map", "bus=coach", "--map", "CAR=auto"],
            ["--detections", out, "--map", "bus=coach,car=auto"],
        )
    )
    assert 0.1 < first["ap"] == pytest.approx(second["ap"])


@pytest.mark.parametrize("folder", [None, "/another/machine/set/val", "photos"])
def test_lines_find_their_images_after_a_move_and_never_those_of_another_split(data, folder):
    file = save_lines(data, folder=folder)
    twin = next((data / "val").iterdir()).name
    shutil.copy(next((data / "train").iterdir()), data / "train" / twin)
    wrong = [
        line(Path(top, "train", twin), [("car", (1, 1, 9, 9))], 0.9) for top in (data, "/gone")
    ]
    save(file, "".join(wrong) + file.read_text())
    assert evaluate(data, detections=file).ap == pytest.approx(1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text + text, "line 4: both it and line 1"),
        (lambda text: text + "{", "line 4: it is not valid JSON"),
        (lambda text: text.replace("score", "s"), r"line 1: detections\[0\]\.score"),
        (lambda text: text.replace(": 160", ": 320"), "line 1: it is of a 320x96 picture"),
        (lambda text: text.replace(".jpg", ".png"), "no line for any image"),
        (lambda text: text.replace("car", "a").replace("bus", "b"), "--map bus=a"),
    ],
)
def test_a_bad_file_of_predictions_is_explained(data, change, message):
    file = save_lines(data)
    save(file, change(file.read_text()))
    with pytest.raises(InputError, match=message):
        evaluate(data, detections=file)


def test_missing_lines_and_a_high_threshold_are_mentioned(data):
    file = save_lines(data, SCENES[:1])
    save(file, file.read_text().replace("0.05", "0.6"))
    with pytest.warns(DataWarning) as notes:
        evaluate(data, detections=file)
    assert "no line for 2 images" in str(notes[0].message)
    assert "--threshold 0.01" in str(notes[1].message)


def test_classes_that_are_mapped_to_one_name_are_scored_as_one(run, data):
    file = save_lines(data, [[("vehicle", box) for _, box in scene] for scene in SCENES])
    scores = evaluate(data, detections=file, class_map={"car": "vehicle", "bus": "vehicle"})
    assert [(row.name, row.objects, row.ap) for row in scores.classes] == [("vehicle", 4, 1)]
    for pair, message in [("van=car", "no class 'van' to map"), ("car", "takes two names")]:
        assert message in run("evaluate", data, "--detections", file, "--map", pair)[0]


def test_the_worst_pictures_show_misses_and_false_alarms(run, data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    false_alarm = ("bus", (40, 30, 70, 50))
    file = save_lines(data, [SCENES[0], [false_alarm], [SCENES[2][1], false_alarm]])
    assert run("evaluate", data, "--detections", file, "--errors", 5)[0] == 0
    pictures = sorted(Path("runs/evaluate/errors").iterdir())
    assert [path.name for path in pictures] == ["1-val é3.jpg.boxes.jpg", "2-val é2.jpg.boxes.jpg"]
    pixels = np.asarray(Image.open(pictures[0]), dtype=int)
    for (x, y), colour in {(17, 80): YELLOW, (39, 40): RED, (99, 46): GREEN}.items():
        assert abs(pixels[y, x] - colour).max() < 40
    evaluate(data, detections=file, out="runs/evaluate", errors=1)
    assert list(Path("runs/evaluate/errors").iterdir()) == pictures[:1]


@pytest.mark.filterwarnings("error")
def test_a_cap_that_cuts_a_crowd_is_mentioned_and_one_that_cuts_weak_guesses_is_not(tmp_path):
    boxes = [("car", (x, y, x + 6, y + 6)) for x in range(0, 120, 8) for y in range(0, 80, 8)]
    Image.new("L", (WIDTH, HEIGHT)).save(image := tmp_path / "a.png")
    save(file := tmp_path / "detections.jsonl", line(image, boxes))
    voc_file(tmp_path / "a.xml", boxes[:5])
    assert evaluate(tmp_path, detections=file).ap == pytest.approx(1)
    voc_file(tmp_path / "a.xml", boxes)
    assert evaluate(tmp_path, detections=file, protocol="aitod").ap == pytest.approx(1)
    with pytest.warns(DataWarning, match=r"cap of 100 cut detections from 1 crowded.*a\.png"):
        evaluate(tmp_path, detections=file)


def test_a_map_joins_classes_whatever_their_case_and_in_a_result_list_too(data):
    rows = [
        {"image_id": id, "category_id": NAMES.index(name), "bbox": as_sides(box), "score": 0.5}
        for id, scene in enumerate(SCENES, start=1)
        for name, box in scene
    ]
    save(file := data.parent / "results.json", json.dumps(rows))
    scores = evaluate(data, detections=file, class_map={"bus": "CAR"})
    assert [(row.name, row.objects, row.ap) for row in scores.classes] == [("CAR", 4, 1)]


def test_a_class_that_goes_by_two_names_is_mentioned(data):
    file = save_lines(data)
    save(file, file.read_text().replace("bus", "coach"))
    with pytest.warns(DataWarning, match="--map bus=coach"):
        evaluate(data, detections=file)


def test_centres_speaks_of_no_iou(run, data, tmp_path, monkeypatch):
    def dot(box):
        x, y = (box[0] + box[2]) / 2, (box[1] + box[3]) / 2
        return [x - 0.5, y - 0.5, x + 0.5, y + 0.5]

    def note_texts(figure, *_, **__):
        texts.extend(text.get_text() for text in figure.findobj(Text))

    texts, out = [], tmp_path / "out"
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", note_texts)
    file = save_lines(data, [[(name, dot(box)) for name, box in scene] for scene in SCENES])
    arguments = "--detections", file, "--protocol", "centres", "--out", out, "--errors", 3
    status, printed = run("evaluate", data, *arguments)
    assert status == 0
    for text in (printed.out, " ".join(texts)):
        assert "centres protocol" in text
        assert not any(word in text for word in ("IoU", "AP50", "AP75"))
    scores = json.loads((out / "scores.json").read_text())
    assert (scores["ap"], scores["ap50"], scores["f1"]) == (1, None, 1)
    assert list((out / "errors").iterdir()) == []
