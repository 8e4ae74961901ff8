"""The search for a front of accuracy against latency."""

import copy
import csv
import itertools
import json
import math
from random import Random
from types import SimpleNamespace

import pytest
import torch

from uavkernels.data.splits import DataSet
from uavkernels.data.synthetic import write_synthetic_set
from uavkernels.errors import DataWarning
from uavkernels.models import Detector, create_model, evaluate, export, train
from uavkernels.models.networks.decoders.queries import QuerySelection
from uavkernels.models.tensor_file import read_tensors, write_tensors
from uavkernels.models.training.checkpoint import Checkpoint
from uavkernels.search import SearchSettings, search
from uavkernels.search.budget import Budget
from uavkernels.search.distillation import Student, Teacher
from uavkernels.search.evolution import Candidate, breed
from uavkernels.search.fitness import estimating_statistics
from uavkernels.search.front import best_within, front_of, propose_for_front
from uavkernels.search.settings import search_preset
from uavkernels.search.space import size_genes
from uavkernels.search.stopwatch import Stopwatch

from ..data.ground_sets import grid, lattice, painted, polygons, write_labels, write_raster

NANO = "autouavformer-nano"
SPACE = search_preset(NANO)[0]


def candidate(architecture, ap, latency_ms, generation=0):
    figures = {"parameters": 1, "ap": ap, "ap50": ap, "latency_ms": latency_ms}
    return Candidate(generation=generation, architecture=architecture, **figures)


def test_the_front_has_those_that_no_faster_one_equals():
    figures = [(0.5, 4), (0.3, 2), (0.5, 5), (0.1, 1), (0.2, 2), (0.25, 3), (0.6, 9)]
    candidates = [candidate(SPACE.sample(Random(n)), *pair) for n, pair in enumerate(figures)]
    front = [(own.ap, own.latency_ms) for own in front_of(candidates)]
    assert front == [(0.1, 1), (0.3, 2), (0.5, 4), (0.6, 9)]
    assert [best_within(candidates, ms).ap for ms in (0.5, 2, 8, math.inf)] == [0.1, 0.3, 0.5, 0.6]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, math.inf),
        ({"front": True}, 12),
        ({"front": True, "max_latency_ms": 20}, 20),
        ({"min_speedup": 1.5}, 8),
        ({"min_speedup": 1.5, "max_latency_ms": 5}, 5),
    ],
)
def test_the_tighter_limit_holds(options, expected):
    assert SearchSettings(**options).limit_ms(12) == expected


def test_breeding_beats_random_search_at_each_speed():
    def judged(architectures, generation):
        """Every size costs time, but only every other one helps."""
        for architecture in architectures:
            genes, choices = size_genes(architecture.sizes), SPACE.size_choices
            levels = [choices[n].index(gene) / (len(choices[n]) - 1) for n, gene in genes.items()]
            yield candidate(architecture, sum(levels[::2]), 5 + sum(levels), generation)

    random = Random(0)
    at_random = list(judged(breed(SPACE, [], [], 40, bool, random), 0))
    bred = at_random[:10]
    for generation in (1, 2, 3):
        bred += judged(propose_for_front(SPACE, bred, 10, (11, 11), bool, random), generation)
    assert len({own.architecture for own in bred}) == 40
    for limit in (9.5, 11):
        assert best_within(bred, limit).ap > best_within(at_random, limit).ap + 0.5


def test_breeding_ends_when_the_space_or_the_budget_has_no_more():
    history = [candidate(SPACE.smallest(), 0.1, 1)]
    assert propose_for_front(SPACE, history, 2, (1, 1), lambda _: False, Random(0)) == []
    single = SPACE.model_validate({name: own[:1] for name, own in SPACE.model_dump().items()})
    assert propose_for_front(single, history, 2, (1, 1), bool, Random(0)) == []


@pytest.fixture
def clock(monkeypatch):
    """Its `taking` makes a detector that takes each of some seconds in turn."""

    def taking(*seconds):
        turns = itertools.cycle(seconds)

        def find(*_):
            clock.now += next(turns) * clock.pace
            return []

        return SimpleNamespace(find=find, runner=SimpleNamespace(gpu_pixels=None))

    clock = SimpleNamespace(now=0.0, pace=1.0, taking=taking)
    clocks = SimpleNamespace(perf_counter=lambda: clock.now, thread_time=lambda: clock.now)
    for module in ("uavkernels.timing", "uavkernels.search.stopwatch"):
        monkeypatch.setattr(f"{module}.time", clocks)
    return clock


