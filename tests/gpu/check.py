"""`make gpu-check`: builds for this machine's GPU, tests and times the kernels, and saves it all.

    python tests/gpu/check.py RESULTS [STAGE ...]

With no GPU it is a dry run: the kernels are emulated, and the benchmarks run on the CPU.
"""

import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

ROOT = Path(__file__).parents[2]
SITE = ROOT / "build" / "gpu-check"
HAS_GPU = torch.cuda.is_available()

PYTHON = [sys.executable, "-P"]  # -P keeps the unbuilt sources off the path.
PYTEST = [*PYTHON, "-m", "pytest", "-q", "-m", "gpu and not slow", "--tb=short"]
# Most of the time goes to compiling, on the CPU. Each process takes about 1 GB of the GPU.
WORKERS = min(os.cpu_count(), torch.cuda.mem_get_info()[1] // 2**31 if HAS_GPU else 8, 16)
IN_PARALLEL = [f"--numprocesses={WORKERS}", "--dist=worksteal"]
BENCHMARKS = [*PYTEST, "--benchmark", "benchmarks/test_ops.py", "benchmarks/test_models.py"]
BENCHMARKS += ["-k", "not tenfold", *([] if HAS_GPU else ["--dry-run", "--no-compile"])]
SANITIZED = {
    "memcheck": [
        "test_every_tile and (float32 or bfloat16) and triton and (depthwise or grid)",
        "test_every_tile and (float32 or bfloat16) and triton and attention",
        "(test_every_tile or test_layouts or wild or outside_det) and cuda and not attention]",
        "(test_layouts or wild or outside_det) and triton and not half and not sliced_",
        "(large_kernels or other_head_widths or every_radix or dilations) and triton",
    ],
    "racecheck": ["test_every_tile and cuda"],
}


def run(log, command, **variables):
    path = os.pathsep.join(filter(None, [str(SITE), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": path, "PYTHONUNBUFFERED": "1"} | variables
    with log.open("a") as file:
        done = subprocess.run(command, cwd=ROOT, env=environment, stdout=file, stderr=file)
    return done.returncode == 0


def build(log):
    shutil.rmtree(SITE, ignore_errors=True)
    offline = ["--no-build-isolation", "--no-deps", "--no-index"]
    install = [*PYTHON, "-m", "pip", "install", *offline, "--target", SITE, "."]
    return run(log, install) and run(log, [*PYTHON, "-m", "uavkernels", "info"])


def tests(log):
    command = [*PYTEST, *IN_PARALLEL, "-rfEs", "--durations=10", "tests/ops", "tests/gpu"]
    return run(log, command, OMP_NUM_THREADS="1")


def sanitizer(log):
    if not HAS_GPU or shutil.which("compute-sanitizer") is None:
        return None
    commands = [
        [
            *("compute-sanitizer", f"--tool={tool}", "--error-exitcode=1"),
            *("--report-api-errors=no", *PYTEST, "-k", selection, "tests/ops", "tests/gpu"),
        ]
        for tool, selections in SANITIZED.items()
        for selection in selections
    ]
    # With torch's allocator, a stray access would land in its pool and go unseen.
    variables = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "OMP_NUM_THREADS": "1"}
    with ThreadPoolExecutor(WORKERS) as pool:
        return all(list(pool.map(lambda command: run(log, command, **variables), commands)))


def benchmarks(log):
    if HAS_GPU:  # Fills the compilers' caches on every core, and times nothing.
        warm_up = [*BENCHMARKS, *IN_PARALLEL, "--benchmark-disable", "-k", "test_op and papers"]
        run(log, warm_up, OMP_NUM_THREADS="1", TORCHINDUCTOR_COMPILE_THREADS="1")
    return run(log, [*BENCHMARKS, f"--benchmark-json={log.with_suffix('.json')}"])


def main():
    results, stages = Path(sys.argv[1]).resolve(), [build, tests, sanitizer, benchmarks]
    by_name = {stage.__name__: stage for stage in stages}
    if unknown := set(sys.argv[2:]) - set(by_name):
        sys.exit(f"there is no stage {unknown.pop()}; the stages are {', '.join(by_name)}")
    results.mkdir(parents=True, exist_ok=True)
    print(torch.cuda.get_device_name() if HAS_GPU else "There is no GPU: this is a dry run.")
    failed = False
    for name in sys.argv[2:] or by_name:
        log, start = results / f"{name}.log", time.monotonic()
        log.write_text("")
        passed = by_name[name](log)
        verdict = {True: "passed", False: "FAILED", None: "cannot run here"}[passed]
        print(f"{name}: {verdict} ({time.monotonic() - start:.0f} s), {log}", flush=True)
        failed |= passed is False
        if failed and name == "build":
            break
    sys.exit(failed)


if __name__ == "__main__":
    main()
