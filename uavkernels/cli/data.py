"""`uavkernels check-data`. It imports the `detect` extra only when run."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from uavkernels.cli.arguments import AsJson, Bands, Data, Format, split_bands
from uavkernels.cli.printing import console, say, table
from uavkernels.files import unused_folder

SAMPLE_FILE = "sample.boxes.jpg"  # Named so that it is never taken for an image of a data set.
MOST_LISTED = 10
_COUNTS = ("images", "empty_images", "boxes", "difficult", "ignored", "dropped", "clipped")


def check_data(
    data: Data,
    as_json: AsJson = False,
    format: Format = None,
    out: Annotated[
        Path | None,
        Option(help="The folder for the sample. By default a new one, or with --json none."),
    ] = None,
    bands: Bands = None,
) -> None:
    """Count a data set's images and boxes, list its faults, and draw a sample."""
    from uavkernels.data.survey import survey

    surveyed = survey(data, format, split_bands(bands))
    report = surveyed.report() | {"sample": None}
    if (out is not None or not as_json) and (sample := surveyed.draw_sample()) is not None:
        file = (out or unused_folder(Path("runs", "check-data"))) / SAMPLE_FILE
        file.parent.mkdir(parents=True, exist_ok=True)
        sample.save(file, quality=92, subsampling=0)
        report["sample"] = str(file)
    if as_json:
        print(json.dumps(report))
    else:
        _print_counts(report)
        _print_findings(report)
    if report["bad_images"]:
        raise typer.Exit(1)


def _print_counts(report: dict[str, Any]) -> None:
    say(f"{report['format']} format, scored by the {report['protocol']} protocol")
    splits = report["splits"].values()
    sections = {
        "split": [{key.replace("_", " "): split[key] for key in _COUNTS} for split in splits],
        "class": [{row["name"]: row["boxes"] for row in split["classes"]} for split in splits],
        "size in pixels": [split["sizes"] for split in splits],
    }
    for title, columns in sections.items():
        rows = table(title, *report["splits"])
        for name in dict.fromkeys(name for column in columns for name in column):
            rows.add_row(name, *(f"{column.get(name, 0):,}" for column in columns))
        console.print(rows)
    rasters = [raster for split in splits for raster in split.get("rasters", ())]
    for raster in rasters[:MOST_LISTED]:
        say(
            f"{raster['path']}: {raster['metres_per_pixel']:.3g} m per pixel, "
            f"{raster['boxes']:,} boxes on {raster['labelled_square_metres']:,.0f} square metres"
        )


def _print_findings(report: dict[str, Any]) -> None:
    lists = {
        f"{kind} boxes": [f"{row['where']}: {row['why']}" for row in report[f"{kind}_boxes"]]
        for kind in ("dropped", "clipped")
    } | {
        "identical images across splits": list(map(" = ".join, report["identical_images"])),
        "notes": report["notes"],
        "bad images, which stop training and scoring": report["bad_images"],
    }
    for title, lines in lists.items():
        if lines:
            say(f"{title}:")
            for line in lines[:MOST_LISTED]:
                say(f"  {line}")
        if len(lines) > MOST_LISTED:
            say(f"  and {len(lines) - MOST_LISTED:,} more; --json lists them all")
    if report["sample"]:
        say(f"sample: {report['sample']}")
