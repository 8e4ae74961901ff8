"""`uavkernels resplit`. It imports the `detect` extra only when it runs."""

from pathlib import Path
from typing import Annotated

from typer import Option

from uavkernels.cli.arguments import Data, Format, split_names
from uavkernels.cli.printing import say
from uavkernels.errors import InputError
from uavkernels.progress import progress_bars


def resplit(
    data: Data,
    out: Annotated[Path, Option(help="An empty or new folder for the new data set.")],
    shares: Annotated[
        str | None,
        Option(help="Deal all images at random into train, val and test, as in 7,1,2."),
    ] = None,
    val: Annotated[str, Option(help="The split that becomes val.")] = "val",
    tile: Annotated[
        int | None, Option(min=64, max=8192, help="Cut the images into squares of this side.")
    ] = None,
    overlap: Annotated[int, Option(help="The least overlap of tiles, in pixels.")] = 200,
    seed: Annotated[int, Option(min=0, help="Decides how --shares deals the images.")] = 0,
    format: Format = None,
) -> None:
    """Write a data set anew, with other splits or cut into tiles."""
    from uavkernels.data import resplitting

    if out.resolve().is_relative_to((data if data.is_dir() else data.parent).resolve()):
        raise InputError(f"{out} lies inside the data set, and would be read as a part of it")
    dataset = resplitting.open_set(data, format)
    if shares is None:
        splits = resplitting.own_splits(dataset, val)
    elif val != "val":
        raise InputError("give --shares or --val, not both")
    elif not all(share.isdecimal() for share in split_names(shares)):
        raise InputError(f"--shares takes whole numbers, as in 7,1,2, not {shares!r}")
    else:
        splits = resplitting.random_splits(dataset, list(map(int, split_names(shares))), seed)
    resplitting.warn_of_left_out(dataset, splits)
    with progress_bars(True) as bars:
        task = bars.add_task("writing", total=sum(map(len, splits.values())), note="")
        tiles = None if tile is None else resplitting.Tiles(tile, overlap)
        counts = resplitting.write_splits(splits, out, tiles, lambda: bars.advance(task))
    listed = ", ".join(f"{count:,} in {name}" for name, count in counts.items())
    say(f"wrote {out}; {'images' if tile is None else 'tiles'}: {listed}")
