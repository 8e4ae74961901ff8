"""Each row of the papers' ablation tables, as docs/papers.md gives it, is built and stepped."""

import re
import shlex
from pathlib import Path

import pytest
import torch

from uavkernels.cli.arguments import parse_options
from uavkernels.models import create_model
from uavkernels.models.catalog import preset
from uavkernels.models.networks.backbones.hpfnet import HPFNet
from uavkernels.models.networks.building import build_model

from .helpers import TINY_AUTOUAVFORMER, TINY_MODEL, count, some_targets

PAGE = (Path(__file__).parents[1] / "docs" / "papers.md").read_text()
# The number of rows in each ablation table of the papers.
ROWS = {"HSF-DETR": {1: 9, 2: 4, 3: 3, 4: 9, 5: 9}, "AutoUAVFormer": {2: 4, 3: 4, 4: 3, 5: 4, 6: 6}}
# Sizes that no row varies.
SMALL = {
    "hsf-detr": TINY_MODEL | {"stage_depths": (1, 1, 1, 1), "resnet_widths": (8, 8, 16, 16)},
    "autouavformer": TINY_AUTOUAVFORMER | {"backbone": "plain_nano", "sr_width": 8, "sr_blocks": 1},
}


def config_of(arguments):
    words = shlex.split(arguments.strip("`"))
    assert words[0] == "--model"
    assert set(words[2::2]) <= {"--set"}
    return preset(words[1]).config.replace(**parse_options(words[3::2], create_model))


def rows_of(paper, table):
    """Returns each row's config, and the cells after it."""
    chapter = PAGE.split(f"\n## {paper}\n")[1].split("\n## ")[0]
    section = chapter.split(f"### Table {table}:")[1].split("###")[0]
    rows = re.findall(r"(?m)^\| [^|]+ \| (`--model .*) \|$", section)
    return [(config_of(first), rest) for first, *rest in (row.split(" | ") for row in rows)]


TABLES = {(paper, table): rows_of(paper, table) for paper in ROWS for table in ROWS[paper]}
# The tables share rows, such as the full model.
CONFIGS = {
    config: f"{paper}-{table}-{number}"
    for (paper, table), rows in TABLES.items()
    for number, (config, _) in enumerate(rows, 1)
}


def test_the_page_has_every_row_and_they_differ():
    for (paper, table), rows in TABLES.items():
        assert len(rows) == len({config for config, _ in rows}) == ROWS[paper][table]


@pytest.mark.parametrize("config", CONFIGS, ids=CONFIGS.values())
def test_a_row_is_built_and_stepped(config):
    small = config.replace(num_classes=3, neck_depth=1, decoder_layers=1, **SMALL[config.family])
    model = build_model(small)
    losses = model(torch.rand(2, 3, 64, 64), some_targets(2, 1))
    assert ("sr" in losses) == bool(getattr(config, "sr_weight", 0))
    sum(losses.values()).backward()
    assert [name for name, own in model.named_parameters() if own.grad is None] == []

    first = next(model.backbone.parameters())
    before = first.detach().clone()
    torch.optim.SGD(model.parameters(), lr=0.01).step()
    assert not torch.equal(first, before)
    assert sum(own.sum() for own in model.parameters()).isfinite()


@pytest.mark.slow
@pytest.mark.parametrize(("config", "cells"), TABLES["HSF-DETR", 4])
def test_the_backbones_counts_are_those_on_the_page(config, cells):
    model = build_model(config.replace(num_classes=10)).fuse()
    assert f"{count(model) / 1e6:.2f} M" == cells[-1]


def test_mpc_3x_has_the_papers_count_and_later_attention_is_smaller():
    def count_in_stages(config):
        return sum(count(stage[1]) for stage in HPFNet(config).stages)

    assert count_in_stages(TABLES["HSF-DETR", 2][1][0]) == 2_802_544
    first, second, third = (count_in_stages(config) for config, _ in TABLES["HSF-DETR", 3])
    # Four attentions each have a norm, and a map to keys and queries of 16 and values of c.
    sizes = [4 * (2 * c + (c + 2) * (32 + c)) for c in (64, 32, 16)]
    assert [first - second, second - third] == [sizes[0] - sizes[1], sizes[1] - sizes[2]]


def test_the_d_fine_baseline_is_within_two_percent_of_the_papers_size():
    assert count(create_model("d-fine-m", num_classes=1)) == pytest.approx(19.8e6, rel=0.02)
