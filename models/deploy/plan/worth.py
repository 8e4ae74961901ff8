"""Tells whether files will use plans often enough to repay the making of them."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from uavkernels.data.images import stated_size
from uavkernels.data.sources import is_video
from uavkernels.errors import InputError

# Making a plan costs about as much as it saves on this many photos.
PHOTOS_FOR_A_PLAN = 3
SAMPLED_PHOTOS = 300  # No more files are opened to tell.


def has_too_many_sizes(paths: Sequence[Path]) -> bool:
    """Return whether so few photos share a size that fitted tiles run faster with no plans."""
    if any(map(is_video, paths)):
        return False
    sample, sizes = paths[:SAMPLED_PHOTOS], set()
    for path in sample:
        with suppress(InputError):  # It is reported when its turn comes.
            sizes.add(stated_size(path))
    return len(sizes) > 1 and PHOTOS_FOR_A_PLAN * len(sizes) > len(sample)
