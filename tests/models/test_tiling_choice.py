import json
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from uavkernels.data.dataset import Category
from uavkernels.data.formats import coco, visdrone
from uavkernels.data.synthetic import write_synthetic_set
from uavkernels.errors import DataWarning
from uavkernels.models import Detector, Recipe, train
from uavkernels.models.catalog import PRESETS
from uavkernels.models.training import job
from uavkernels.models.training.tiling_choice import choose_tiles, may_choose_tiles
from uavkernels.search import run as search_run

from ..helpers import LEAN_RUN, TINY_AUTOUAVFORMER, editing
from ..metrics.scenes import split_of

SURVEY, UHD, HD = (5472, 3648), (3840, 2160), (1920, 1080)
VISDRONE = [category.name for category in visdrone.CLASSES]


def photo(size, objects, names=("person", "car"), path="/photos/a.jpg"):
    """Each object is a width, a height and a class index."""
    rows = [[n, 0, n + width, height, label, 0] for n, (width, height, label) in enumerate(objects)]
    return replace(
        split_of([rows], side=max(size)),
        sizes=np.array([size]),
        paths=np.array([str(path)]),
        classes=tuple(Category(*pair) for pair in enumerate(names)),
    )


def test_one_warning_gives_the_sizes_and_the_way_back():
    with pytest.warns(DataWarning) as caught:
        recipe = choose_tiles(Recipe(size=(512, 640)), photo(SURVEY, [(9, 21, 0)]))
    assert recipe == Recipe(size=(512, 640), tiled=True)
    (message,) = (str(warning.message) for warning in caught)
    for part in ("5472x3648", "640x512", "'person'", "9x21", "1x3", "tiled=false"):
        assert part in message


@pytest.mark.parametrize(
    ("size", "objects", "tiled"),
    [
        (SURVEY, [(90, 90, 0)], False),
        (SURVEY, [(3, 3, 0)], True),
        ((800, 800), [(3, 3, 0)], False),  # Tiles would show them hardly larger.
        ((320, 256), [(3, 3, 0)], False),
        (SURVEY, [(9, 17, 0)] + [(90, 90, 1)] * 9, True),  # One class is lost.
        (SURVEY, [(9, 17, 0)] + [(90, 90, 1)] * 99, False),  # One stray label.
        (SURVEY, [(9, 17, 0)] + [(90, 90, 0)] * 9, False),
        (SURVEY, [(9, 17, 0), (2000, 2000, 1), (2000, 2000, 1)], False),  # Tiles would shrink too.
    ],
)
def test_tiles_are_chosen_where_they_save_the_objects(size, objects, tiled, recwarn):
    assert choose_tiles(Recipe(), photo(size, objects)).tiled == tiled
    assert len(recwarn) == tiled


@pytest.mark.parametrize(
    ("size", "names", "path", "paper"),
    [
        ((2000, 1500), VISDRONE, "/a.jpg", "VisDrone"),
        ((2000, 1500), ["ignored regions", *VISDRONE, "others"], "/a.jpg", "VisDrone"),
        (HD, ["0", "1"], "/VisDrone2019-DET-train/images/a.jpg", "VisDrone"),
        (SURVEY, VISDRONE, "/VisDrone/a.jpg", None),
        ((800, 800), sorted(coco.AITOD_CLASSES), "/a.jpg", "AI-TOD"),
        (SURVEY, sorted(coco.AITOD_CLASSES), "/a.jpg", None),
        (UHD, ["UAV"], "/JPEGImages/010/a.jpg", "Det-Fly"),
        (UHD, ["drone"], "/Det-Fly/images/a.jpg", "Det-Fly"),
        (UHD, ["drone"], "/images/a.jpg", None),
        (HD, ["drone"], "/DUT_Anti_UAV/images/a.jpg", "DUT Anti-UAV"),
        (HD, ["UAV"], "train/img/a.jpg", "DUT Anti-UAV"),
        (HD, ["UAV"], "/on-duty/img/a.jpg", None),
        (HD, ["object"], "/train/UAVSwarm-01/img1/a.jpg", "UAVSwarm"),
    ],
)
def test_the_papers_sets_keep_their_recipes(size, names, path, paper, tmp_path_factory):
    root = tmp_path_factory.mktemp("sets")
    (root / "train" / "xml").mkdir(parents=True)
    with pytest.warns(DataWarning, match=paper or "tiled=false"):
        recipe = choose_tiles(Recipe(size=320), photo(size, [(6, 6, 0)], names, root / path))
    assert recipe.tiled == (paper is None)


@pytest.mark.parametrize("recipe", [Recipe(tiled=True), Recipe(scene_tile=1024)])
def test_a_recipe_that_has_tiles_stays(recipe, recwarn):
    assert choose_tiles(recipe, photo(SURVEY, [(9, 17, 0)])) == recipe
    assert not recwarn


@pytest.mark.parametrize("name", ["tiled", "scene_tile"])
@pytest.mark.parametrize("value", [0, "0", 1])
def test_a_stated_option_is_obeyed(name, value):
    assert not may_choose_tiles({name: value}, None)
    assert may_choose_tiles({"size": 320, name: None}, None)


@pytest.fixture
def survey(tmp_path_factory, monkeypatch, blank_plots):
    """Has objects that a size of 64 would ruin, and gives the nano models whole images."""
    for name in ("hsf-detr-nano", "autouavformer-nano"):
        whole = PRESETS[name].recipe.replace(tiled=False)
        monkeypatch.setitem(PRESETS, name, PRESETS[name]._replace(recipe=whole))
    data = tmp_path_factory.mktemp("survey") / "set"
    write_synthetic_set(data, train=4, val=1, size=(160, 160))
    with editing(data, "train") as content:
        for row in content["annotations"]:
            row["bbox"][2:] = 6, 6
    return data


def test_runs_resume_as_they_began_and_fine_tuning_chooses_anew(survey, monkeypatch):
    def is_tiled(name, **options):
        options = LEAN_RUN | {"epochs": 1, "batch_size": 4} | options
        result = train(survey, "hsf-detr-nano", survey.parent / name, **options)
        return Detector.load(result.weights, runner="torch").inference.tiled

    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(job, "choose_tiles", lambda recipe, _: recipe)
        assert not is_tiled("old")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "stretching")
        assert not is_tiled("old", resume=True)
    with pytest.warns(DataWarning, match="tiled=false"):
        assert is_tiled("new", weights=survey.parent / "old")
    assert is_tiled("new", weights=survey.parent / "old", resume=True)


@pytest.mark.parametrize(
    ("options", "saved", "tiled"),
    [({}, False, True), ({"tiled": False}, False, False), ({}, True, False)],
)
def test_a_search_chooses_as_training_does(survey, options, saved, tiled, monkeypatch, recwarn):
    def stop(prepared, _):
        raise StopIteration(prepared.recipe.tiled)

    monkeypatch.setattr(search_run, "hold_out", stop)
    out = survey.parent / "search"
    if saved:
        state = json.loads((Path(__file__).parents[1] / "released" / "search.json").read_text())
        state["settings"]["tiled"] = False
        out.mkdir()
        (out / "search.json").write_text(json.dumps(state))
    with pytest.raises(StopIteration) as stopped:
        search_run.search(
            survey, "autouavformer-nano", out, resume=saved, size=64, **TINY_AUTOUAVFORMER | options
        )
    assert stopped.value.value == tiled
