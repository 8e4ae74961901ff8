"""The front of accuracy against latency, and the breeding of candidates that may improve it."""

import math
from collections.abc import Callable, Sequence
from random import Random

import numpy as np

from uavkernels.models.networks.architecture import Architecture
from uavkernels.search.evolution import Candidate, breed, ranked
from uavkernels.search.space import SearchSpace, size_genes

CHILDREN_PER_PLACE = 100
SHARE_AT_THE_LIMIT = 0.25  # Of a generation. The others aim at latencies all along the front.
REACH = 1.2  # The front is bred up to this many times the limit, or the reference's latency.
RIDGE = 1.0


def front_of(candidates: Sequence[Candidate]) -> list[Candidate]:
    """Return those that are more accurate than every faster one, the fastest first."""
    front: list[Candidate] = []
    for candidate in sorted(ranked(candidates), key=lambda own: own.latency_ms):
        if not front or candidate.ap > front[-1].ap:
            front.append(candidate)
    return front


def best_within(candidates: Sequence[Candidate], limit_ms: float) -> Candidate:
    """Return the most accurate candidate that is fast enough, or if none is, the fastest."""
    front = front_of(candidates)
    return [front[0], *(own for own in front if own.latency_ms <= limit_ms)][-1]


def propose_for_front(
    space: SearchSpace,
    history: Sequence[Candidate],
    population: int,
    latencies: tuple[float, float],
    fits: Callable[[Architecture], bool],
    random: Random,
) -> list[Architecture]:
    """Breed many children, and keep for each of some latencies the one that promises most.

    Scoring is dear and noisy, so a linear model of the scores so far forecasts each child's.

    Args:
        space: Where the children come from.
        history: The candidates so far, at least one.
        population: The most children to return.
        latencies: The user's limit, and the latency of the model's own architecture.
        fits: Says whether an architecture may be scored.
        random: The source of random choices.

    Returns:
        New architectures.
    """
    latest = [own for own in history if own.generation == history[-1].generation]
    parents = [own.architecture for own in (*front_of(history), *latest)]
    tried = [own.architecture for own in history]
    children = breed(space, parents, tried, CHILDREN_PER_PLACE * population, lambda _: True, random)
    if not children:
        return []
    known, new = _features(space, tried), _features(space, children)
    measured = np.log([own.latency_ms for own in history])
    log_latencies = _forecast(known, measured, new, np.ones(len(history)))

    at_the_limit = math.ceil(SHARE_AT_THE_LIMIT * population)
    slowest = min(measured.max(), math.log(REACH * max(latencies)))
    aims = [math.log(latencies[0])] * at_the_limit
    aims += np.linspace(measured.min(), slowest, population - at_the_limit + 1)[1:].tolist()
    chosen: list[Architecture] = []
    for aim in aims:
        # Each place weighs the history at random, so that a doubtful gene is tried both ways.
        weights = np.array([random.expovariate(1) for _ in history])
        aps = _forecast(known, np.array([own.ap for own in history]), new, weights)
        by_promise = np.lexsort((-aps, np.maximum(log_latencies, aim)))
        fresh = (children[index] for index in by_promise if children[index] not in chosen)
        if (child := next(filter(fits, fresh), None)) is None:
            break
        chosen.append(child)
    return chosen


def _features(space: SearchSpace, architectures: Sequence[Architecture]) -> np.ndarray:
    """Return whether each gene is at least each of its choices, so that neighbours are alike."""
    choices = space.model_dump(exclude_none=True)
    rows = []
    for own in architectures:
        genes = size_genes(own.sizes) | {
            "depths": own.depth,
            "mlp_ratios": sum(own.mlp_ratios) / own.depth,
            "head_counts": sum(own.heads) / own.depth,
            "encoder_widths": own.width,
            "stage_counts": own.stages,
        }
        rows.append([gene >= step for name, gene in genes.items() for step in choices[name]])
    return np.array(rows, float)


def _forecast(
    known: np.ndarray, values: np.ndarray, new: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """Fit a weighted ridge regression to the known features, and return its values for new ones."""
    centre, level = np.average(known, 0, weights), np.average(values, weights=weights)
    weighted = (known - centre).T * weights
    gram = weighted @ (known - centre) + RIDGE * np.eye(known.shape[1])
    return level + (new - centre) @ np.linalg.solve(gram, weighted @ (values - level))
