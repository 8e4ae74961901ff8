"""`uavkernels evaluate` and `export`. They import torch only when they run."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from uavkernels.cli.arguments import (
    WEIGHTS_HELP,
    AsJson,
    Bands,
    BatchSize,
    Data,
    Device,
    Format,
    Precision,
    Scale,
    Tile,
    parse_map,
    split_bands,
)
from uavkernels.cli.printing import print_scores, say
from uavkernels.files import unused_folder


def evaluate(
    data: Data,
    weights: Annotated[str | None, Option(help=WEIGHTS_HELP)] = None,
    detections: Annotated[
        Path | None,
        Option(help="predict's detections.jsonl, a COCO result list, or a submission's folder."),
    ] = None,
    split: Annotated[str | None, Option(help="By default val, or the index file given.")] = None,
    protocol: Annotated[
        str | None,
        Option(help="coco, visdrone, aitod, dota, raster or centres. By default the data set's."),
    ] = None,
    pairs: Annotated[
        list[str] | None,
        Option("--map", metavar="DATA=MODEL", help="Pair two names of a class, as in UAV=drone."),
    ] = None,
    errors: Annotated[
        int, Option(min=0, metavar="N", help="Draw the N pictures with the most errors.")
    ] = 0,
    as_json: AsJson = False,
    out: Annotated[Path | None, Option(help="A folder for plots and result files.")] = None,
    format: Format = None,
    scale: Scale = None,
    tile: Tile = None,
    bands: Bands = None,
    device: Device = None,
    precision: Precision = "float32",
    batch_size: BatchSize = None,
) -> None:
    """Score a detector, or its saved detections, on labelled images."""
    from uavkernels import models
    from uavkernels.models.training.ranks import join_ranks

    ranks = join_ranks(device)
    if errors and out is None:
        out = ranks.from_leader(lambda: unused_folder(Path("runs", "evaluate")))
    scores = models.evaluate(
        data,
        weights,
        detections=detections,
        split=split,
        protocol=protocol,
        format=format,
        class_map=parse_map(pairs or []),
        out=out,
        errors=errors,
        device=device,
        precision=precision,
        batch_size=batch_size,
        scale=scale,
        tile=tile,
        bands=split_bands(bands),
        ranks=ranks,
        progress=not as_json,
    )
    if ranks.leads and as_json:
        print(json.dumps(asdict(scores)))
    elif ranks.leads:
        print_scores(scores)
        say(f"plots and results: {out}" if out else "--out FOLDER saves plots and result files")


def export(
    weights: Annotated[str, Argument(help="A weights file, a run's folder, or a bundled name.")],
    out: Annotated[Path, Option(help="The ONNX file to write.")],
) -> None:
    """Write a detector as ONNX, and check it against PyTorch."""
    from uavkernels import models

    result = models.export(weights, out)
    say(f"wrote {result.path}; ONNX Runtime differs from PyTorch by at most {result.drift:.1e}")
