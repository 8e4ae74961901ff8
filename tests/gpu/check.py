"""`make gpu-check`: builds for this machine's GPU, tests and times it all, and saves the results.

    python tests/gpu/check.py RESULTS [STAGE ...]

With no GPU it is a dry run, which takes each stage through a tiny piece of its work on the CPU.
"""

import contextlib
import importlib.util
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from xml.etree import ElementTree

import torch

ROOT = Path(__file__).parents[2]
SITE = ROOT / "build" / "gpu-check"
HAS_GPU = torch.cuda.is_available()
SECONDS_FOR_A_STAGE = 460  # With the start and the clean-up, that is under 8 minutes.

PYTHON = [sys.executable, "-P"]  # -P keeps the unbuilt sources off the path.
PYTEST = [*PYTHON, "-m", "pytest", "--verbose", "--tb=short", "-rfEs"]
# Most of the time goes to compiling, on the CPU. Each process takes about 1 GB of the GPU.
WORKERS = min(os.cpu_count(), torch.cuda.mem_get_info()[1] // 2**31, 16) if HAS_GPU else 1
KERNEL_TESTS = ["tests/ops"]
KERNEL_TESTS += [
    f"tests/gpu/test_{name}.py" for name in ("choice", "on_device", "plain_layers", "scripts")
]
MODELS_NEED = ["pydantic", "timm", "safetensors", "accelerate", "scipy", "matplotlib"]
ONE_MODEL_IN_A_DRY_RUN = [] if HAS_GPU else ["-k", "hsf-detr"]
SANITIZED = {
    "memcheck": [
        "test_every_tile and (float32 or bfloat16) and triton and (depthwise or grid)",
        "test_every_tile and (float32 or bfloat16) and triton and (conv2d_on_gpu or batch_norm)",
        "test_every_tile and (float32 or bfloat16) and triton and attention",
        "(test_every_tile or test_layouts or wild or outside_det) and cuda and not attention]",
        "(test_layouts or wild or outside_det) and triton and not half and not sliced_",
        "(large_kernels or other_head_widths or every_radix or dilations) and triton",
    ],
    "racecheck": ["test_every_tile and cuda"],
}


class NotPassedError(Exception):
    """Holds the verdict of a stage that did not pass."""


class Stage:
    """Runs one stage's commands within its time limit, and writes its log as they go."""

    def __init__(self, results, name, seconds=SECONDS_FOR_A_STAGE):
        self.log, self.deadline = results / f"{name}.log", time.monotonic() + seconds
        self.counts = []  # Of the tests that passed and were skipped, in words.
        self.log.write_text("")
        self.log.with_suffix(".json").unlink(missing_ok=True)

    def require(self, *modules):
        if missing := [name for name in modules if importlib.util.find_spec(name) is None]:
            raise NotPassedError(f"SKIPPED, for lack of {', '.join(missing)}")

    def run(self, command, **variables):
        path = os.pathsep.join(filter(None, [str(SITE), os.environ.get("PYTHONPATH")]))
        variables |= {"PYTHONPATH": path, "PYTHONUNBUFFERED": "1"}
        if not HAS_GPU:
            variables["TORCHDYNAMO_DISABLE"] = "1"  # Compiling would take a dry run minutes.
        with self.log.open("a") as log:
            # In a session of its own, so that its workers and compilers can be ended with it.
            options = {"stdout": log, "stderr": log, "start_new_session": True}
            process = subprocess.Popen(command, cwd=ROOT, env=os.environ | variables, **options)
        try:
            status = process.wait(self.deadline - time.monotonic())
        except subprocess.TimeoutExpired:
            raise NotPassedError("TIMED OUT") from None
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
        if status != 0:
            raise NotPassedError("FAILED")

    def test(self, *arguments, marks="gpu and not slow", under=(), **variables):
        """Run pytest. It exits with 0 if it skips every test, but that is no pass."""
        with tempfile.TemporaryDirectory() as folder:
            report = Path(folder, "report.xml")
            self.run(
                [*under, *PYTEST, "-m", marks, f"--junitxml={report}", *arguments], **variables
            )
            suite = ElementTree.parse(report).find("testsuite")
        total, skipped = int(suite.get("tests")), int(suite.get("skipped"))
        if skipped == total:
            raise NotPassedError("SKIPPED, as every test was")
        self.counts.append(f"{total - skipped} ran and {skipped} skipped")

    def test_in_parallel(self, *arguments, most=WORKERS, **named):
        workers = min(most, WORKERS)
        parallel = [f"--numprocesses={workers}", "--dist=worksteal"] if workers > 1 else []
        threads = os.cpu_count() // workers if HAS_GPU else 1
        self.test(*parallel, "--durations=10", *arguments, OMP_NUM_THREADS=str(threads), **named)

    def benchmark(self, *arguments, warm_up=None, **variables):
        """`warm_up` picks cases that first run in parallel, with `variables`, to fill caches."""
        arguments = ["--benchmark", *arguments, *([] if HAS_GPU else ["--dry-run"])]
        if warm_up and HAS_GPU:
            # What fails here for lack of room may pass alone, and the timed run shows the rest.
            with contextlib.suppress(NotPassedError):
                self.test_in_parallel(*arguments, "--benchmark-disable", "-k", warm_up, **variables)
            self.counts.clear()
        self.test(*arguments, f"--benchmark-json={self.log.with_suffix('.json')}")


def build(stage):
    shutil.rmtree(SITE, ignore_errors=True)
    offline = ["--no-build-isolation", "--no-deps", "--no-index"]
    stage.run([*PYTHON, "-m", "pip", "install", *offline, "--target", SITE, "."])
    stage.run([*PYTHON, "-m", "uavkernels", "info"])


def tests(stage):
    stage.test_in_parallel(*KERNEL_TESTS, *([] if HAS_GPU else ["-k", "test_a_script"]))
    if HAS_GPU:  # The tests of a back end that is missing were only skipped.
        if torch.cuda.get_device_capability() >= (8, 0):
            stage.require("triton")
        if not any(SITE.glob("uavkernels/_cuda.*")):
            raise NotPassedError("SKIPPED the CUDA kernels, which the build left out")


def sanitizer(stage):
    if not HAS_GPU:
        return stage.test("-k", "test_layouts and cuda and grid", "tests/ops/test_suite.py")
    if shutil.which("compute-sanitizer") is None:
        raise NotPassedError("SKIPPED, for lack of compute-sanitizer")

    def sanitize(tool, selection):
        under = ["compute-sanitizer", f"--tool={tool}", "--error-exitcode=1"]
        under.append("--report-api-errors=no")
        # With torch's allocator, a stray access would land in its pool and go unseen.
        variables = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "OMP_NUM_THREADS": "1"}
        stage.test("-k", selection, *KERNEL_TESTS, under=under, **variables)

    with ThreadPoolExecutor(WORKERS) as pool:
        runs = [pool.submit(sanitize, tool, k) for tool, some in SANITIZED.items() for k in some]
    for run in runs:
        run.result()


