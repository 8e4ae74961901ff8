"""Finds images that stand in several splits under different paths."""

import os
from collections import defaultdict
from collections.abc import Iterable, Mapping

from uavkernels.files import digest


def identical_across(splits: Mapping[str, Iterable[str]]) -> list[list[str]]:
    """Return the groups of equal files that span splits, given each split's paths."""
    files = [(name, path) for name, own in splits.items() for path in own if os.path.isfile(path)]
    for key in (os.path.getsize, digest):  # Only files of one size are read.
        groups = defaultdict(list)
        for name, path in files:
            groups[key(path)].append((name, path))
        spanning = [group for group in groups.values() if len({name for name, _ in group}) > 1]
        files = [file for group in spanning for file in group]
    return [[path for _, path in group] for group in spanning]
