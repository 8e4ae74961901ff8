import csv
import json
import re
import shutil
import signal
import time

import pytest
import torch
from safetensors.torch import load_file

from uavkernels.data.synthetic import write_synthetic_set
from uavkernels.errors import DataWarning, InputError
from uavkernels.models import Detector
from uavkernels.search import search

from ..helpers import LATER_OPTIONS, TINY_AUTOUAVFORMER, as_assignments
from .forks import exit_status, exit_statuses_of_two_ranks, started

OPTIONS = {
    **TINY_AUTOUAVFORMER,
    "size": 96,
    "batch_size": 2,
    "supernet_epochs": 10,
    "finetune_epochs": 2,
    "mosaic": 0,
    "population": 3,
    "parents": 2,
    "generations": 2,
    "fitness_share": 0.3,
    "calibration_inputs": 4,
    "front": False,  # Timings would decide the outcome.
}


def run(data, out, **options):
    return search(data, "autouavformer-nano", out, progress=False, **OPTIONS | options)


def command(data, out, *extra):
    return [
        "search",
        str(data),
        "--model=autouavformer-nano",
        f"--out={out}",
        *as_assignments(OPTIONS),
        *extra,
    ]


def table(folder):
    """Less the latencies, which are measurements."""
    with (folder / "candidates.csv").open(newline="") as file:
        return [row | {"latency_ms": None} for row in csv.DictReader(file)]


def assert_same_outcome(folder, other):
    assert table(folder) == table(other)
    weights = [load_file(place / "best.safetensors") for place in (folder, other)]
    torch.testing.assert_close(*weights, rtol=0, atol=0)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("search") / "set"
    write_synthetic_set(folder, train=12, val=2, size=(96, 96))
    return folder


@pytest.fixture(scope="module")
def unbroken(data):
    """One process with one thread, a stage at a time. It leaves a copy with only the supernet."""
    threads, out = torch.get_num_threads(), data.parent / "unbroken"
    torch.set_num_threads(1)
    try:
        assert run(data, out, stage="supernet").candidates == []
        shutil.copytree(out, data.parent / "supernet-only")
        with pytest.raises(InputError, match="run the evolve stage first"):
            run(data, out, stage="finetune")
        assert run(data, out, stage="evolve").finetuned is None
        return run(data, out, stage="finetune")
    finally:
        torch.set_num_threads(threads)


def test_a_search_leaves_its_winner_a_table_and_a_plot(unbroken):
    rows = table(unbroken.folder)
    assert [row["generation"] for row in rows] == list("000111222")
    assert len({row["architecture"] for row in rows}) == 9
    assert len({row["ap"] for row in rows}) > 1
    assert (unbroken.folder / "candidates.png").stat().st_size > 0
    model, winner = Detector.load(unbroken.finetuned.weights).model, unbroken.candidates[0]
    assert model.config == model.config.replace(architecture=winner.architecture)
    assert model.sr is None
    assert sum(p.numel() for p in model.parameters()) == winner.parameters
    assert winner.ap == max(float(row["ap"]) for row in rows)
    assert unbroken.finetuned.scores.split == "val"


def test_a_search_killed_in_each_stage_resumes_to_the_same_winner(data, unbroken, tmp_path):
    arguments = command(data, tmp_path, "--resume")
    for sign in ("supernet/run.json", "candidates.csv", "checkpoint.safetensors"):
        with started(arguments) as process:
            while process.is_alive() and not (tmp_path / sign).exists():
                time.sleep(0.01)
        assert process.exitcode == -signal.SIGKILL
    with started(arguments) as process:
        assert exit_status(process) == 0
    assert_same_outcome(tmp_path, unbroken.folder)


def test_two_ranks_find_the_same_winner_from_the_same_supernet(data, unbroken, tmp_path):
    shutil.copytree(data.parent / "supernet-only", tmp_path / "two")
    assert exit_statuses_of_two_ranks(command(data, tmp_path / "two", "--resume")) == [0, 0]
    assert_same_outcome(tmp_path / "two", unbroken.folder)


