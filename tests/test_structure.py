"""Imports run one way, and the base install needs none of the detectors' libraries."""

import ast
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
LAYERS = {"ops": 0, "nn": 1, "data": 1, "metrics": 2, "models": 3, "search": 4, "cli": 5}
DETECT_EXTRA = ["PIL", "accelerate", "av", "matplotlib", "onnx", "onnxruntime", "onnxscript"]
DETECT_EXTRA += ["safetensors", "scipy", "tensorboard", "timm", "yaml"]


def imported_parts(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                package, _, rest = f"{prefix}{alias.name}".partition(".")
                if package == "uavkernels":
                    yield rest.partition(".")[0]


def test_imports_run_one_way():
    for layer, height in LAYERS.items():
        files = list(
            (ROOT / layer if layer in ("models", "search") else ROOT / "uavkernels" / layer).rglob(
                "*.py"
            )
        )
        assert files
        for file in files:
            for part in imported_parts(file):
                assert part == layer or LAYERS.get(part, -1) < height, f"{file} imports {part}"


def run_without_the_extra(*arguments):
    script = (
        f"import sys; sys.modules.update(dict.fromkeys({DETECT_EXTRA}));"
        "from uavkernels.cli import main; main()"
    )
    return subprocess.run(
        [sys.executable, "-c", script, *arguments], capture_output=True, text=True
    )


def test_info_needs_no_extra():
    done = run_without_the_extra("info")
    assert (done.returncode, done.stderr) == (0, "")


def test_a_detector_command_says_what_to_install():
    done = run_without_the_extra("demo")
    assert done.returncode == 1
    assert ".[detect]" in done.stderr
    assert "Traceback" not in done.stderr
