"""`uavkernels feature-maps`. It imports torch only when it runs."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from uavkernels.cli.arguments import Device, Scale
from uavkernels.cli.printing import say
from uavkernels.errors import InputError


def feature_maps(
    image: Annotated[Path, Argument(help="A picture.")],
    out: Annotated[Path, Option(help="The PNG file to write.")],
    weights: Annotated[
        list[str] | None,
        Option(help="A weights file, a run's folder, or a bundled name. Repeat it to compare."),
    ] = None,
    scale: Scale = None,
    device: Device = None,
) -> None:
    """Draw how each stage of a backbone responds to a picture."""
    from uavkernels import models
    from uavkernels.models.deploy.feature_maps import only_frame, save_sheet
    from uavkernels.models.weights import STARTER

    if out.suffix.lower() != ".png":
        raise InputError(f"{out}: the name of the file to write must end in .png")
    frame = only_frame(image)
    if out.exists() and frame.path is not None and out.samefile(frame.path):
        raise InputError(f"{out} is the picture itself; choose another file to write")
    rows = []
    for name in weights or [STARTER]:
        detector = models.Detector.load(name, device, scale=scale)
        rows.append((name, models.feature_maps(detector, frame)))
    save_sheet(out, frame.read(), rows)
    say(f"wrote {out}")
