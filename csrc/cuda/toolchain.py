"""Which GPU architectures to build for, and the calls to nvcc. setup.py and the tests use it."""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Sequence

VARIABLE = "TORCH_CUDA_ARCH_LIST"
STRICT_VARIABLE = "UAVKERNELS_REQUIRE_KERNELS"
FLAGS = ["-std=c++17", "-O3", "-Icsrc", "-Xcompiler=-fPIC,-fvisibility=hidden"]

# The names that torch takes in the list, and what they stand for there.
NAMED = {
    "kepler": "3.5+PTX",
    "kepler+tesla": "3.7",
    "maxwell": "5.0 5.2+PTX",
    "maxwell+tegra": "5.3",
    "pascal": "6.0 6.1+PTX",
    "volta": "7.0+PTX",
    "volta+tegra": "7.2",
    "turing": "7.5+PTX",
    "ampere": "8.0 8.6+PTX",
    "ampere+tegra": "8.7",
    "ada": "8.9+PTX",
    "hopper": "9.0+PTX",
    "blackwell": "10.0 10.3 12.0 12.1+PTX",
    "blackwell+tegra": "11.0",
    "rubin": "10.7+PTX",
}


class BuildError(Exception):
    pass


def leave_out(kernels: str, reason: str) -> None:
    """Say that the build goes on without some kernels, or fail if they are required."""
    if os.environ.get(STRICT_VARIABLE, "") not in ("", "0"):
        raise BuildError(f"{STRICT_VARIABLE} asks for the {kernels} kernels, but {reason}")
    print(f"no {kernels} kernels: {reason}", file=sys.stderr)


def parse_architectures(text: str) -> list[str]:
    """Turn "8.7;9.0+PTX", or "8.7;Hopper", into sm_87, sm_90 and compute_90."""
    expanded = [NAMED.get(entry.lower(), entry) for entry in re.findall(r"[^\s;,]+", text)]
    codes = []
    for entry in " ".join(expanded).split():
        match = re.fullmatch(r"(\d+)\.(\d[af]?)(\+PTX)?", entry, re.IGNORECASE)
        if match is None:
            raise BuildError(
                f"{VARIABLE} holds {entry!r}; write it as in '8.7;9.0+PTX' or 'Ampere'"
            )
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
    text = os.environ.get(VARIABLE, "").strip(" \t\n;,")
    if text.lower() == "none":
        return []
    if text.lower() not in ("", "native"):
        # Torch's containers export the list, also those that have no nvcc.
        if reason := _why_no_nvcc():
            leave_out("CUDA", reason)
            return []
        return parse_architectures(text)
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
    return None if _release(nvcc) >= (12, 0) else f"{nvcc} is not of CUDA 12 or later"


def _release(nvcc: str) -> tuple[int, int]:
    printed = subprocess.run([nvcc, "--version"], capture_output=True, text=True).stdout
    release = re.search(r"release (\d+)\.(\d+)", printed)
    return (int(release[1]), int(release[2])) if release else (0, 0)


def local_version(architectures: Sequence[str]) -> str:
    """Return the end of a CUDA build's version, such as +cu130.sm87.sm90.ptx90, or else ""."""
    if not architectures:
        return ""
    major, minor = _release(find_nvcc() or "nvcc")
    names = [code.replace("sm_", "sm").replace("compute_", "ptx") for code in architectures]
    return f"+cu{major}{minor}.{'.'.join(names)}"


def run_nvcc(architectures: Sequence[str], arguments: Sequence[str]) -> str:
    targets = [f"-gencode=arch=compute_{code.split('_')[1]},code={code}" for code in architectures]
    command = [find_nvcc() or "nvcc", *targets, *arguments]
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if done.returncode:
        raise BuildError(f"nvcc cannot build for {' '.join(architectures)}:\n{done.stdout}")
    return done.stdout
