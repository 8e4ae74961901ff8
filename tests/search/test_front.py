"""The search for a front of accuracy against latency."""

import csv
import math
from random import Random
from types import SimpleNamespace

import pytest

from uavkernels.data.splits import DataSet
from uavkernels.data.synthetic import write_synthetic_set
from uavkernels.errors import DataWarning
from uavkernels.models import Detector, evaluate, train
from uavkernels.search import SearchSettings, search
from uavkernels.search.budget import Budget
from uavkernels.search.evolution import Candidate, breed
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


def test_a_machine_that_slows_down_leaves_the_latencies_as_they_were(dataset, monkeypatch):
    clock = SimpleNamespace(now=0.0, pace=1.0)

    def taking(seconds):
        def find(*_):
            clock.now += seconds * clock.pace
            return []

        return SimpleNamespace(find=find, runner=SimpleNamespace(gpu_pixels=None))

    clocks = SimpleNamespace(perf_counter=lambda: clock.now, thread_time=lambda: clock.now)
    for module in ("uavkernels.timing", "uavkernels.search.stopwatch"):
        monkeypatch.setattr(f"{module}.time", clocks)
    watch = Stopwatch(taking(0.010), DataSet(dataset).for_scoring(None, None))
    clock.pace = 3.0
    assert (watch.reference_ms, watch.latency_ms(taking(0.004))) == (10, 4)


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
