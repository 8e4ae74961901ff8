import json
import shutil
from types import SimpleNamespace

import pytest
from safetensors.torch import load_file

from uavkernels.errors import DataWarning, InputError
from uavkernels.models import train
from uavkernels.models.training import loop, run, schedule
from uavkernels.models.training.provenance import checksum_of_tensors

from ..helpers import LATER_OPTIONS, editing, train_tiny, write_clip
from .test_resuming import assert_same_run, stop_after

pytestmark = [
    pytest.mark.usefixtures("blank_plots"),
    pytest.mark.filterwarnings("error::uavkernels.errors.DataWarning"),
]
INPUTS = ["format_version", "data", "format", "class_map", "loose", "backgrounds", "compile"]


class Planned(Exception):
    pass


@pytest.fixture
def plan(monkeypatch, tmp_path):
    """Gives what `train` would run, without running it."""

    def stop(network, job, folder, settings, *_, provenance, **__):
        def planned(length, _):
            raise Planned(SimpleNamespace(length=length, **settings | provenance.arguments))

        return SimpleNamespace(run=planned)

    def plan(config, data=(), **options):
        with monkeypatch.context() as patch:
            patch.setattr(run, "TrainingLoop", stop)
            with pytest.raises(Planned) as stopped:
                train(data, config=config, out=tmp_path / "again", progress=False, **options)
        return stopped.value.args[0]

    return plan


@pytest.fixture
def edited(finished_run, tmp_path):
    """Gives a copy of a run's file, with some keys changed and some taken out."""

    def edited(without=(), environment=(), **changes):
        content = json.loads((finished_run() / "run.json").read_text()) | changes
        content["record"]["environment"].update(environment)
        content = {key: value for key, value in content.items() if key not in without}
        (path := tmp_path / "run.json").write_text(json.dumps(content))
        return path

    return edited


def test_a_run_repeats_bit_for_bit_after_its_project_has_moved(
    dataset, finished_run, tmp_path, monkeypatch
):
    (project := tmp_path / "private").mkdir()
    monkeypatch.chdir(project)
    shutil.move(dataset, "set")
    shutil.copytree(finished_run(), "start")
    write_clip(project / "sky.mp4", 1)
    options = {"class_map": {"truck": "car"}, "backgrounds": "s*.mp4", "weights": "start"}
    options |= {"seed": 3, "epochs": 1, "batch_size": 4, "learning_rate": 1e-9, "progress": False}
    train("set", out="run", **options)
    monkeypatch.chdir(tmp_path)
    first = project.rename(tmp_path / "moved") / "run"
    train(config=first / "run.json", out="again", progress=False)
    assert_same_run(tmp_path / "again", first)
    assert not any(b"private" in file.read_bytes() for file in first.glob("*.safetensors"))


def test_a_run_by_minutes_repeats_with_each_change_of_its_length(dataset, monkeypatch, plan):
    plans = {2: schedule.Schedule(9, 1), 3: schedule.Schedule(5, 1)}
    with monkeypatch.context() as patch:
        patch.setattr(schedule.Pacer, "after_step", lambda _, n, __, own: plans.get(n, own))
        first = train_tiny(dataset, epochs=None, minutes=60).weights.parent
    options = {"config": first, "out": dataset / "again", "progress": False}
    with monkeypatch.context() as patch:
        patch.setattr(loop, "CHECKPOINT_SECONDS", 0)
        stop_after(patch, 2)
        with pytest.raises(KeyboardInterrupt):
            train(**options)
    assert_same_run(train(resume=True, **options).weights.parent, first)

    assert plan(first, seed=1).length.pacing == ((2, 9, 1), (3, 5, 1))
    assert plan(first, epochs=3).length.steps == 6
    assert plan(first, minutes=60).length.seconds == 3600
    file = first / "run.json"
    file.write_text(file.read_text().replace('"minutes": 60', '"minutes": 2', 1))
    assert plan(first).length.seconds == 120


def test_what_is_given_beside_the_file_wins_even_if_it_is_a_default(edited, plan):
    file = edited(seed=5, mosaic=0.25, freeze=["neck"], compile=True)
    planned = plan(file, seed=0, learning_rate=0.5, freeze="", compile=False)
    assert (planned.seed, planned.learning_rate, planned.mosaic) == (0, 0.5, 0.25)
    assert (planned.freeze, planned.compile) == ((), False)


