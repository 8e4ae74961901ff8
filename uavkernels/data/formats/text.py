"""Label files as text, rows and numbers. Every error names the file, and the line if it has one."""

import itertools
import json
import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import TypeVar

import numpy as np
from pydantic import TypeAdapter, ValidationError

from uavkernels.errors import InputError
from uavkernels.settings import first_problem

MEGABYTE_LIMITS = {".json": 2048, ".xml": 64, ".yaml": 1, ".yml": 1, ".ini": 1, ".data": 1}
MEGABYTE_LIMITS[".geojson"] = 512
TEXT_MEGABYTE_LIMIT = 256
LARGEST_NUMBER = 1e12
HEAD_BYTES, ROWS_IN_A_HEAD = 1 << 16, 4
# Not a spreadsheet's #REF! or #N/A, whose row must not go missing unseen.
_COMMENT = re.compile(r"#(?![A-Z/0]+[!?]|N/A|NV|#)")
_MAY_BE_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}\.\d{3}")

Content = TypeVar("Content")


class Head:
    """The start of a file, which is enough to tell its format."""

    def __init__(self, text: str, is_partial: bool = False) -> None:
        self.text, self.is_partial = text, is_partial

    @cached_property
    def rows(self) -> list[list[str]]:
        """The first few rows, as fields."""
        lines = (line.strip() for line in self.text.splitlines())
        rows = (split_fields(line) for line in lines if not _COMMENT.match(line))
        return list(itertools.islice(filter(None, rows), ROWS_IN_A_HEAD))

    @cached_property
    def numbers(self) -> list[float]:
        """The first row, if all of it is numbers. The reader will refuse a decimal comma."""
        try:
            return [float(field.replace(",", ".")) for field in self.rows[0]] if self.rows else []
        except ValueError:
            return []


def read_head(file: Path) -> Head:
    """Return a file's start, whatever its encoding, so that its reader can name what is wrong."""
    if not file.is_file():
        return Head("")
    with file.open("rb") as content:
        start = content.read(HEAD_BYTES)
    return Head(start.replace(b"\0", b"").decode("ascii", "ignore"), len(start) == HEAD_BYTES)


def checked_file(file: Path) -> Path:
    """Return the file, if it is one and is within the limit for its kind."""
    if not file.is_file():
        raise InputError(f"{file}: there is no such file")
    limit = MEGABYTE_LIMITS.get(file.suffix.lower(), TEXT_MEGABYTE_LIMIT)
    if (size := file.stat().st_size) > limit << 20:
        raise InputError(f"{file} has {size:,} bytes; the limit for such a file is {limit} MiB")
    return file


def read_json(file: Path, shape: TypeAdapter[Content], kind: str) -> Content:
    content = checked_file(file).read_bytes()
    try:
        return shape.validate_python(json.loads(content))
    except ValidationError as error:
        raise InputError(f"{file} is not {kind}: {first_problem(error)}") from None
    except UnicodeDecodeError:
        raise _not_utf8(file) from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{file} is not valid JSON: {error}") from None


def read_text(file: Path) -> str:
    try:
        return checked_file(file).read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise _not_utf8(file) from None


def _not_utf8(file: Path) -> InputError:
    return InputError(f"{file} is not UTF-8 text; save it with that encoding")


def read_lines(file: Path) -> Iterator[tuple[int, str]]:
    """Yield each line that is not blank, with its number."""
    for number, line in enumerate(read_text(file).split("\n"), start=1):
        if line := line.strip():
            yield number, line


def split_fields(line: str) -> list[str]:
    """Split at semicolons, commas or white space. A decimal comma stays inside its field."""
    line = line.replace('"', "").rstrip(",; \t")
    if ";" in line:
        return [field.strip() for field in line.split(";")]
    fields = [field.strip() for field in line.split(",")]
    is_spaced = len(fields) == 1 or len("".join(fields).split()) > 1
    return line.split() if is_spaced else fields


def read_rows(file: Path) -> Iterator[tuple[int, list[str]]]:
    for number, line in read_lines(file):
        if not _COMMENT.match(line) and (fields := split_fields(line)):
            # Spreadsheets that part fields by semicolons also group digits by points.
            if ";" in line and (unclear := list(filter(_MAY_BE_THOUSANDS.fullmatch, fields))):
                problem = f"the point in {unclear[0]} may mark thousands; part the fields by commas"
                raise bad_line(file, number, problem)
            yield number, fields


def bad_line(file: Path, line: int, problem: str) -> InputError:
    return InputError(f"{file}, line {line}: {problem}")


def to_number(file: Path, line: int, field: str) -> float:
    try:
        if abs(number := float(field)) < LARGEST_NUMBER:
            return number
    except ValueError:
        pass
    advice = "; write numbers with a decimal point and no commas" if "," in field else ""
    raise bad_line(file, line, f"{field[:40]!r} is not a usable number{advice}")


def wrong_length(file: Path, line: int, fields: list[str], columns: Sequence[str]) -> InputError:
    return bad_line(
        file,
        line,
        f"{' '.join(fields)[:60]!r} has {len(fields)} fields, but a row is {', '.join(columns)}",
    )


def read_table(
    file: Path, columns: Sequence[str], optional: int = 0
) -> tuple[np.ndarray, np.ndarray]:
    """Return line numbers and rows of numbers. The last `optional` columns may be left NaN."""
    lines, rows = [], []
    for line, fields in read_rows(file):
        absent = len(columns) - len(fields)
        if not 0 <= absent <= optional:
            raise wrong_length(file, line, fields, columns)
        lines.append(line)
        rows.append([to_number(file, line, field) for field in fields] + [np.nan] * absent)
    return np.array(lines, dtype=np.int64), np.array(rows).reshape(-1, len(columns))


def whole_numbers(
    file: Path, lines: np.ndarray, column: np.ndarray, name: str, least: int, most: int
) -> np.ndarray:
    """Return a column as integers, or name a line that holds none from `least` to `most`."""
    is_bad = (column != column.round()) | (column < least) | (column > most)
    if is_bad.any():
        row = is_bad.argmax()
        problem = f"the {name} is {column[row]:g}, not a whole number from {least} to {most}"
        raise bad_line(file, lines[row], problem)
    return column.astype(np.int64)
