"""Writing that loses nothing: not an earlier run, nor a file to a crash or a full disk."""

import itertools
import os
import uuid
from pathlib import Path


def unused_folder(stem: Path) -> Path:
    """`stem`, or else the first of `stem-2`, `stem-3`, ... that does not exist."""
    numbered = (stem.with_name(f"{stem.name}-{number}") for number in itertools.count(2))
    return next(path for path in itertools.chain([stem], numbered) if not path.exists())


def write_atomically(path: Path, content: bytes) -> None:
    """Afterwards `path` holds either what it held before or all of `content`."""
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        partial.unlink(missing_ok=True)
