"""What stays of a fine and a coarse pass."""

import numpy as np
import pytest

from uavkernels.data.dataset import DetectionArrays
from uavkernels.runtime.merging import add_coarse_pass

LARGE = (0, 0, 300, 200)


def merged(fine, coarse):
    """Each detection is a box, a score and a label."""

    def arrays(rows):
        table = np.array([(*box, score, label) for box, score, label in rows]).reshape(-1, 6)
        return DetectionArrays(table[:, :4], table[:, 4], table[:, 5].astype(int))

    found = add_coarse_pass(arrays(fine), arrays(coarse), 128)
    return {(tuple(box), score, label) for box, score, label in zip(*found, strict=True)}


def test_a_large_object_takes_the_place_of_its_rotors_and_halves():
    parts = [((0, 0, 40, 20), 0.8, 0), ((265, -4, 305, 20), 0.5, 0), ((0, 0, 140, 140), 0.6, 0)]
    beside = ((310, 0, 330, 20), 0.4, 0)
    assert merged([*parts, beside], [(LARGE, 0.7, 0)]) == {(LARGE, 0.8, 0), beside}


def test_a_coarse_pass_adds_no_small_objects():
    assert merged([], [((0, 0, 40, 40), 0.9, 0), (LARGE, 0.2, 1)]) == {(LARGE, 0.2, 1)}


@pytest.mark.parametrize(("count", "score"), [(2, 0.3), (20, 0.3), (20, 0.7)])
def test_a_box_around_a_flock_leaves_its_surer_birds(count, score):
    birds = [((14 * i, 50, 14 * i + 10, 60), 0.8, 0) for i in range(count)]
    assert merged(birds, [(LARGE, score, 0)]) >= set(birds)


def test_in_the_shared_range_the_fine_box_stays_unless_it_is_far_weaker():
    tight, loose = (4, 4, 96, 96), (0, 0, 100, 100)
    assert merged([(tight, 0.7, 0)], [(loose, 0.8, 0)]) == {(tight, 0.8, 0)}
    assert merged([(tight, 0.1, 0)], [(loose, 0.8, 0)]) == {(loose, 0.8, 0)}


def test_only_the_best_fine_box_takes_a_coarse_ones_score():
    best, other = ((4, 4, 96, 96), 0.7, 0), ((40, 0, 100, 100), 0.5, 0)
    assert merged([best, other], [((0, 0, 100, 100), 0.8, 0)]) == {(best[0], 0.8, 0), other}


def test_two_objects_side_by_side_do_not_become_one():
    pair = [((0, 0, 70, 40), 0.8, 0), ((80, 0, 150, 40), 0.75, 0)]
    assert merged(pair, [((8, 0, 140, 40), 0.55, 0)]) == set(pair)
