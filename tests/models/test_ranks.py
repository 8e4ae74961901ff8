import dataclasses
from pathlib import Path

import torch

from uavkernels.data.synthetic import write_synthetic_set
from uavkernels.models import evaluate
from uavkernels.models.catalog import preset
from uavkernels.models.training.arguments import configure
from uavkernels.models.training.job import Job
from uavkernels.models.training.ranks import Ranks

from ..helpers import on_two_ranks
from .test_freezing import assert_frozen
from .test_resuming import assert_same_run


def test_two_ranks_keep_equal_weights_count_each_image_once_and_resume(tmp_path):
    write_synthetic_set(data := tmp_path / "set", train=5, val=1, size=(64, 64))
    on_two_ranks(Path(__file__).with_name("on_two_ranks.py"), data, tmp_path)
    first, second = (torch.load(tmp_path / f"rank{rank}.pt") for rank in (0, 1))
    (steps, scores), other = first.pop("run"), second.pop("run")
    assert [own.pop("checked images") for own in (first, second)] == [3, 2]
    assert first.pop("tuning") == second.pop("tuning") == (2, "callback", True)
    torch.testing.assert_close(first, second, rtol=0, atol=0)

    bias = "model.decoder.class_heads.1.bias"
    (_, before), (losses, background), (skipped, unchanged), (last, _) = first.values()
    assert losses["class"] > 0
    assert not torch.equal(background[bias], before[bias])
    assert (skipped, bool(last)) == (None, True)
    torch.testing.assert_close(
        unchanged | {"counters": 0}, background | {"counters": 0}, rtol=0, atol=0
    )

    alone = evaluate(
        data, tmp_path / "unbroken" / "best.safetensors", split="train", progress=False
    )
    assert (steps, scores) == other == (9, scores)
    assert f"images=5, cap=100, ap={alone.ap}," in scores
    assert_same_run(tmp_path / "resumed", tmp_path / "unbroken")
    assert_frozen(tmp_path / "tuned", tmp_path / "unbroken", "backbone.")


def test_the_ranks_inputs_are_those_of_one_large_batch(dataset):
    def job(**options):
        return Job.prepare(dataset, *configure(preset("hsf-detr-nano"), options), "cpu", 0, 0)

    whole, part = job(size=64, batch_size=4, stitch=0), job(size=64, batch_size=1, accumulate=2)
    shares = [dataclasses.replace(part, ranks=Ranks(rank, 2)) for rank in (0, 1)]
    inputs = torch.cat([next(share.batches(3))[0] for share in shares])
    assert torch.equal(inputs, next(whole.batches(3))[0])
    assert shares[0].steps_per_epoch == whole.steps_per_epoch
