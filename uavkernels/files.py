"""Finding files, and writing that loses nothing to an earlier run, a crash or a full disk."""

import fcntl
import hashlib
import itertools
import os
import shutil
import uuid
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from uavkernels.errors import InputError

PARTIAL_SUFFIX = ".partial"
LOCK_FILE = ".lock"


def walk_files(
    folder: Path,
    suffixes: Container[str] | None = None,
    skips: Callable[[Path], bool] = lambda _: False,
) -> Iterator[Path]:
    """Yield the files in and below a folder, in order, less hidden ones.

    Args:
        folder: Where to start. Links to folders are followed, once.
        suffixes: The lower-case endings of the wanted files, with their dots. By default all are.
        skips: Says of each folder below whether to leave it out.
    """
    seen = set()

    def walk(folder: Path) -> Iterator[Path]:
        seen.add(folder.resolve())
        for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
            if entry.name.startswith("."):
                continue
            if not entry.is_dir():
                if suffixes is None or os.path.splitext(entry.name)[1].lower() in suffixes:
                    yield folder / entry.name
            elif (folder / entry.name).resolve() not in seen and not skips(folder / entry.name):
                yield from walk(folder / entry.name)

    return walk(folder) if folder.is_dir() else iter(())


def digest(path: str | Path) -> str:
    """Return a short text by which a file's content is known."""
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def printable(name: str) -> str:
    """Return a file name as valid UTF-8, with an escape for each byte that is none."""
    return name.encode(errors="backslashreplace").decode()


def unused_folder(stem: Path) -> Path:
    """Return `stem`, or else the first of `stem-2`, `stem-3`, ... that does not exist."""
    numbered = (stem.with_name(f"{stem.name}-{number}") for number in itertools.count(2))
    return next(path for path in itertools.chain([stem], numbered) if not path.exists())


def partial_path(folder: Path) -> Path:
    """Return a hidden name for unfinished work, which `locked` clears away after a crash."""
    return folder / f".{uuid.uuid4().hex}{PARTIAL_SUFFIX}"


@contextmanager
def blaming(path: Path) -> Iterator[None]:
    """Name this file in an OSError, which may name none or a hidden one."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from None


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Open a new file that takes the place of `path` only once all of it is on the disk."""
    partial = partial_path(path.parent)
    try:
        with blaming(path):
            with partial.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_atomically(path: Path, content: bytes) -> None:
    """Write a file so that it holds either what it held before or all of `content`."""
    with replacing(path) as file:
        file.write(content)


def append_whole(path: Path, content: bytes) -> None:
    """Add all of `content` to a file or, if the disk fills up, none of it."""
    with blaming(path), path.open("ab", buffering=0) as file:
        size = file.tell()
        try:
            while content:
                content = content[file.write(content) :]
        except OSError:
            file.truncate(size)
            raise


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Make a folder, and keep other processes out of it. The lock ends with its process."""
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / LOCK_FILE).open("a") as file:
        if not _take_lock(file.fileno()):
            raise InputError(f"another run is writing to {folder}; choose another folder")
        for abandoned in folder.glob(f".{'[0-9a-f]' * 32}{PARTIAL_SUFFIX}"):
            if abandoned.is_dir():
                shutil.rmtree(abandoned)
            else:
                abandoned.unlink()
        try:
            yield
        finally:
            (folder / LOCK_FILE).unlink(missing_ok=True)
            if is_new and not any(folder.iterdir()):
                folder.rmdir()


def _take_lock(descriptor: int) -> bool:
    try:
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    except OSError:
        return True  # Some cluster file systems have no locks.
    # A run that has just ended has removed this file, and a third may hold a new one.
    return os.fstat(descriptor).st_nlink > 0
