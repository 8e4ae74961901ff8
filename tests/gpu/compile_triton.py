"""Compiles the Triton kernels for a GPU that need not be there, and prints a JSON line for each.

    python tests/gpu/compile_triton.py 90 bfloat16,float32 [--every-tile] [--only TEXT]

It is a program of its own, as a process that interprets Triton cannot compile it.
"""

import argparse
import json
import re
import subprocess
import tempfile
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.errors import OutOfResources

from uavkernels.ops.gpu import trial, triton_launch
from uavkernels.ops.gpu.survey import example_calls
from uavkernels.ops.registration import OPERATIONS

SHARED_KB = {80: 163, 86: 99, 87: 163, 89: 99, 90: 227, 120: 99}


def pretend_to_have(capability):
    """With this much of a driver, Triton does everything for a launch but the launch."""
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    triton.runtime.driver.set_active(driver)


def resources(compiled):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    ptx = compiled.asm["ptx"]
    return {
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled": int(re.search(r"STACK:(\d+)", usage)[1]),
        "shared": compiled.metadata.shared,
        "matrix_instructions": bool(re.search(r"wgmma\.mma|mma\.sync", ptx)),
        "wide_loads": bool(re.search(r"ld\.global[.\w:]*\.v[24]|cp\.async", ptx)),
    }


def with_batch(inputs, batch):
    def resized(tensor):
        shape = (batch, *tensor.shape[1:])
        has_batch = tensor.dim() > 1 and len(tensor) == len(inputs[0])
        return tensor.new_empty_strided(shape, tensor.stride()) if has_batch else tensor

    return [resized(each) if isinstance(each, torch.Tensor) else each for each in inputs]


def forward_and_backward(operation, inputs):
    result = operation.gpu.forward("triton", *inputs)
    if operation.fake_backward is None:
        return
    grad, more = (result[0], result) if isinstance(result, tuple) else (result, ())
    if "batch_norm" in operation.name:
        more = more[1:]
    both_gradients = (True, True) if "depthwise" in operation.name else ()
    operation.gpu.backward("triton", grad, *inputs, *more, *both_gradients)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("capability", type=int, choices=SHARED_KB)
    parser.add_argument("dtypes")
    parser.add_argument("--every-tile", action="store_true")
    parser.add_argument("--only", default="", help="a pattern for the kernels' names")
    options = parser.parse_args()
    pretend_to_have(options.capability)
    seen = set()

    def start(function, programs, arguments, constants):
        name = f"{function.fn.__module__.removeprefix('uavkernels.ops.')}.{function.fn.__name__}"
        if not re.search(options.only, name):
            return
        compiled = function.warmup(*arguments, grid=(programs,), **constants)
        limit = 1024 * SHARED_KB[options.capability]
        if compiled.metadata.shared > limit:
            raise OutOfResources(compiled.metadata.shared, limit, "shared memory")
        if compiled.hash not in seen:
            seen.add(compiled.hash)
            line = {
                "kernel": name,
                "dtype": dtype,
                "batch": batch,
                **resources(compiled),
                "constants": constants,
            }
            print(json.dumps(line), flush=True)

    triton_launch.start = start
    for dtype in options.dtypes.split(","):
        for operation in OPERATIONS:
            for inputs in example_calls(operation, getattr(torch, dtype)):
                now = trial.current.trial = trial.Trial()
                batch = 2
                while now.configuration < (now.configurations if options.every_tile else 1):
                    forward_and_backward(operation, inputs)
                    now.configuration += 1
                now.configuration = 0
                for batch in (1, 16):  # Any kernel that these compile is printed too.
                    forward_and_backward(operation, with_batch(inputs, batch))


if __name__ == "__main__":
    main()
