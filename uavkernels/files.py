"""Finding files, and writing that loses nothing to an earlier run, a crash or a full disk."""

import hashlib
import itertools
import os
import uuid
from collections.abc import Container, Iterator
from pathlib import Path

PARTIAL_SUFFIX = ".partial"


def walk_files(folder: Path, suffixes: Container[str]) -> Iterator[Path]:
    """The files in and below a folder, in order, less hidden ones. Links are followed, once."""
    seen = set()

    def walk(folder: Path) -> Iterator[Path]:
        seen.add(folder.resolve())
        for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
            if entry.name.startswith("."):
                continue
            if not entry.is_dir():
                if os.path.splitext(entry.name)[1].lower() in suffixes:
                    yield folder / entry.name
            elif (folder / entry.name).resolve() not in seen:
                yield from walk(folder / entry.name)

    return walk(folder) if folder.is_dir() else iter(())


def digest(path: str | Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def unused_folder(stem: Path) -> Path:
    """`stem`, or else the first of `stem-2`, `stem-3`, ... that does not exist."""
    numbered = (stem.with_name(f"{stem.name}-{number}") for number in itertools.count(2))
    return next(path for path in itertools.chain([stem], numbered) if not path.exists())


def write_atomically(path: Path, content: bytes) -> None:
    """Afterwards `path` holds either what it held before or all of `content`."""
    partial = path.with_name(f".{uuid.uuid4().hex}{PARTIAL_SUFFIX}")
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
