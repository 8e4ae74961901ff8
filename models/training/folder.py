"""A run's folder, in which no earlier run's files are overwritten."""

import os
from pathlib import Path

from uavkernels.errors import InputError
from uavkernels.experiments.run_file import METRICS_FILE
from uavkernels.files import unused_folder
from uavkernels.models.weights import WEIGHTS_FILE

CHECKPOINT_FILE = "checkpoint.safetensors"


def run_folder(
    out: str | os.PathLike[str] | None, name: str, resume: bool, state_file: str = CHECKPOINT_FILE
) -> Path:
    """A run may start where no other has left anything, and resume where its saved state is."""
    if out is None:
        if resume:
            raise InputError("to go on with a run, give its folder as out")
        return unused_folder(Path("runs", name))
    folder = Path(out)
    if resume and (folder / state_file).exists():
        return folder
    # A run that was killed before its first checkpoint has only a log, and resumes from the start.
    for file in (state_file, WEIGHTS_FILE, CHECKPOINT_FILE, *([] if resume else [METRICS_FILE])):
        if (folder / file).exists() and (file != METRICS_FILE or (folder / file).stat().st_size):
            advice = "resume it, or choose" if file in (state_file, METRICS_FILE) else "choose"
            raise InputError(f"{folder / file} is from an earlier run; {advice} another folder")
    return folder
