"""From frames to a network's inputs, and from its queries back to boxes on the frames."""

import itertools
import math
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, nullcontext
from pathlib import Path
from typing import NamedTuple

import numpy as np

from uavkernels.data.ahead import ReadAhead
from uavkernels.data.dataset import DetectionArrays
from uavkernels.data.frames import EnlargedFrame, Frame, Window
from uavkernels.errors import DataWarning
from uavkernels.runtime.card import InferenceSettings
from uavkernels.runtime.fill import off_the_fill
from uavkernels.runtime.merging import SHARED_FROM, add_coarse_pass
from uavkernels.runtime.passes import Size, choose_passes
from uavkernels.runtime.runner import Outputs, Runner
from uavkernels.runtime.tiles import Cover, Tile, deduplicate, select_detections

PIXELS_PER_BATCH = 2**19
SCORE_FLOOR = 0.01
# A frame's crowds may cost this many times the pixels of its first inputs, or these many pixels.
MOST_EXTRA_WORK, LEAST_SPARE_PIXELS = 20, 2**22
MOST_PREPARED_PIXELS = 2**26  # Of one frame's inputs. A larger one's are made a batch at a time.

# Takes uint8 pixels (B, H, W, 3), and gives the outputs of one or more networks.
Networks = Callable[[np.ndarray], Iterable[Outputs]]
# The batches that run at once. The tiles in each have one size.
Round = list[list[Tile]]
# Yields the open scans and the number of networks after each round. The caller removes the scans
# that are finished.
Progress = Generator[tuple[deque["Scan"], int], None, None]


class Level(NamedTuple):
    """Holds one pass over a frame.

    Attributes:
        cover: Its tiles.
        factor: One of its pixels, in those of the finest pass.
        least_side: The long side, in its own pixels, from which it reports objects.
    """

    cover: Cover
    factor: int
    least_side: float


def cut_frame(frame: Frame, settings: InferenceSettings, near: Window | None = None) -> list[Level]:
    """Return a frame's passes with their tiles, the finest first.

    Of a raster's section, which is at scale 1, the finest pass covers only the window `near`.
    """
    finest, *coarser = choose_passes(frame.size[::-1], settings, near is not None)
    frame, corner = _scaled(frame, finest.scene[::-1], settings), (0, 0)
    if near is not None:
        left, top, right, bottom = near
        finest, corner = choose_passes((bottom - top, right - left), settings, True)[0], (left, top)
    levels = [Level(Cover(frame, finest.grid(), finest.tile, settings, corner), 1, 0)]
    for each in coarser:
        assert settings.object_side is not None
        frame = frame.reduced(each.step)
        cover = Cover(frame, each.grid(), each.tile, settings)
        least_side = SHARED_FROM * settings.object_side / each.step
        levels.append(Level(cover, levels[-1].factor * each.step, least_side))
    return levels


def _scaled(frame: Frame, size: tuple[int, int], settings: InferenceSettings) -> Frame:
    """Return the finest pass's picture, which has this width and height."""
    if settings.tiled and settings.scale > 1:
        return EnlargedFrame(frame, size, fill_colours=frame.fill_colours)
    # Averaging whole squares is far quicker. Only a model that knows many scales takes it as well.
    factor = frame.size[0] // size[0]
    if settings.object_side and factor > 1 and frame.size == (factor * size[0], factor * size[1]):
        return frame.reduced(factor)
    return frame.resized(size)


