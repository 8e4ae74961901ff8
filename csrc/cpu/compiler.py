"""Finds out whether this machine can compile the CPU kernels. setup.py and the tests use it."""

import os
import shlex
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

# It needs what the kernels need: Python's headers, C++17, and OpenMP's header and library.
PROBE = """
#include <Python.h>
#include <omp.h>
#include <optional>
int threads() { return std::optional<int>(omp_get_max_threads()).value(); }
"""


def why_unusable() -> str | None:
    """Return why the compiler that setuptools would use cannot build the kernels, or None."""
    if sys.platform == "win32":
        return "the kernels are written for GCC and Clang, and Python on Windows builds with MSVC"
    compiler = os.environ.get("CXX") or sysconfig.get_config_var("CXX") or "c++"
    flags = " ".join(os.environ.get(name, "") for name in ("CPPFLAGS", "CXXFLAGS", "LDFLAGS"))
    command = [*shlex.split(compiler), "-std=c++17", "-fopenmp", "-fPIC", "-shared"]
    command += [f"-I{sysconfig.get_path(name)}" for name in ("include", "platinclude")]
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "probe.cpp")
        source.write_text(PROBE)
        command += [str(source), "-o", str(source.with_suffix(".so")), *shlex.split(flags)]
        try:
            done = subprocess.run(command, capture_output=True, text=True, errors="replace")
        except OSError as error:
            return f"the compiler {compiler} cannot be run ({error.strerror})"
    if done.returncode:
        return f"{compiler} cannot build C++17 with OpenMP and Python.h:\n{done.stderr.strip()}"
    return None