def work(stage):
    stage.require(*MODELS_NEED)
    files = [f"tests/gpu/test_{name}.py" for name in ("work", "models", "training_replay")]
    with tempfile.TemporaryDirectory() as cache:  # It starts cold, as a new user does.
        stage.test_in_parallel(*files, most=4, marks="gpu", TRITON_CACHE_DIR=cache)


def ops(stage):
    selection = "papers" if HAS_GPU else "papers and multi_head_attention and forward"
    arguments = "benchmarks/test_ops.py", "-k", selection
    stage.benchmark(*arguments, warm_up=selection, TORCHINDUCTOR_COMPILE_THREADS="1")


def models(stage):
    stage.require(*MODELS_NEED)
    stage.benchmark("benchmarks/test_models.py", *ONE_MODEL_IN_A_DRY_RUN, warm_up="gpu")


def steps(stage):
    stage.require(*MODELS_NEED)
    stage.benchmark("benchmarks/test_training.py", *ONE_MODEL_IN_A_DRY_RUN, warm_up="gpu")


def throughput(stage):
    stage.require(*MODELS_NEED)
    stage.benchmark(*(f"benchmarks/test_{name}.py" for name in ("calls", "throughput")))


STAGES = {
    each.__name__: each for each in (build, tests, sanitizer, work, ops, models, steps, throughput)
}


def run_stages(results, names):
    """Print each stage's verdict, and return whether all of them passed."""
    all_passed = True
    for name in names:
        stage, start = Stage(results, name), time.monotonic()
        print(f"{name}: writing {stage.log}", flush=True)
        try:
            if HAS_GPU and name != "build" and not SITE.exists():
                raise NotPassedError("SKIPPED, as the build stage has not been run")
            STAGES[name](stage)
            verdict = "; ".join(["passed" if HAS_GPU else "the dry run worked", *stage.counts])
        except NotPassedError as error:
            verdict, all_passed = str(error), False
        line = f"{name}: {verdict} ({time.monotonic() - start:.0f} s)"
        print(line, flush=True)
        with stage.log.open("a") as log:
            print(line, file=log)
        if name == "build" and not all_passed:
            print("The later stages were not run.")
            break
    return all_passed


def main():
    results, names = Path(sys.argv[1]).resolve(), sys.argv[2:] or list(STAGES)
    if unknown := set(names) - set(STAGES):
        sys.exit(f"there is no stage {unknown.pop()}; the stages are {', '.join(STAGES)}")
    results.mkdir(parents=True, exist_ok=True)
    print(torch.cuda.get_device_name() if HAS_GPU else "There is no GPU: this is a dry run.")
    all_passed = run_stages(results, names)
    if HAS_GPU and any(results.glob("*.json")):
        print(f"For the tables in the docs, run: python -m benchmarks.publish {results}")
    sys.exit(0 if all_passed else 1)


if __name__ == "__main__":
    main()