class Scan:
    """Hands out one frame's inputs, and puts together what the networks find in them.

    Attributes:
        waiting: The tiles that are yet to be run, by size.
        pictures: Each pass's picture, the finest first.
        main_size: The size of the finest pass's tiles.
        is_undercounted: Whether some tile's queries ran out, and nothing more could be done.
    """

    def __init__(
        self, frame: Frame, settings: InferenceSettings, near: Window | None = None
    ) -> None:
        self.frame, self._settings = frame, settings
        self._levels = cut_frame(frame, settings, near)
        self.pictures = [level.cover.frame for level in self._levels]
        self.main_size = self._levels[0].cover.tiles[0].size
        self.waiting: dict[Size, deque[Tile]] = {}
        self.is_undercounted = False
        self._round: list[tuple[Tile, Level]] = []
        finest = self._levels[0].cover.tiles
        if all(tile.is_empty for tile in finest):
            finest[0].is_empty = False  # A frame gets its turn through its inputs, so it needs one.
        for level in self._levels:
            self._enter(level.cover, level)
        first_pixels = _count_pixels(tile for tile, _ in self._round)
        self._spare_pixels = max(MOST_EXTRA_WORK * first_pixels, LEAST_SPARE_PIXELS)
        if not settings.tiled and settings.duplicate_iou is None:
            self._spare_pixels = 0  # The papers' models are scored on one look at each image.

    def _enter(self, cover: Cover, level: Level) -> None:
        for tile in cover.tiles:
            if not tile.is_empty:
                self.waiting.setdefault(tile.size, deque()).append(tile)
                self._round.append((tile, level))

    def prepare(self) -> None:
        """Make the waiting tiles' inputs, so that the thread which runs them need not."""
        tiles = list(itertools.chain(*self.waiting.values()))
        if _count_pixels(tiles) <= MOST_PREPARED_PIXELS:
            for tile in tiles:
                tile.prepare()

    def take(self, size: Size, most: int) -> list[Tile]:
        """Remove and return up to `most` of the waiting tiles of one size."""
        queue = self.waiting.get(size, deque())
        tiles = [queue.popleft() for _ in range(min(most, len(queue)))]
        if not queue:
            self.waiting.pop(size, None)
        return tiles

    def look_again(self) -> None:
        """Divide the crowded tiles, once all have been run, so that batches do not matter."""
        if self.waiting:
            return
        crowded = [(tile, level) for tile, level in self._round if tile.crowds]
        self._round = []
        for tile, level in crowded:
            parts = tile.divide()
            if parts is not None and _count_pixels(parts.tiles) <= self._spare_pixels:
                self._spare_pixels -= _count_pixels(parts.tiles)
                tile.parts = parts
                self._enter(parts, level)
                continue
            # A finer pass counts the objects that are too small for this one.
            self.is_undercounted |= any(
                crowd.is_full and crowd.object_side >= level.least_side
                for crowd in tile.crowds.values()
            )

    def merge(self, network: int, threshold: float) -> DetectionArrays:
        """Return one network's box for each object in the frame's own pixels, by falling score."""
        finest = self._levels[0].cover
        found, finer_factor = finest.found(network), 1
        found = found._replace(boxes=np.add(found.boxes, [*finest.corner] * 2))
        for cover, factor, _ in self._levels[1:]:
            assert self._settings.object_side is not None
            coarse = cover.found(network)
            coarse = coarse._replace(boxes=coarse.boxes * factor)
            found = add_coarse_pass(found, coarse, self._settings.object_side * finer_factor)
            finer_factor = factor
        if len(self._levels) > 1:
            found = deduplicate(found, self._settings)
        stretch = np.divide(self.frame.size * 2, finest.frame.size * 2)
        boxes = np.minimum(found.boxes * stretch, self.frame.size * 2)
        order = np.argsort(-found.scores, kind="stable")
        keep = (found.scores >= threshold) & (boxes[:, 2:] > boxes[:, :2]).all(1)
        return found._replace(boxes=boxes).take(order[keep[order]])


def _count_pixels(tiles: Iterable[Tile]) -> int:
    return sum(math.prod(tile.size) for tile in tiles)


def reads_ahead(runner: Runner, batch_size: int | None) -> bool:
    """Return whether other threads make the inputs. A camera's, in batches of 1, must not wait."""
    return runner.gpu_pixels is not None and batch_size != 1


def run_scans(
    coming: Iterator[Scan],
    networks: Runner | Networks,
    threshold: float,
    batch_size: int | None = None,
) -> Iterator[list[DetectionArrays]]:
    """Scan frames with one or more networks that share their inputs.

    Args:
        coming: The frames, cut into tiles. They are read as their turn comes, or for a GPU
            ahead of it, on another thread.
        networks: A runner, or a function that gives each network's outputs for a batch of pixels.
        threshold: The lowest score kept.
        batch_size: The inputs in a batch, which may span frames. The default suits the device.

    Yields:
        For each frame, each network's detections by falling score.
    """
    warned: set[Path | None] = set()
    # Weak pieces take part in the merge, so that a box does not depend on the threshold.
    floor = min(threshold, SCORE_FLOOR)
    if isinstance(networks, Runner) and networks.gpu_pixels is not None:
        rounds = _run_on_gpu(coming, networks, floor, batch_size)
    else:
        rounds = _run_on_cpu(coming, networks, floor, batch_size)
    with closing(rounds):
        for scans, network_count in rounds:
            for scan in scans:
                scan.look_again()
            while scans and not scans[0].waiting:
                scan = scans.popleft()
                if scan.is_undercounted and scan.frame.path not in warned:
                    warned.add(scan.frame.path)
                    _warn_of_crowd(scan.frame)
                yield [scan.merge(network, threshold) for network in range(network_count)]


def _run_on_cpu(
    coming: Iterator[Scan], networks: Runner | Networks, floor: float, batch_size: int | None
) -> Progress:
    scans: deque[Scan] = deque()
    for batches in _rounds_on_cpu(scans, coming, batch_size):
        yield scans, _run(batches, networks, floor)


def _rounds_on_cpu(
    scans: deque[Scan], coming: Iterator[Scan], batch_size: int | None
) -> Iterator[Round]:
    """Run a batch at a time, and a frame's last small ones with it.

    A network drives Python's own code out of the caches, so it is quicker to turn to it seldom.
    """
    while batch := _next_batch(scans, coming, batch_size):
        batches = [batch]
        while scans[0].waiting and sum(map(_count_pixels, batches)) < PIXELS_PER_BATCH:
            if scans[0].main_size in scans[0].waiting:
                break
            batches.append(_next_batch(scans, coming, batch_size))
        yield batches