def test_a_machine_that_slows_down_leaves_the_latencies_as_they_were(dataset, clock):
    watch = Stopwatch(clock.taking(0.010), DataSet(dataset).for_scoring(None, None))
    clock.pace = 3.0
    assert (watch.reference_ms, watch.latency_ms(clock.taking(0.004))) == (10, 4)


def test_a_rare_second_look_is_left_out_of_a_latency_and_a_usual_one_is_not(dataset, clock):
    watch = Stopwatch(clock.taking(0.010), DataSet(dataset).for_scoring("train", None), frames=4)
    rare, usual = clock.taking(0.004, 0.004, 0.004, 0.02), clock.taking(0.004, 0.02)
    assert (watch.latency_ms(rare), watch.latency_ms(usual)) == (4, 12)
    assert watch.latency_ms(rare, trimmed=0) == 8


@pytest.mark.usefixtures("blank_plots")
@pytest.mark.filterwarnings("ignore::uavkernels.errors.DataWarning")
def test_any_model_of_a_front_is_ordinary_weights(tmp_path, monkeypatch):
    data, out = tmp_path / "set", tmp_path / "search"
    write_synthetic_set(data, train=8, val=2, size=(96, 96))
    # Only the smallest is quick, and even that one is too slow once the search has begun.
    monkeypatch.setattr(Budget, "latency_ms", lambda _, own: 1e5 * (1 + (own != SPACE.smallest())))
    monkeypatch.setattr(Budget, "refuse_if_impossible", lambda _: None)
    short = {"size": 64, "batch_size": 2, "progress": False}
    options = {"supernet_epochs": 2, "finetune_epochs": 1, "population": 2, "generations": 1}
    with pytest.warns(DataWarning, match="so the fastest wins"):
        result = search(
            data, NANO, out, fitness_share=0.3, calibration_inputs=2, **short, **options
        )
    assert len(result.candidates) == 4
    assert result.winner.architecture == result.front[0].architecture == SPACE.smallest()
    with (out / "front.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["weights"] for row in rows] == [own.weights for own in result.front]
    assert (out / "front.png").exists()

    weights = out / result.front[0].weights
    assert evaluate(data, weights, progress=False).ap == result.front[0].val_ap
    again = train(data, out=tmp_path / "again", weights=weights, epochs=1, **short)
    taken, *tuned = map(Detector.load, (weights, result.finetuned.weights, again.weights))
    assert (taken.model.config.input_scale, taken.model.config.neck_width) == (0.5, 32)
    for detector in tuned:
        assert detector.model.config == taken.model.config
        assert detector.inference.scale == taken.inference.scale <= 0.5
    assert search(data, NANO, out, resume=True, progress=False).front == result.front


@pytest.mark.usefixtures("blank_plots")
@pytest.mark.filterwarnings("ignore::uavkernels.errors.DataWarning")
@pytest.mark.slow
def test_a_search_on_rasters_keeps_their_ground_resolution(tmp_path):
    boxes, places = lattice(stop=128, pitch=48, side=12), [grid(shift=(n, 0)) for n in (0, 50, 100)]
    features = [feature for place in places for feature in polygons(boxes, place, label="tree")]
    for number, place in enumerate(places):
        write_raster(tmp_path / f"set/{number}.tif", painted(boxes, 128), place)
    labels = write_labels(tmp_path / "set/trees.geojson", features)
    options = {"supernet_epochs": 1, "finetune_epochs": 1, "population": 2, "generations": 0}
    options |= {"size": 64, "batch_size": 2, "calibration_inputs": 2, "input_scales": 0.5}
    result = search(labels, NANO, tmp_path / "search", progress=False, **options)
    for weights in (result.finetuned.weights, result.folder / result.front[0].weights):
        assert Detector.load(weights).inference.ground_resolution == pytest.approx(0.1, 1e-3)


@pytest.mark.usefixtures("blank_plots")
@pytest.mark.filterwarnings("ignore::uavkernels.errors.DataWarning")
def test_a_fast_winner_learns_from_the_model_at_the_presets_speed(tmp_path, monkeypatch):
    data, out = tmp_path / "set", tmp_path / "search"
    write_synthetic_set(data, train=8, val=2, size=(96, 96))

    def latency_ms(budget, own):
        return budget.stopwatch.reference_ms / (1 + (own == SPACE.smallest()))

    # With no lead for the preset's architecture, luck would decide whether there is a teacher.
    options = {"min_speedup": 1.5, "least_gain": 2, "finetune_rate": 0.25, "fitness_share": 0.3}
    options |= {"supernet_epochs": 1, "finetune_epochs": 1, "population": 2, "generations": 0}
    options |= {"size": 64, "batch_size": 2, "calibration_inputs": 2, "progress": False}
    monkeypatch.setattr(Budget, "latency_ms", latency_ms)
    queries, usual = set(), QuerySelection.forward

    def select(selection, *arguments):
        queries.add((selection.training, selection.config.num_queries))
        return usual(selection, *arguments)

    monkeypatch.setattr(QuerySelection, "forward", select)
    result = search(data, NANO, out, **options)
    winner, teacher = (Detector.load(own.weights) for own in (result.finetuned, result.teacher))
    assert (winner.model.config.neck_width, teacher.model.config.neck_width) == (32, 64)
    assert winner.model.config.num_queries == 20
    assert queries == {(True, 40), (False, 40), (False, 20)}
    assert evaluate(data, out, progress=False).ap == result.finetuned.scores.ap
    assert (result.teacher.steps, result.finetuned.steps) == (2, 2)
    for folder, is_taught in ((out, True), (out / "teacher", False)):
        assert ("loss_distillation" in (folder / "metrics.jsonl").read_text()) == is_taught
        assert json.loads((folder / "run.json").read_text())["learning_rate"] == 0.25 * 0.006

    # Earlier releases saved the supernet's rate with the winner.
    tensors, saved = read_tensors(path := out / "checkpoint.safetensors", Checkpoint)
    write_tensors(path, tensors, saved.replace(settings=saved.settings | {"learning_rate": 0.006}))
    assert search(data, NANO, out, resume=True, progress=False) == result


def test_distillation_draws_a_students_maps_to_its_teachers():
    torch.manual_seed(0)
    teacher, images = create_model(NANO, sr_weight=0), torch.rand(2, 3, 64, 64)
    norms = [own for own in teacher.eval().modules() if isinstance(own, torch.nn.BatchNorm2d)]
    with torch.no_grad(), estimating_statistics(norms):
        teacher.encode(images)
    maps = [level.detach() for level in teacher.encode(images)]
    judge = Teacher(copy.deepcopy(teacher))
    assert judge.loss(maps, images) < 1e-3
    others = [(level + 1).requires_grad_() for level in maps]
    judge.loss(others, images).backward()
    assert all((level.grad > 0).all() for level in others)

    small = create_model(NANO, architecture=SPACE.smallest(), sr_weight=0)
    student = Student(small, copy.deepcopy(teacher))
    assert student.state_dict().keys() == small.state_dict().keys()
    for name, tensor in student.state_dict().items():
        source = teacher if name.startswith("decoder.") else small
        assert torch.equal(tensor, source.state_dict()[name])


@pytest.mark.usefixtures("blank_plots")
@pytest.mark.filterwarnings("ignore::uavkernels.errors.DataWarning")
@pytest.mark.slow
def test_a_model_of_a_front_exports_with_its_scale(tmp_path):
    write_synthetic_set(data := tmp_path / "set", train=8, val=2, size=(96, 96))
    options = {"supernet_epochs": 4, "population": 2, "generations": 0, "fitness_share": 0.3}
    options |= {"size": 64, "batch_size": 2, "calibration_inputs": 2, "progress": False}
    options |= {"input_scales": 0.75, "neck_widths": 32, "query_counts": 20}
    for stage in ("supernet", "evolve"):
        result = search(data, NANO, tmp_path / "search", stage=stage, **options)
    weights = result.folder / result.front[0].weights
    exported = export(weights, tmp_path / "model.onnx").path
    detectors = [Detector.load(own) for own in (weights, exported)]
    assert detectors[0].inference == detectors[1].inference
    assert detectors[1].inference.scale <= 0.75
    image = next(iter(DataSet(data).for_scoring("val", None).images()))
    (ours,), (theirs,) = (own.predict(image, 0.005) for own in detectors)
    assert len(ours.scores) > 0
    assert theirs.xyxy[0] == pytest.approx(ours.xyxy[0], abs=0.1)
    assert theirs.scores[0] == pytest.approx(ours.scores[0], abs=1e-3)
