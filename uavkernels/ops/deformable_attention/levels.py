"""The levels of a feature pyramid, each with its height, width and sampling points."""

from typing import Any

from uavkernels.ops import checks


def checked_levels(shapes: Any, points: Any) -> list[tuple[int, int, int]]:
    """Check the arguments `shapes` and `points`, and return them as one triple for each level."""
    shapes = checks.as_list("shapes", shapes)
    points = checks.as_list("points", points, len(shapes))
    levels = []
    for i, (shape, count) in enumerate(zip(shapes, points, strict=True)):
        height, width = checks.as_list(f"shapes[{i}]", shape, 2)
        checks.check_count(f"shapes[{i}][0]", height)
        checks.check_count(f"shapes[{i}][1]", width)
        checks.check_count(f"points[{i}]", count, least=0)
        levels.append((height, width, count))
    return levels


def triples(levels: list[int]) -> list[tuple[int, int, int]]:
    """Return each level's triple from the flat list, which is what a registered op can take."""
    return [(levels[i], levels[i + 1], levels[i + 2]) for i in range(0, len(levels), 3)]
