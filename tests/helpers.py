import json
import os
import subprocess
import sys
from contextlib import contextmanager

import numpy as np
import torch

from uavkernels.models import Target, train

# The nano model and its recipe, cut down until a step takes a moment.
TINY_MODEL = {
    "stem_width": 8,
    "stage_widths": (16, 16, 24, 24),
    "width": 32,
    "feedforward_width": 32,
    "num_queries": 12,
}
TINY_AUTOUAVFORMER = {"width": 32, "feedforward_width": 32, "num_queries": 12, "position_grid": 2}
TINY_RUN = {**TINY_MODEL, "size": 64, "batch_size": 2, "progress": False}
# Fewer modules, for tests of what surrounds a model. WHOLE puts them back.
LEAN = {"multiscalenet": False, "pacst": False, "mpc_steps": 2, "decoder_layers": 1}
WHOLE = {"multiscalenet": True, "pacst": True, "mpc_steps": 3, "decoder_layers": 2}
LEAN_MODEL = TINY_MODEL | LEAN
LEAN_RUN = TINY_RUN | LEAN
# Format version 1 of checkpoints and search state need not name these.
LATER_OPTIONS = ["precision", "scene_tile", "scene_overlap", "background_share", "accumulate"]
LATER_OPTIONS += ["ranks", "zero_pad_stem"]
ONE_THREAD = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}


@torch.no_grad()
def randomise(module):
    """Zero-initialised scales and heads would hide most faults."""
    for parameter in module.parameters():
        if parameter.dim() > 1:
            parameter.normal_(0, parameter[0].numel() ** -0.5)
        else:
            parameter.add_(0.2 * torch.randn_like(parameter))
    for norm in module.modules():
        if isinstance(norm, torch.nn.BatchNorm2d):
            norm.weight.uniform_(0.5, 1.2)
            norm.running_mean.normal_(0, 0.2)
            norm.running_var.uniform_(0.5, 1.5)
    return module


def train_tiny(dataset, name="run", **options):
    return train(
        dataset, "hsf-detr-nano", dataset.parent / name, **{"epochs": 1, **LEAN_RUN, **options}
    )


def labels_path(dataset, split):
    return dataset / "annotations" / f"instances_{split}.json"


@contextmanager
def editing(dataset, split):
    content = json.loads(labels_path(dataset, split).read_text())
    yield content
    labels_path(dataset, split).write_text(json.dumps(content))


def count(module):
    return sum(parameter.numel() for parameter in module.parameters())


def some_targets(*counts):
    return [
        Target(torch.randint(3, (n,)), 0.1 + torch.rand(n, 4) * torch.tensor([0.8, 0.8, 0.1, 0.1]))
        for n in counts
    ]


def write_clip(path, frames):
    """At 25 frames a second. The top left corner of frame n is a grey of 4n."""
    import av

    random = np.random.default_rng(0)
    options = {"movflags": "faststart"} if path.suffix == ".mp4" else {}
    with av.open(path.absolute(), "w", options=options) as container:
        codec = "mpeg4" if path.suffix == ".avi" else "h264"
        stream = container.add_stream(codec, 25, {"crf": "8"}, width=96, height=64, bit_rate=10**7)
        for number in range(frames):
            pixels = random.integers(0, 256, (64, 96, 3), dtype=np.uint8)
            pixels[:16, :16] = 4 * number % 256
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        container.mux(stream.encode())
    return path


def on_two_ranks(*arguments):
    """Runs a script or module under torchrun on loopback, and returns what it printed."""
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    on_loopback = ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [sys.executable, *torchrun, *on_loopback, *map(str, arguments)]
    done = subprocess.run(command, env=ONE_THREAD, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr
    return done.stdout


def as_assignments(options):
    """For the command line."""
    values = {n: ",".join(map(str, v)) if isinstance(v, tuple) else v for n, v in options.items()}
    return [f"--set={name}={value}" for name, value in values.items() if name != "progress"]
