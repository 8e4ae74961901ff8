"""A run's folder, which no other run may write to."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from uavkernels.errors import InputError
from uavkernels.files import PARTIAL_SUFFIX, unused_folder

WEIGHTS_FILE, CHECKPOINT_FILE = "best.safetensors", "checkpoint.safetensors"
METRICS_FILE, LOCK_FILE = "metrics.jsonl", ".lock"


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


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Makes the folder, and keeps other processes out. The lock ends with its process."""
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / LOCK_FILE).open("w") as file:
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            raise InputError(f"another run is writing to {folder}; choose another folder") from None
        except OSError:
            pass  # Some cluster file systems have no locks.
        for abandoned in folder.glob(f".*{PARTIAL_SUFFIX}"):
            abandoned.unlink()
        try:
            yield
        finally:
            (folder / LOCK_FILE).unlink(missing_ok=True)
            if is_new and not any(folder.iterdir()):
                folder.rmdir()
