"""Imports run one way, and each kind of install needs only its own libraries."""

import ast
import json
import subprocess
import sys
from pathlib import Path

import pytest

import uavkernels

ROOT = Path(__file__).parents[1]
# Each part may import those that it lists, and whatever they may import.
BELOW = {
    "cli": ["search", "workloads"],
    "search": ["models"],
    "models": ["models.training"],  # The public names.
    "models.training": ["models.deploy", "experiments"],
    "models.deploy": ["models.weights"],
    "models.weights": ["models.networks", "runtime"],
    "models.networks": ["nn"],
    "workloads": ["nn"],
    "compat": ["ops"],
    "nn": ["ops"],
    "ops": ["shared"],
    "experiments": ["metrics"],
    "runtime": ["metrics"],
    "metrics": ["data"],
    "data": ["shared"],
    "shared": [],  # The files at the package's top.
}
# The catalog pairs each network with its training recipe.
BELONGS_TO = {"models.catalog": "models.training", "models.tensor_file": "models.weights"}
NEED_TORCH = ["torch", "torchvision", "timm", "accelerate", "safetensors", "onnx", "onnxscript"]
DETECT_EXTRA = ["PIL", "accelerate", "av", "matplotlib", "onnx", "onnxruntime", "onnxscript"]
DETECT_EXTRA += ["rasterio", "safetensors", "scipy", "tensorboard", "timm", "yaml"]


def modules():
    """Yields each source file, with its name below `uavkernels`."""
    for folder, base in [("uavkernels", "uavkernels"), ("models", ""), ("search", "")]:
        for file in (ROOT / folder).rglob("*.py"):
            parts = file.relative_to(ROOT / base).with_suffix("").parts
            yield file, ".".join(parts).removesuffix(".__init__")


def part_of(name):
    two, one = (".".join(name.split(".")[:length]) for length in (2, 1))
    return BELONGS_TO.get(two) or next((part for part in (two, one) if part in BELOW), "shared")


def allowed(part):
    return {part}.union(*map(allowed, BELOW[part]))


def imports(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from (f"{prefix}{alias.name}" for alias in node.names)


def test_imports_run_one_way():
    seen = set()
    for file, name in modules():
        if name in ("__init__", "__main__"):
            continue
        seen.add(part := part_of(name))
        assert part != "shared" or "." not in name, f"{file} has no place among the parts"
        for imported in imports(file):
            package, _, rest = imported.partition(".")
            if package == "uavkernels":
                assert part_of(rest) in allowed(part), f"{file} imports {imported}"
            elif part in allowed("runtime") | allowed("experiments"):
                assert package not in NEED_TORCH, f"{file} imports {imported}"
    assert seen == BELOW.keys()


def test_the_packages_names_are_there_when_asked_for():
    assert uavkernels.patch is uavkernels.nn.patching.patch
    assert uavkernels.backend is uavkernels.ops.dispatch.backend
    assert set(uavkernels.__all__) <= set(dir(uavkernels))
    assert not hasattr(uavkernels, "kernels")


def run_without(packages, *arguments):
    script = (
        f"import sys; sys.modules.update(dict.fromkeys({packages}));"
        "from uavkernels.cli import main; main()"
    )
    return subprocess.run(
        [sys.executable, "-c", script, *arguments], capture_output=True, text=True
    )


def test_help_imports_no_heavy_library():
    done = run_without([*NEED_TORCH, *DETECT_EXTRA, "numpy"], "--help")
    assert (done.returncode, done.stderr) == (0, "")


def test_info_needs_no_extra():
    done = run_without(DETECT_EXTRA, "info")
    assert (done.returncode, done.stderr) == (0, "")


def test_bench_needs_no_extra():
    arguments = ["bench", "depthwise", "--shape", "2,40,33,57", "--kernels", "3,9", "--json"]
    done = run_without([*DETECT_EXTRA, "pytest"], *arguments)
    assert (done.returncode, done.stderr) == (0, "")
    assert json.loads(done.stdout)["shape"] == [2, 40, 33, 57]


@pytest.mark.parametrize("command", [["demo"], ["predict", "a.jpg", "--out", "out"]])
def test_a_detector_command_says_what_to_install(command):
    done = run_without(DETECT_EXTRA, *command)
    assert done.returncode == 1
    assert ".[detect]" in done.stderr
    assert "Traceback" not in done.stderr
