"""GeoJSON on georeferenced rasters, as QGIS saves it: finds which file labels which raster."""

import os
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

import numpy as np

from uavkernels.data.formats.geojson_shapes import Shapes, is_area_file, read_shapes
from uavkernels.data.formats.labels import LABELLED_AREA, ImageLabels, Kind, Labels, number_names
from uavkernels.data.formats.layout import Candidates, Layout, LeftOut, Part, by_split
from uavkernels.data.formats.split_names import Certainty, mention_in, name_splits
from uavkernels.data.formats.text import Head
from uavkernels.data.ground.cells import reach_into
from uavkernels.data.ground.raster import Raster
from uavkernels.data.own_files import MAP_FILE, lies_in_a_prediction
from uavkernels.errors import InputError

RASTER_SUFFIXES = (".tif", ".tiff")
LONGEST_OBJECT = 4096  # Pixels.


class _Placed(NamedTuple):
    """One file's objects and outlines on one raster, in its pixels."""

    shapes: Shapes
    raster: Raster
    rows: np.ndarray  # Into the file's objects.
    boxes: np.ndarray
    outlines: list[list[np.ndarray]]


def recognises(file: Path, head: Head) -> bool:
    """Return True, since the suffix says enough, and the reader names what is wrong."""
    return True


def lay_out(candidates: Candidates, class_property: str | None = None) -> Layout:
    """Read every file, and place its features on the rasters that they lie on.

    Args:
        candidates: The set's files.
        class_property: The property that holds the class. By default the files tell.
    """
    files, left_out = _label_files(candidates)
    if not files:
        return Layout([])
    index, given = candidates.index, candidates.given
    tiffs = [image for image in index.images if image.suffix.lower() in RASTER_SUFFIXES]
    rasters, unusable = _open_rasters([given] if given in tiffs else tiffs)
    systems = {raster.georeference.crs for raster in rasters.values()}
    assumed_crs = systems.pop() if len(systems) == 1 else None
    layers = [read_shapes(file, class_property, tiffs, assumed_crs) for file in files]
    if given not in tiffs:
        rasters |= _open_rasters(_named_rasters(layers, list(rasters)))[0]
    if not rasters:
        cause = "".join(f"; {reason}" for reason in list(unusable.values())[:1])
        raise InputError(
            f"{files[0]} needs a georeferenced TIFF, and there is none in {index.root}{cause}"
        )

    split_of = _splits_of(candidates, files) | _splits_of(candidates, list(rasters))
    placed, by_stem = [], defaultdict(list)
    for path in rasters:
        by_stem[path.stem.lower()].append(path)
    for shapes in layers:
        namesakes = by_stem[shapes.file.stem.lower()]
        fitting = _fitting_rasters(shapes.file, namesakes or list(rasters), split_of)
        own = _place(shapes, [rasters[path] for path in fitting])
        if not own and len(shapes.numbers) and given not in tiffs:
            raise _misplaced(shapes, rasters[fitting[0]])
        placed += own
    parts = _parts(placed, split_of, index.root)
    used = {own.raster.path for own in placed}
    on_rasters = {own.shapes.file for own in placed}
    left_out.append(LeftOut("label files with nothing on a raster", sorted({*files} - on_rasters)))
    if given is None:
        left_out.append(LeftOut("rasters without labels", sorted({*rasters} - used)))
    left_out.append(LeftOut("TIFFs that can't be read, or have no georeference", list(unusable)))
    return Layout(parts, left_out, is_on_rasters=True)


def _label_files(candidates: Candidates) -> tuple[list[Path], list[LeftOut]]:
    files, given = candidates.files, candidates.given
    if given in files:
        own_split = mention_in(given.stem)

        def goes_with_it(file: Path) -> bool:
            split = mention_in(file.stem)
            is_other_split = own_split and split and split.kind != own_split.kind
            return file.parent == given.parent and bool(is_area_file(file) or is_other_split)

        return [file for file in files if file == given or goes_with_it(file)], []
    ours = [file for file in files if file.name == MAP_FILE and lies_in_a_prediction(file.parent)]
    if len(ours) == len(files):
        return files, []
    return [file for file in files if file not in ours], [LeftOut("files that predict wrote", ours)]


def _open_rasters(paths: Sequence[Path]) -> tuple[dict[Path, Raster], dict[Path, str]]:
    """Return the rasters that lie on the map, and what is wrong with each of the others."""
    rasters, unusable = {}, {}
    for path in paths:
        try:
            rasters[path] = Raster.open(path)
        except InputError as error:
            unusable[path] = str(error)
    return rasters, unusable


def _named_rasters(layers: Sequence[Shapes], known: Sequence[Path]) -> list[Path]:
    """Return the rasters outside the folder that features name, as those of `predict` do."""
    names = {path.name for path in known}
    sources = {Path(source) for shapes in layers for source in set(shapes.sources) if source}
    return sorted(path for path in sources if path.name not in names and os.path.isfile(path))


def _splits_of(candidates: Candidates, files: Sequence[Path]) -> dict[Path, str | None]:
    def names(file: Path) -> tuple[str, ...]:
        mention = mention_in(file.stem)
        own = [mention.split] if mention and mention.certainty > Certainty.IN_PASSING else []
        return *candidates.index.folder(file.parent).names, *own

    splits = name_splits(list(map(names, files)), candidates.index.root_name)
    return dict(zip(files, splits, strict=True))