@pytest.mark.parametrize("is_edited", [False, True])
def test_another_model_takes_only_what_the_run_changed(edited, plan, is_edited):
    file = edited(model="hsf-detr" if is_edited else "hsf-detr-nano")
    planned = plan(file, model=None if is_edited else "hsf-detr")
    assert (planned.width, planned.optimizer, planned.local) == (32, "adamw", False)


def test_other_weights_decide_the_network_and_the_runs_own_do_not(edited, plan, finished_run):
    start, changes = finished_run(), {"width": 64, "size": [96, 96], "mosaic": 0.25}
    with pytest.warns(DataWarning, match="gives way to the starting weights in width, size$"):
        planned = plan(edited(**changes), weights=start, num_queries=7)
    assert (planned.width, planned.size, planned.mosaic) == (32, (64, 64), 0.25)
    assert planned.num_queries == 7

    file = edited(weights="/moved", num_queries=7)
    content = json.loads(file.read_text())
    content["record"]["weights"] = checksum_of_tensors(load_file(start / "best.safetensors"))
    file.write_text(json.dumps(content))
    assert plan(file, weights=start).num_queries == 7


def test_a_users_own_file_has_paths_from_its_folder_and_the_presets_defaults(dataset, plan):
    content = {"data": "set", "model": "hsf-detr-nano", "size": 64}
    (file := dataset.parent / "mine.json").write_text(json.dumps(content))
    planned = plan(file)
    assert (planned.data, planned.local, planned.epochs) == ([str(dataset)], True, 30)


def test_a_released_file_needs_its_data_and_weights_and_implies_later_options(
    dataset, edited, plan, finished_run
):
    without = [*INPUTS, *LATER_OPTIONS, "record", "local", "stitch", "freeze", "patience"]
    with pytest.raises(InputError, match="does not name its data"):
        plan(edited(without))
    with pytest.warns(DataWarning, match="earlier version|learning rates will differ") as warned:
        planned = plan(edited(without, minutes=3, steps=7), dataset)
    assert (planned.local, planned.stitch, planned.length.steps, len(warned)) == (False, 0, 7, 2)
    shutil.copy(finished_run() / "best.safetensors", dataset.parent)
    with pytest.raises(InputError, match="where its starting weights"):
        plan(edited(without, weights="best.safetensors"), dataset)


def change_an_image(dataset):
    with (dataset / "train" / "0000.jpg").open("ab") as file:
        file.write(b"\0")


def change_a_box(dataset):
    with editing(dataset, "val") as content:
        content["annotations"][0]["bbox"][2] -= 1


def reverse_the_images(dataset):
    with editing(dataset, "train") as content:
        content["images"].reverse()


@pytest.mark.parametrize(
    ("change", "words"),
    [(change_an_image, "images have"), (change_a_box, "labels or"), (reverse_the_images, "order")],
)
def test_moved_data_passes_and_changed_data_is_told_of(dataset, edited, plan, change, words):
    file = edited()
    assert plan(file, dataset).data == [str(dataset)]
    change(dataset)
    with pytest.warns(DataWarning, match=f"other data: .*{words}"):
        plan(file, dataset)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"environment": {"version": "0.0.1"}}, "from uavkernels 0.0.1, and this is version"),
        ({"environment": {"source": "0"}}, "other source code"),
        ({"environment": {"threads": 99}}, "OMP_NUM_THREADS=99"),
        ({"environment": {"torch": "1"}}, "torch 1,"),
        ({"environment": {"device": "mps"}}, "ran on mps"),
        ({"ranks": 4}, "4 ranks, not 1"),
    ],
)
def test_another_environment_is_told_of(edited, plan, changes, words):
    with pytest.warns(DataWarning, match=words):
        plan(edited(**changes))


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"data": ["/absent"]}, "data set /absent, which is not there"),
        ({"weights": "/absent"}, "weights /absent, which are not there"),
        ({"supernet_epochs": 1}, "is from a search"),
        ({"lr": 1}, "no option 'lr'"),
        ({"batch_size": "many"}, "batch_size"),
        ({"class_map": 3}, "class_map"),
        ({"minutes": 3}, "not both"),
        ({"steps": 99}, "steps follows from"),
    ],
)
def test_a_fault_in_the_file_is_named_with_it(edited, plan, changes, words):
    with pytest.raises(InputError, match=rf"run\.json.*{words}"):
        plan(edited(**changes))
