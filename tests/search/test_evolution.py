from random import Random

import pytest

from uavkernels.search import SearchSettings, SearchSpace
from uavkernels.search.evolution import Candidate, propose, ranked
from uavkernels.search.plan import fit_evolution

SPACE = SearchSpace()


def size(architecture):
    return sum(architecture.mlp_ratios) * architecture.width


def evolve(fitness, generations, population=20, parents=4, fits=lambda _: True, space=SPACE):
    history = []
    for generation in range(generations):
        history += [
            Candidate(
                generation=generation,
                architecture=a,
                parameters=size(a),
                ap=fitness(a),
                ap50=0,
                latency_ms=0,
            )
            for a in propose(space, history, population, parents, fits, Random(generation))
        ]
    return history


def test_table_1_has_the_papers_number_of_candidates():
    space = SPACE.replace(depths=(1, 2, 3, 4, 5, 6))
    per_layer = len(space.mlp_ratios) * len(space.head_counts)
    total = (
        sum(per_layer**depth for depth in space.depths)
        * len(space.encoder_widths)
        * len(space.stage_counts)
    )
    assert total == pytest.approx(9.05e9, rel=1e-3)


def test_candidates_are_new_in_the_space_and_within_the_budget():
    history = evolve(size, 6, fits=lambda architecture: size(architecture) < 5000)
    assert len({candidate.architecture for candidate in history}) == len(history) == 120
    for a in (candidate.architecture for candidate in history):
        assert size(a) < 5000
        assert (a.depth in SPACE.depths, a.width in SPACE.encoder_widths) == (True, True)
        assert set(a.mlp_ratios) <= set(SPACE.mlp_ratios)
        assert set(a.heads) <= set(SPACE.head_counts)


def test_evolution_beats_random_search_where_fitness_has_structure():
    def fitness(architecture):
        return sum(m == 3 for m in architecture.mlp_ratios) + sum(
            h == 4 for h in architecture.heads
        )

    assert ranked(evolve(fitness, 15))[0].ap > ranked(evolve(fitness, 15, parents=0))[0].ap + 2


def test_ties_rank_the_same_in_any_order():
    history = evolve(lambda _: 0.5, 2)
    assert ranked(history) == ranked(history[::-1])
    assert ranked(history)[0].parameters == min(candidate.parameters for candidate in history)


def test_a_budget_that_only_the_smallest_meet_finds_them_all_and_ends():
    history = evolve(size, 3, fits=lambda a: size(a) == 256 and a.stages == 1)
    assert sorted(candidate.architecture.heads for candidate in history) == [
        (h,) for h in SPACE.head_counts
    ]


@pytest.mark.parametrize(
    ("seconds", "expected"),
    [
        (5000, (50, 20, 100)),
        (1000, (50, 9, 100)),
        (160, (20, 3, 100)),
        (60, (10, 3, 50)),
        (1, (10, 3, 16)),
    ],
)
def test_a_time_limit_cuts_generations_then_population_then_images(seconds, expected):
    assert fit_evolution(seconds, 1, 0.01, 100, SearchSettings())[:3] == expected