def _fitting_rasters(
    file: Path, rasters: Sequence[Path], split_of: dict[Path, str | None]
) -> Sequence[Path]:
    """Narrow the rasters to those of a file's split and folder, where there are such."""
    for fits in (
        lambda path: split_of[file] is not None and split_of[path] == split_of[file],
        lambda path: path.is_relative_to(file.parent),
    ):
        rasters = list(filter(fits, rasters)) or rasters
    return rasters


def _place(shapes: Shapes, rasters: Sequence[Raster]) -> list[_Placed]:
    """Return a file's part on each raster that has one. The first also gets what is on none."""
    placed, names = [], {raster.path.name for raster in rasters}
    own_names = np.array([PureWindowsPath(source).name for source in shapes.sources], str)
    is_for_any = ~np.isin(own_names, list(names))
    for raster in rasters:
        rows = shapes.near(raster)
        rows = rows[is_for_any[rows] | (own_names[rows] == raster.path.name)]
        boxes = shapes.boxes_on(raster, rows)
        whole = 0, 0, *raster.size
        is_on = reach_into(boxes, whole)
        outlines = [
            rings
            for rings in shapes.outlines_on(raster)
            if reach_into(np.array([[*rings[0].min(0), *rings[0].max(0)]]), whole)[0]
        ]
        if is_on.any() or outlines:
            placed.append(_Placed(shapes, raster, rows[is_on], boxes[is_on], outlines))
    # Mapping software saves a model of the heights beside each orthomosaic.
    placed = [own for own in placed if not own.raster.is_height_model] or placed
    for own in placed:
        _refuse_huge_objects(own)
    if not placed:
        return []
    first = placed[0]
    lost = np.setdiff1d(np.arange(len(shapes.numbers)), np.concatenate([p.rows for p in placed]))
    nowhere = np.tile([-2.0, -2, -1, -1], (len(lost), 1))  # The checks will list these.
    rows, boxes = np.append(first.rows, lost), np.vstack([first.boxes, nowhere])
    return [first._replace(rows=rows, boxes=boxes), *placed[1:]]


def _refuse_huge_objects(placed: _Placed) -> None:
    sides = (placed.boxes[:, 2:] - placed.boxes[:, :2]).max(1, initial=0)
    if sides.max(initial=0) > LONGEST_OBJECT:
        number = placed.shapes.numbers[placed.rows[sides.argmax()]]
        raise InputError(
            f"{placed.shapes.file}, feature {number}: it is {sides.max():,.0f} pixels long on "
            f"{placed.raster.path}, and an object may have {LONGEST_OBJECT:,}; if it outlines "
            f"the ground that you labelled, give it the class {LABELLED_AREA!r}, and if the file "
            "holds no labels, name the one that does"
        )


def _misplaced(shapes: Shapes, raster: Raster) -> InputError:
    middle = raster.georeference.to_map(np.array([raster.size]) / 2)[0]
    first, own = (f"longitude {x:.5f}, latitude {y:.5f}" for x, y in (shapes.vertices[0], middle))
    return InputError(
        f"no feature of {shapes.file} lies on a raster: the first is at {first}, and "
        f"{raster.path} is at {own}; check the layer's projection, and export it again"
    )


def _parts(placed: Sequence[_Placed], split_of: dict[Path, str | None], root: Path) -> list[Part]:
    """Group by split and raster. A file of outlines alone serves every split on its rasters."""
    with_objects = {own.raster.path for own in placed if len(own.rows)}
    on_raster = defaultdict(list)
    for own in placed:
        on_raster[own.raster.path].append(own)

    def is_shared(own: _Placed) -> bool:
        is_unsplit = split_of[own.shapes.file] is None
        return is_unsplit and not len(own.shapes.numbers) and own.raster.path in with_objects

    named = (
        (split_of[own.shapes.file] or split_of[own.raster.path], own)
        for own in placed
        if not is_shared(own)
    )
    parts = []
    for name, members in by_split(named).items():
        files = {own.shapes.file for own in members}
        rasters = []
        for path in dict.fromkeys(own.raster.path for own in members):
            ours = [own for own in on_raster[path] if own.shapes.file in files]
            rest = [own for own in on_raster[path] if own.shapes.file not in files]
            foreign = [own for own in rest if not is_shared(own)]
            # Outlines around the labels of several splits do not say which ground is whose.
            rasters.append((ours if foreign else ours + rest, foreign))
        source = files.pop() if len(files) == 1 else root
        parts.append(Part(name, source, partial(_labels, rasters)))
    return parts


def _labels(rasters: Sequence[tuple[list[_Placed], list[_Placed]]]) -> Labels:
    """Join the files on each raster. The objects of other splits there count for nothing."""
    met: dict[str, int] = {}
    remarks: dict[str, None] = {}
    images = []
    for ours, foreign in rasters:
        names = [own.shapes.names[row] for own in ours for row in own.rows]
        files = [own.shapes.file for own in (*ours, *foreign) for _ in own.rows]
        boxes = np.vstack([own.boxes for own in (*ours, *foreign)])
        labels = np.append(number_names(names, met), np.zeros(len(boxes) - len(names), int))
        images.append(
            ImageLabels(
                ours[0].raster.path,
                ours[0].shapes.file,
                np.concatenate([own.shapes.numbers[own.rows] for own in (*ours, *foreign)]),
                boxes,
                labels,
                np.where(np.arange(len(boxes)) < len(names), Kind.OBJECT, Kind.DONT_CARE),
                ours[0].raster.size,
                row_files=np.array(files, object),
                outlines=[rings for own in ours for rings in own.outlines],
            )
        )
        remarks |= dict.fromkeys(remark for own in ours for remark in own.shapes.remarks)
    return Labels(images, list(met), "raster", place="feature {}", remarks=list(remarks))
