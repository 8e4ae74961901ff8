import json
import re
from contextlib import contextmanager

import torch

from uavkernels.models import Target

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


def renamed(name, renames):
    for pattern, replacement in renames:
        name = re.sub(pattern, replacement, name)
    return name
