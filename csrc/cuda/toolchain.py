"""Which GPU architectures to build for, and the calls to nvcc. setup.py and the tests use it."""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Sequence

VARIABLE = "TORCH_CUDA_ARCH_LIST"
FLAGS = ["-std=c++17", "-O3", "-Icsrc", "-Xcompiler=-fPIC,-fvisibility=hidden"]


class BuildError(Exception):
    pass


def parse_architectures(text: str) -> list[str]:
    """Turns "8.7;9.0+PTX" into sm_87, sm_90 and compute_90."""
    codes = []
    for entry in re.findall(r"[^\s;,]+", text):
        match = re.fullmatch(r"(\d+)\.(\d[af]?)(\+PTX)?", entry, re.IGNORECASE)
        if match is None:
            raise BuildError(f"{VARIABLE} holds {entry!r}; write it as in '8.7;9.0+PTX'")
        number = match[1] + match[2].lower()
        codes += [f"sm_{number}", f"compute_{number}"] if match[3] else [f"sm_{number}"]
    return list(dict.fromkeys(codes))


def _capabilities_present() -> str:
    if shutil.which("nvidia-smi") is None:
        return ""
    query = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
    done = subprocess.run(query, capture_output=True, text=True)
    return " ".join(re.findall(r"(?m)^\d+\.\d$", done.stdout))


def find_nvcc() -> str | None:
    home = os.environ.get("CUDA_HOME")
    if home:
        return shutil.which("nvcc", path=os.path.join(home, "bin"))
    return shutil.which("nvcc") or shutil.which("nvcc", path="/usr/local/cuda/bin")


def wanted_architectures() -> list[str]:
    """Those listed, else those of the GPUs present that nvcc can build. Empty for none."""
    text = os.environ.get(VARIABLE, "")
    if text.strip().lower() == "none":
        return []
    if listed := parse_architectures(text):
        if reason := _why_no_nvcc():
            raise BuildError(
                f"{VARIABLE} asks for CUDA kernels, but {reason}. Install the CUDA toolkit, "
                f"or set {VARIABLE}=none to build without them."
            )
        return listed
    present = parse_architectures(_capabilities_present())
    reason = present and _why_no_nvcc()
    known = run_nvcc([], ["--list-gpu-code"]).split() if present and not reason else []
    for code in set(present) - set(known):
        print(f"no CUDA kernels for {code}: {reason or 'nvcc lacks it'}", file=sys.stderr)
    return [code for code in present if code in known]


def _why_no_nvcc() -> str | None:
    nvcc = find_nvcc()
    if nvcc is None:
        return (
            f"there is no nvcc {'in CUDA_HOME/bin' if os.environ.get('CUDA_HOME') else 'on PATH'}"
        )
    printed = subprocess.run([nvcc, "--version"], capture_output=True, text=True).stdout
    release = re.search(r"release (\d+)", printed)
    return None if release and int(release[1]) >= 12 else f"{nvcc} is not of CUDA 12 or later"


def run_nvcc(architectures: Sequence[str], arguments: Sequence[str]) -> str:
    targets = [f"-gencode=arch=compute_{code.split('_')[1]},code={code}" for code in architectures]
    command = [find_nvcc() or "nvcc", *targets, *arguments]
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if done.returncode:
        raise BuildError(f"nvcc cannot build for {' '.join(architectures)}:\n{done.stdout}")
    return done.stdout
