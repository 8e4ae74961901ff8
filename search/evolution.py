"""Proposes each generation from the candidates scored so far. It keeps no state of its own."""

from collections.abc import Callable, Iterable, Sequence
from random import Random

from uavkernels.models.networks.architecture import Architecture, ArchitectureText
from uavkernels.search.space import SearchSpace, crossover
from uavkernels.settings import Settings

ATTEMPTS = 250  # For each operator and generation, or five for each child if that is more.
PARENT_REDRAWS = 50
MAX_SHRINK_STEPS = 30


class Candidate(Settings):
    generation: int
    architecture: ArchitectureText
    parameters: int
    ap: float
    ap50: float
    latency_ms: float


def ranked(candidates: Sequence[Candidate]) -> list[Candidate]:
    """Best first. Ties go to the smaller model, and never depend on order or on a timing."""
    return sorted(candidates, key=lambda c: (-c.ap, c.parameters, c.architecture))


def propose(
    space: SearchSpace,
    history: Sequence[Candidate],
    population: int,
    parents: int,
    fits: Callable[[Architecture], bool],
    random: Random,
) -> list[Architecture]:
    """Return new children of the most accurate candidates so far."""
    best = [candidate.architecture for candidate in ranked(history)[:parents]]
    return breed(space, best, [own.architecture for own in history], population, fits, random)


def breed(
    space: SearchSpace,
    best: Sequence[Architecture],
    earlier: Iterable[Architecture],
    population: int,
    fits: Callable[[Architecture], bool],
    random: Random,
) -> list[Architecture]:
    """Half mutants and half crossovers of the best, topped up at random; none an earlier one.

    There are fewer than `population` only if the budget leaves no more to find.
    """
    tried = set(earlier)
    chosen: list[Architecture] = []

    def fill(count: int, make: Callable[[], Architecture]) -> None:
        goal = len(chosen) + count
        for _ in range(max(ATTEMPTS, 5 * count)):
            if len(chosen) == goal:
                return
            architecture = make()
            if architecture not in tried and fits(architecture):
                chosen.append(architecture)
            tried.add(architecture)

    def cross() -> Architecture:
        for _ in range(PARENT_REDRAWS):
            first, second = random.choices(best, k=2)
            if first.depth == second.depth:
                break
        return crossover(first, second, random)

    def small() -> Architecture:
        architecture = space.sample(random)
        for _ in range(random.randint(1, MAX_SHRINK_STEPS)):
            architecture = space.shrink(architecture, random)
        return architecture

    if best:
        fill(population // 2, lambda: space.mutate(random.choice(best), random))
        fill(population // 2, cross)
    fill(population - len(chosen), lambda: space.sample(random))
    fill(population - len(chosen), small)  # A tight budget leaves too few for chance to find.
    fill(population - len(chosen), space.smallest)
    return chosen
