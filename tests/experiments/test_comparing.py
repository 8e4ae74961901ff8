import json

import pytest
from matplotlib.figure import Figure

from uavkernels.data.division import Division
from uavkernels.errors import InputError
from uavkernels.experiments import compare

from ..test_structure import NEED_TORCH, run_without

ENVIRONMENT = {"version": "1", "source": "a", "torch": "2", "device": "cpu", "threads": 1}
RECORD = {"environment": ENVIRONMENT, "folder": "/old", "model": "nano", "minutes": None}
RECORD |= {"seed": 0, "parameters": 1234, "images": "i", "labels": "l"}
# The keys of a release that wrote no record, and knew no later option.
RELEASED = {"model": "nano", "minutes": None, "pretrained": False, "weights": None, "epochs": 2}
RELEASED |= {"pacst": True, "size": [64, 64], "seed": 0, "labels_checksum": 7, "steps": 20}


@pytest.fixture
def write(tmp_path):
    def write(aps=(0.1, 0.2), record=(), start=None, **changes):
        (folder := tmp_path / f"run{len(list(tmp_path.iterdir()))}").mkdir()
        content = dict(RELEASED)
        if record is not None:
            content |= {"data": ["/sets/birds"], "stitch": 0.0, "record": RECORD | dict(record)}
        (folder / "run.json").write_text(json.dumps(content | changes))
        scored = enumerate(aps, 1) if start is None else enumerate([start, *aps])
        rows = [{"step": 10 * n, "seconds": 30 * n, "ap": ap, "ap50": 2 * ap} for n, ap in scored]
        (folder / "metrics.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
        return folder

    return write


def names(comparison):
    return [(group.name, len(group.runs)) for group in comparison.groups]


def test_seeds_are_one_row_with_the_mean_and_spread_of_their_best_scores(write):
    runs = [write((0.3, 0.2), seed=1), write(pacst=False), write((0.0, 0.1)), write(size=[32, 96])]
    found = compare([*runs, runs[0] / "run.json"])
    assert names(found) == [("pacst=true size=64,64", 2), ("pacst=false", 1), ("size=32,96", 1)]
    first, second, _ = found.groups
    assert (first.ap.mean, first.ap.deviation) == pytest.approx((0.2, 0.02**0.5))
    assert (first.ap50.mean, second.ap.deviation) == (pytest.approx(0.4), None)
    assert [run.seed for run in first.runs] == [0, 1]
    assert (second.options, found.notes) == ({"pacst": False, "size": [64, 64]}, [])


def test_a_models_name_stands_for_its_options_and_a_note_lists_them(write):
    found = compare([write(), write(model="big", pacst=False), write(model="big", epochs=3)])
    assert found.groups[0].name == "nano"
    assert all(group.name.startswith("big ") for group in found.groups[1:])
    assert found.notes == ["the models also differ in pacst"]


def test_a_search_is_a_row_of_its_own_without_its_space_in_any_name(write):
    space = {"supernet_epochs": 3, "depths": [1, 2], "record": None}
    found = compare([write(), write(pacst=False), write(**space), write(seed=1, **space)])
    assert names(found) == [
        ("nano pacst=true", 1),
        ("nano pacst=false", 1),
        ("nano search=true", 2),
    ]


def test_a_released_run_joins_todays_and_timed_runs_join_whatever_their_steps(write):
    found = compare([write(record=None), write(seed=1, threshold=None)])
    assert names(found) == [("nano", 2)]
    assert (found.groups[0].data, found.groups[0].parameters) == ("birds", 1234)
    assert "not all from the same code" in found.notes[0]
    timed = [write(minutes=5, epochs=None), write((0.1,), minutes=5, steps=10, seed=1)]
    assert names(compare(timed)) == [("nano", 2)]


@pytest.mark.parametrize(
    "change", [{"labels_checksum": 8}, {"record": {"images": "x"}}, {"record": {"labels": "x"}}]
)
def test_other_data_is_another_row_but_moved_data_is_not(write, change):
    found = compare([write(), write(seed=1, **change), write(seed=2, data=["/moved"])])
    assert [(g.data, len(g.runs)) for g in found.groups] == [("birds #1", 2), ("birds #2", 1)]
    assert "different data" in found.notes[0]


@pytest.mark.parametrize("record", [None, ()])
def test_seeds_that_divide_one_set_differently_are_one_row(write, record):
    runs = [write(seed=seed, labels_checksum=seed, record=record) for seed in (0, 1)]
    for seed, (train, val) in enumerate(["ab", "ba"]):
        Division(seed=seed, train=[train], val=[val], trained_on=()).save(runs[seed])
    found = compare(runs)
    assert names(found) == [("nano", 2)]
    assert "each seed is scored on other images" in found.notes[0]


def test_starting_weights_are_told_apart_by_content_and_are_no_result(write):
    runs = [
        write(start=0.5, weights=f"/{place}/w", record={"weights": content}, seed=seed)
        for seed, (place, content) in enumerate(["ax", "by", "cx"])
    ]
    found = compare([*runs, write()])
    assert names(found) == [("weights=w #1", 2), ("weights=w #2", 1), ("weights=none", 1)]
    assert (found.groups[0].start_ap.mean, found.groups[0].ap.mean) == (0.5, 0.2)
    assert "below its starting weights" in found.notes[0]


def test_what_is_unfinished_stopped_or_repeated_is_never_mixed_in_silence(write, tmp_path):
    cut = write((0.1,), seed=3)
    with (cut / "metrics.jsonl").open("a") as log:
        log.write('{"step": 20, "sec')
    stopped = write((0.1,), seed=2, record={"stopped_by": "callback", "stopped_at": 10})
    found = compare([write(), write(), cut, stopped, tmp_path])
    assert names(found) == [("stopped_by_callback=false", 2), ("stopped_by_callback=true", 1)]
    expected = ["unfinished, at step 10 of 20", "it is no run", "a seed occurs twice"]
    assert all(words in note for words, note in zip(expected, found.notes, strict=True))
    with pytest.raises(InputError, match=r"no finished run.*unfinished"):
        compare(cut)


@pytest.mark.parametrize(
    ("file", "text", "message"),
    [
        ("run.json", "{", r"run\.json is not valid JSON"),
        ("run.json", "[]", r"run\.json is not a run's settings"),
        ("run.json", '{"seed": "x"}', r"run\.json is not a run's settings: seed"),
        ("run.json", '{"format_version": 2}', "upgrade uavkernels"),
        ("metrics.jsonl", '{"step": 1, "seconds": 1, "ap": NaN}\n{}', "jsonl, line 1: ap"),
    ],
)
def test_a_damaged_file_is_named(write, file, text, message):
    ((run := write()) / file).write_text(text)
    with pytest.raises(InputError, match=message):
        compare([run])
    with pytest.raises(InputError, match="absent: there is no such run"):
        compare([run / "absent"])


def test_the_plot_has_a_label_for_each_row_and_a_curve_for_each_run(write, tmp_path, monkeypatch):
    figures = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, *_, **__: figures.append(figure))
    compare([write(), write(seed=1), write(pacst=False)], tmp_path / "out")
    scores, curves = figures[0].axes
    assert [label.get_text() for label in scores.get_yticklabels()] == ["pacst=true", "pacst=false"]
    assert [line.get_color() for line in curves.lines] == ["C0", "C0", "C1"]


def test_the_command_needs_no_torch_and_keeps_text_as_text(write, tmp_path):
    runs = [write(), write((0.1, 0.4), seed=1), write(backbone="[red]$\\x{$\x1b[2J\udcff")]
    done = run_without(NEED_TORCH, "compare", *runs, "--out", tmp_path / "out")
    assert (done.returncode, done.stderr) == (0, "")
    assert "0.300 ± 0.141" in done.stdout
    assert "[red]$\\x{$\\x1b[2J\\udcff" in done.stdout
    assert (tmp_path / "out" / "comparison.png").read_bytes().startswith(b"\x89PNG")
    assert len(json.loads((tmp_path / "out" / "comparison.json").read_text())["groups"]) == 2