@pytest.mark.usefixtures("blank_plots")
def test_a_trained_supernet_can_be_searched_under_another_budget(data, unbroken, tmp_path):
    shutil.copytree(data.parent / "supernet-only", tmp_path / "again")
    with pytest.raises(InputError, match="saved with sampling uniform, not max"):
        run(data, tmp_path / "again", resume=True, sampling="max")
    result = run(data, tmp_path / "again", resume=True, max_parameters=400_000, generations=0)
    assert [candidate.parameters <= 400_000 for candidate in result.candidates] == [True] * 3


def test_a_search_that_names_no_later_option_has_their_defaults(data, unbroken, tmp_path):
    path = shutil.copytree(unbroken.folder, tmp_path / "copy") / "search.json"
    path.write_text(text := re.sub(rf'"({"|".join(LATER_OPTIONS)})": .*,', "", path.read_text()))
    assert "precision" not in text
    run(data, path.parent, resume=True)
    assert_same_outcome(path.parent, unbroken.folder)


def test_a_finished_search_is_neither_overwritten_nor_resumed_with_other_settings(data, unbroken):
    with pytest.raises(InputError, match=r"search\.json is from an earlier run"):
        run(data, unbroken.folder)
    with pytest.raises(InputError, match="saved with population 3, not 4"):
        run(data, unbroken.folder, resume=True, population=4)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda text: text[:100], "cut off"),
        (lambda text: text.replace('"format_version": 1', '"format_version": 2'), "version 2"),
        (lambda text: text.replace('"plan": {', '"plan": 1, "settings": {'), "damaged"),
        (lambda text: text.replace('"plan"', '"plot": 1, "plan"'), "in plot; upgrade"),
    ],
)
def test_a_bad_state_file_is_named(data, unbroken, tmp_path, spoil, message):
    (tmp_path / "search.json").write_text(spoil((unbroken.folder / "search.json").read_text()))
    with pytest.raises(InputError, match=rf"search\.json.*{message}"):
        run(data, tmp_path, resume=True)


@pytest.mark.usefixtures("blank_plots")
def test_minutes_become_a_saved_plan_and_budgets_hold(data, tmp_path):
    options = {name: value for name, value in OPTIONS.items() if not name.endswith("epochs")}
    options |= {"max_parameters": 400_000, "max_latency_ms": 1e6, "generations": 1}
    with pytest.warns(DataWarning, match="too few for this search|scored the same"):
        result = search(data, "autouavformer-nano", tmp_path, minutes=0.01, **options)
    plan = json.loads((tmp_path / "search.json").read_text())["plan"]
    assert plan["finetune_steps"] == result.finetuned.steps
    assert len(result.candidates) == 6
    assert all(0 < c.latency_ms < 1e6 and c.parameters <= 400_000 for c in result.candidates)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_parameters": 1000}, "no candidate has from.*the space spans"),
        ({"min_parameters": 10**9, "max_parameters": 10**10}, "no candidate has from"),
        ({"max_latency_ms": 1e-6}, "no candidate meets max_latency_ms"),
        ({"min_parameters": 440_001, "max_parameters": 440_002}, "found no candidate"),
        ({"minutes": 1}, "not both"),
        ({"head_counts": 5}, "must divide"),
        ({"stage": "evolve"}, "run the supernet stage first"),
        ({"stage": "polish"}, "stage must be one of"),
        ({"epochs": 3}, "supernet_epochs"),
        ({"freeze": "backbone"}, "freeze is not an option of a search"),
        ({"query_counts": 20}, "give num_queries to fix that size or query_counts"),
        ({"backbone": "hgnetv2_nano", "p3_widths": 8}, "p3_widths needs backbone=plain_nano"),
        ({"mkcd": False, "neck_widths": 32}, "neck_widths needs mkcd=true"),
        ({"tiled": False, "input_scales": 0.5}, "needs tiled=true"),
    ],
)
def test_an_impossible_search_is_refused_before_anything_is_written(
    data, tmp_path, options, message
):
    with pytest.raises(InputError, match=message):
        run(data, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_hsf_detr_cannot_be_searched(data):
    with pytest.raises(InputError, match="no search space"):
        search(data, "hsf-detr")