def _next_batch(scans: deque[Scan], coming: Iterator[Scan], batch_size: int | None) -> list[Tile]:
    """Take tiles of the size that the oldest frame needs next, and begin more frames to fill up."""
    if not scans:
        if (first := next(coming, None)) is None:
            return []
        scans.append(first)
    size = next(iter(scans[0].waiting))
    most = batch_length(size, batch_size, PIXELS_PER_BATCH)
    # No frame waits for later ones just to fill a batch of its small, coarse tiles.
    if size == scans[0].main_size:
        while sum(len(scan.waiting.get(scan.main_size, ())) for scan in scans) < most:
            if (later := next(coming, None)) is None:
                break
            scans.append(later)
    return _take(scans, size, most)


def batch_length(size: Size, batch_size: int | None, pixels: int) -> int:
    """Return the inputs in a batch: the user's number, or as many as have about so many pixels."""
    return batch_size or max(1, pixels // math.prod(size))


def _take(scans: Iterable[Scan], size: Size, most: int) -> list[Tile]:
    batch: list[Tile] = []
    for scan in scans:
        batch += scan.take(size, most - len(batch))
    return batch


def _run_on_gpu(
    coming: Iterator[Scan], runner: Runner, floor: float, batch_size: int | None
) -> Progress:
    """Run all the passes over several frames at once, while the host merges the frames before."""
    assert runner.gpu_pixels is not None
    pixels, is_ahead = runner.gpu_pixels, reads_ahead(runner, batch_size)

    def start(scans: deque[Scan]) -> Callable[[], None]:
        """Start a round, and return what waits for it and gives the tiles their boxes."""
        sizes = dict.fromkeys(size for scan in scans for size in scan.waiting)
        batches = [_take(scans, size, batch_length(size, batch_size, pixels)) for size in sizes]
        inputs = [[tile.take_input() for tile in batch] for batch in batches]
        wait = runner.start(inputs)

        def finish() -> None:
            for batch, own, outputs in zip(batches, inputs, wait(), strict=True):
                _hand_out(outputs, batch, own, floor)

        return finish

    groups = _groups(coming, batch_size, pixels, is_ahead)
    with ReadAhead(groups) if is_ahead else nullcontext(groups) as ready:
        begun = ((scans, start(scans)) for scans in ready)
        following = None
        while current := following or next(begun, None):
            (scans, finish), following = current, None
            # No result waits for frames that have yet to come.
            is_last_round = not any(scan.waiting for scan in scans)
            if is_last_round and isinstance(ready, ReadAhead) and ready.is_ready():
                following = next(begun, None)
            finish()
            del current, finish  # They hold the inputs.
            yield scans, 1
            while scans:
                start(scans)()
                yield scans, 1


def _groups(
    coming: Iterator[Scan], batch_size: int | None, pixels: int, prepares: bool
) -> Iterator[deque[Scan]]:
    """Yield whole frames that fill a batch, so that a video's batches keep their shapes."""
    group: deque[Scan] = deque()
    filled = 0
    for scan in coming:
        finest = scan.waiting[scan.main_size]
        # A picture that is shrunk for the network still takes its own room on the host.
        own_pixels = max(_count_pixels(finest), math.prod(scan.frame.size))
        if prepares:
            scan.prepare()
        amount, room = (own_pixels, pixels) if batch_size is None else (len(finest), batch_size)
        group.append(scan)
        filled += amount
        if filled + amount > room:
            yield group
            group, filled = deque(), 0
    if group:
        yield group


def _run(batches: Round, networks: Runner | Networks, floor: float) -> int:
    """Give each tile what each network finds in it, and return the number of networks."""
    inputs = list(map(pixels_of, batches))
    if isinstance(networks, Runner):
        by_batch = [[outputs] for outputs in networks.run_all(inputs)]
    else:
        by_batch = [list(networks(pixels)) for pixels in inputs]
    for batch, pixels, by_network in zip(batches, inputs, by_batch, strict=True):
        for outputs in by_network:
            _hand_out(outputs, batch, pixels, floor)
    return len(by_batch[0])


def _hand_out(
    outputs: Outputs, batch: list[Tile], inputs: Iterable[np.ndarray], floor: float
) -> None:
    selected = select_detections(outputs, batch[0].size, floor)
    for tile, own, found in zip(batch, inputs, selected, strict=True):
        tile.add(off_the_fill(found, own, tile.frame.fill_colours), outputs.logits.shape[1])


def pixels_of(batch: list[Tile]) -> np.ndarray:
    """Return the inputs of tiles of one size, as uint8 (B, H, W, 3)."""
    pixels = np.empty((len(batch), *batch[0].size, 3), np.uint8)
    for tile, own in zip(batch, pixels, strict=True):
        tile.write(own)
    return pixels


def _warn_of_crowd(frame: Frame) -> None:
    warnings.warn(
        f"{frame.path or 'a picture'} has a crowd that uses up the model's queries, so some of its "
        "objects may be missing; try a larger scale, or train with more num_queries",
        DataWarning,
        stacklevel=2,
    )
