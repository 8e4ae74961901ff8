"""The order in which images, or the tiles of large scenes, come up in training."""

from typing import NamedTuple

import numpy as np

from uavkernels.data.dataset import Split
from uavkernels.data.tiling import TileGrid

CACHE_BYTES = 2 << 30  # Of decoded images, over all workers.
BYTES_PER_PIXEL = 3
GROUP_BYTES = CACHE_BYTES // 8  # Every worker holds a group's scenes.
MAX_REPEATS = 4
GROUND_OF_AN_IMAGE = 512 * 512  # So many pixels of a raster count as one image.
# Samples are dealt into lanes by turns, and a mosaic's images all come from one lane. Workers are
# dealt samples by turns too, so if their number divides the lanes', each has whole lanes to itself.
LANES = 12
LEAST_DEPTH = 3  # Of a lane's earlier images, to choose a mosaic's three others from.


class View(NamedTuple):
    image: int
    origin: np.ndarray
    sides: np.ndarray  # Width and height.


class _Shuffles:
    """Keeps the latest few, as samples near the start of a pass reach back into the last."""

    def __init__(self, split: Split, seed: int) -> None:
        self.split, self.seed = split, seed
        self._kept: dict[int, np.ndarray] = {}

    def _shuffle(self, random: np.random.Generator) -> np.ndarray:
        raise NotImplementedError

    def _shuffled(self, number: int) -> np.ndarray:
        if number not in self._kept:
            if len(self._kept) > 2:
                del self._kept[min(self._kept)]
            self._kept[number] = self._shuffle(np.random.default_rng([self.seed, 1, number]))
        return self._kept[number]


class ImageOrder(_Shuffles):
    """Whole images, shuffled for each pass. If `balanced`, those with a rare class come up more.

    With `by_area`, so do those that are larger than most. The windows of a raster always come up
    by their area.
    """

    def __init__(
        self, split: Split, seed: int, balanced: bool, by_area: bool = False, lanes: int = LANES
    ) -> None:
        super().__init__(split, seed)
        views = np.ones(len(split), int)
        for index, patch in split.patches.items():
            views[index] = max(1, round(patch.used_pixels / GROUND_OF_AN_IMAGE))
        self.views_per_epoch = int(views.sum())
        repeats = self._repeats() if balanced else np.ones(len(split), int)
        if by_area:
            areas = split.sizes.prod(1)
            by_size = np.sqrt(areas / np.median(areas)).round().clip(1, MAX_REPEATS)
            repeats = np.maximum(repeats, by_size.astype(int))
        self._pass = np.arange(len(split)).repeat(repeats * views)
        fitting = CACHE_BYTES / (BYTES_PER_PIXEL * split.sizes.prod(1).mean())
        # An image stays in the cache after its last use as a partner, for as long again.
        reach = min(fitting / 2, len(self._pass))
        self._lanes, self._depth = lanes, max(LEAST_DEPTH, int(reach) // lanes)

    def views(self, position: int, count: int, random: np.random.Generator) -> list[View]:
        """The image at a position and, for a mosaic, recent ones of its lane, still decoded."""
        turn, lane = divmod(position, self._lanes)
        back = 1 + random.choice(self._depth, count - 1, replace=False)
        # In the first turns, later ones stand in for those before the start.
        others = lane + self._lanes * np.where(back <= turn, turn - back, back)
        places = (divmod(int(p), len(self._pass)) for p in random.permutation([position, *others]))
        images = [int(self._shuffled(shuffle)[place]) for shuffle, place in places]
        return [View(image, np.zeros(2), self.split.sizes[image]) for image in images]

    def _shuffle(self, random: np.random.Generator) -> np.ndarray:
        return random.permutation(self._pass)

    def _repeats(self) -> np.ndarray:
        present = [np.unique(self.split.objects(index)[1]) for index in range(len(self.split))]
        images_with = np.bincount(np.concatenate(present))
        wanted = np.sqrt(images_with.max() / images_with.clip(1)).round().clip(1, MAX_REPEATS)
        return np.array([wanted[labels].max(initial=1) for labels in present], dtype=int)


class TileOrder(_Shuffles):
    """Every tile once in each pass. A few scenes' tiles come together, so each is decoded once."""

    def __init__(self, split: Split, seed: int, tile: tuple[int, int], overlap: float) -> None:
        grids = [TileGrid((h, w), tile, overlap).origins for w, h in split.sizes]
        super().__init__(split, seed)
        self._origins, self._sides = np.concatenate(grids), np.array(tile[::-1])
        self._scenes = np.arange(len(split)).repeat(list(map(len, grids)))
        self.views_per_epoch = len(self._scenes)

    def views(self, position: int, count: int, random: np.random.Generator) -> list[View]:
        """The tile at a position and, for a mosaic, others of its group."""
        shuffle, place = divmod(position, self.views_per_epoch)
        tiles, groups = self._shuffled(shuffle)
        first, end = groups.searchsorted([groups[place], groups[place] + 1])
        others = random.integers(first, end, count - 1)
        return [
            View(int(self._scenes[tile]), self._origins[tile], self._sides)
            for tile in tiles[random.permutation([place, *others])]
        ]

    def _shuffle(self, random: np.random.Generator) -> np.ndarray:
        """The tiles in their order, above the rising numbers of their groups."""
        scenes, group_of = random.permutation(len(self.split)), np.zeros(len(self.split), int)
        group_of[scenes] = (
            BYTES_PER_PIXEL * self.split.sizes[scenes].prod(1)
        ).cumsum() // GROUP_BYTES
        tiles = np.lexsort((random.random(len(self._scenes)), group_of[self._scenes]))
        return np.array([tiles, group_of[self._scenes[tiles]]])
