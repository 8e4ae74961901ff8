"""Offers the NEON kernels as one more instruction set, by running them under qemu-user.

Python and torch stay on this machine. Each call's arrays are copied into a file that server.cpp
maps, and back afterwards.
"""

import atexit
import ctypes
import functools
import mmap
import os
import platform
import shutil
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import pytest

CSRC = Path(__file__).parents[2] / "csrc"
COMPILER, EMULATOR = "aarch64-linux-gnu-g++", "qemu-aarch64"
FLAGS = ["-std=c++17", "-O3", "-fopenmp", "-ffp-contract=fast", "-DUAVKERNELS_ISA=baseline"]
FILE_BYTES = 4 << 30  # The file is sparse.
ALIGNMENT = 64


def emulated(name):
    """Return the fixture parameter for emulated NEON in a list, which is empty on a real Arm."""
    if platform.machine() == "aarch64":
        return []
    is_missing = not (shutil.which(COMPILER) and shutil.which(EMULATOR))
    skip = pytest.mark.skipif(is_missing, reason=f"NEON needs {COMPILER} and {EMULATOR}")
    return [pytest.param(name, marks=[pytest.mark.slow, skip])]


class Span(NamedTuple):
    """Stands for an address among a call's words, with the bytes that belong to it."""

    start: int
    length: int


def view_words(view, itemsize=4):
    address, shape, strides = view or (0, (0,) * 4, (0,) * 4)
    last = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    span = Span(address, itemsize * (last + 1) if all(shape) else 0)
    return [span if address else -1, *words(shape), *words(strides)]


def words(value):
    """Return an argument as server.cpp reads it."""
    if value is None or (isinstance(value, tuple) and value[2:] and isinstance(value[2], tuple)):
        return view_words(value)
    if isinstance(value, (list, tuple)):
        return [len(value), *(word for item in value for word in words(item))]
    return [int(value) if isinstance(value, int) else value]


def joined(spans):
    """Return the starts and ends of blocks that hold the spans, so that aliases stay aliases."""
    blocks = []
    for start, length in sorted(spans):
        if blocks and start <= blocks[-1][1]:
            blocks[-1][1] = max(blocks[-1][1], start + length)
        else:
            blocks.append([start, start + length])
    return blocks


def build(folder):
    def compile_one(source):
        target = folder / f"{source.parent.name}-{source.stem}.o"
        subprocess.run([COMPILER, *FLAGS, f"-I{CSRC}", "-c", source, "-o", target], check=True)
        return target

    sources = [path for path in CSRC.glob("cpu/**/*.cpp") if path.stem != "bindings"]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = list(pool.map(compile_one, [*sources, Path(__file__).with_name("server.cpp")]))
    subprocess.run([COMPILER, "-static", "-fopenmp", *objects, "-o", folder / "server"], check=True)
    return folder / "server"


class Neon:
    """Has the methods of the extension's `InstructionSet`."""

    supported = True

    def __init__(self):
        folder = Path(tempfile.mkdtemp())
        atexit.register(shutil.rmtree, folder)
        with open(folder / "memory", "w+b") as file:
            file.truncate(FILE_BYTES)
            self._memory = mmap.mmap(file.fileno(), FILE_BYTES)
        command = [EMULATOR, "-cpu", "cortex-a72", build(folder), file.name, str(FILE_BYTES)]
        self._server = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        atexit.register(self._server.communicate)
        self.name = self._server.stdout.readline().strip()
        assert self.name == "neon"

    def __getattr__(self, kernel):
        return lambda *arguments: self.send([kernel, *words(list(arguments))[1:]])

    def new_program(self):
        return Program(self)

    def send(self, line):
        places, free = [], 0
        for start, end in joined(word for word in line if isinstance(word, Span)):
            offset = free + (start - free) % ALIGNMENT
            free = offset + end - start
            if free > FILE_BYTES:
                pytest.skip("the arrays span more than the file that is shared with the emulator")
            self._memory[offset:free] = ctypes.string_at(start, end - start)
            places.append((start, end, offset))

        def in_file(span):
            start, _, offset = next(place for place in places if span.start <= place[1])
            return offset + span.start - start

        line = [in_file(word) if isinstance(word, Span) else word for word in line]
        print(*line, file=self._server.stdin, flush=True)
        answer = self._server.stdout.readline()
        assert answer, f"the emulator ended in {line[0]}"
        for start, end, offset in places:
            after = self._memory[offset : offset + end - start]
            if after != ctypes.string_at(start, end - start):  # Inputs may be read-only.
                ctypes.memmove(start, after, len(after))
        return int(answer)


class Program:
    """Has the methods of the extension's `Program`, and sends its steps with each run."""

    def __init__(self, neon):
        self._neon, self._steps = neon, []

    def add(self, kernel, operands, *others):
        line = [kernel, len(operands)]
        for place, operand in enumerate(operands):
            are_indices = (kernel, place) == ("take_rows", 2)
            line += view_words(operand, 8 if are_indices else 4)
        self._steps.append(line + words(list(others))[1:])

    def run(self, pixels, arenas, results, first, last, threads):
        def span(rows, itemsize):
            address, count, length = rows
            return Span(address, count * length * itemsize)

        line = ["run_steps", span(pixels, 1), *pixels[1:], span(arenas, 4), *arenas[1:]]
        line += [span(results, 4), results[2], threads, last - first]
        self._neon.send(line + [word for step in self._steps[first:last] for word in step])


@functools.cache
def neon():
    return Neon()
