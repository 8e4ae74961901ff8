def triples(levels: list[int]) -> list[tuple[int, int, int]]:
    """Each level's height, width and points, from the flat list that a registered op can take."""
    return [(levels[i], levels[i + 1], levels[i + 2]) for i in range(0, len(levels), 3)]
