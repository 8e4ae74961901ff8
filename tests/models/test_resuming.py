import errno
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from uavkernels.data.dataset import Marks
from uavkernels.errors import InputError
from uavkernels.models import Detector, train
from uavkernels.models.catalog import PRESETS
from uavkernels.models.tensor_file import read_tensors, write_tensors
from uavkernels.models.training import loop
from uavkernels.models.training.checkpoint import Checkpoint
from uavkernels.models.training.job import Job
from uavkernels.models.training.stepper import Stepper

from ..helpers import (
    LATER_OPTIONS,
    LEAN_RUN,
    ONE_THREAD,
    WHOLE,
    as_assignments,
    train_tiny,
    write_clip,
)

pytestmark = pytest.mark.usefixtures("blank_plots")


@pytest.fixture
def earlier(finished_run, dataset):
    """A run of one epoch, in the folder that `train_tiny` would write."""
    return shutil.copytree(finished_run(), dataset.parent / "run")


def assert_same_run(folder, other):
    for name in ("best.safetensors", "checkpoint.safetensors"):
        torch.testing.assert_close(
            load_file(folder / name), load_file(other / name), rtol=0, atol=0
        )
    logs = [(place / "metrics.jsonl").read_text().splitlines() for place in (folder, other)]
    first, second = ([json.loads(line) | {"seconds": 0} for line in log] for log in logs)
    assert first == second


def command(dataset, out, epochs, **options):
    arguments = ["train", dataset, "--model=hsf-detr-nano", f"--epochs={epochs}", f"--out={out}"]
    return [sys.executable, "-m", "uavkernels", *arguments, *as_assignments(LEAN_RUN | options)]


def wait_for(file, process):
    while process.poll() is None and not file.exists():
        time.sleep(0.01)


def test_an_earlier_run_is_never_overwritten(dataset, earlier, monkeypatch):
    weights = earlier / "best.safetensors"
    before = weights.read_bytes()
    with pytest.raises(InputError, match="earlier run"):
        train_tiny(dataset, seed=1)
    assert weights.read_bytes() == before
    monkeypatch.chdir(dataset.parent)
    folders = [
        train(dataset, "hsf-detr-nano", epochs=1, **LEAN_RUN).weights.parent for _ in range(2)
    ]
    assert [folder.name for folder in folders] == ["hsf-detr-nano", "hsf-detr-nano-2"]


def stop_after(monkeypatch, steps):
    step, taken = Stepper.step, []

    def counted(*arguments):
        if len(taken) == steps:
            raise KeyboardInterrupt
        taken.append(step(*arguments))
        return taken[-1]

    monkeypatch.setattr(Stepper, "step", counted)


@pytest.mark.parametrize(
    ("steps", "changes"),
    [
        (0, {"epochs": 1}),
        (3, WHOLE),
        (7, WHOLE),
        (3, {"epochs": 3, "precision": "float16"}),
        (2, {"batch_size": 4, "mining_rounds": 1, "paste": 1, "degrade": 0.5, "zoom_range": 2}),
    ],
)
def test_a_stopped_run_resumes_to_the_same_weights(
    dataset, finished_run, monkeypatch, steps, changes
):
    """The stop after 7 steps falls in the final stage, which has no mosaics."""
    options = {"epochs": 4, "plain_share": 0.4, "denoising_queries": 8} | changes
    unbroken = finished_run(**options)
    with monkeypatch.context() as patch:
        stop_after(patch, steps)
        with pytest.raises(KeyboardInterrupt):
            train_tiny(dataset, **options)
    resumed = train_tiny(dataset, resume=True, **options).weights
    with pytest.raises(InputError, match="saved with seed 0, not 1"):
        train_tiny(dataset, resume=True, seed=1, **options)
    assert_same_run(resumed.parent, unbroken)


@pytest.mark.parametrize("steps", [2, 3])
def test_false_alarms_are_mined_once_and_survive_a_stop(dataset, monkeypatch, steps):
    rounds, used = [], []
    alarms = Marks(np.arange(4), np.tile([5.0, 6, 15, 16], (4, 1)), np.full(4, 0.7))
    monkeypatch.setattr(loop, "mine_false_alarms", lambda *_: rounds.append(1) or alarms)
    monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", 0)
    with monkeypatch.context() as patch:
        stop_after(patch, steps)
        with pytest.raises(KeyboardInterrupt):
            train_tiny(dataset, epochs=2, mining_rounds=1)
    batches = Job.batches

    def watched(job, *arguments, false_alarms, **options):
        used.append(false_alarms)
        return batches(job, *arguments, false_alarms=false_alarms, **options)

    monkeypatch.setattr(Job, "batches", watched)
    assert train_tiny(dataset, epochs=2, resume=True).steps == 4
    assert len(rounds) == 1
    np.testing.assert_equal(tuple(used[0]), tuple(alarms))


def test_a_resumed_run_keeps_its_options_whatever_the_preset_is_now(dataset, earlier, monkeypatch):
    config, recipe = PRESETS["hsf-detr-nano"][:2]
    changed = PRESETS["hsf-detr-nano"]._replace(
        config=config.replace(local=False), recipe=recipe.replace(zoom=0.1)
    )
    monkeypatch.setitem(PRESETS, "hsf-detr-nano", changed)
    result = train(dataset, "hsf-detr-nano", earlier, resume=True, progress=False)
    assert (result.steps, Detector.load(earlier).model.config.local) == (2, True)


def test_a_checkpoint_that_names_no_later_option_has_their_defaults(dataset, earlier):
    path = earlier / "checkpoint.safetensors"
    tensors, header = read_tensors(path, Checkpoint)
    for name in (*LATER_OPTIONS, "weights"):
        del header.settings[name]
    write_tensors(path, tensors, header)
    assert b'precision\\":\\"' not in path.read_bytes()
    assert train_tiny(dataset, resume=True).steps == header.done
    with pytest.raises(InputError, match="saved with precision float32, not bfloat16"):
        train_tiny(dataset, resume=True, precision="bfloat16")


def test_a_run_that_saved_no_progress_does_not_block_its_folder(dataset, monkeypatch):
    with monkeypatch.context() as patch:
        stop_after(patch, 0)
        with pytest.raises(KeyboardInterrupt):
            train_tiny(dataset)
    assert train_tiny(dataset, learning_rate=1e-4).weights.exists()


def test_weights_without_their_checkpoint_are_not_resumed_over(dataset, earlier):
    (earlier / "checkpoint.safetensors").unlink()
    with pytest.raises(InputError, match="earlier run"):
        train_tiny(dataset, resume=True)


def test_a_log_alone_is_kept_from_a_new_run_but_may_be_resumed(dataset, earlier):
    for file in earlier.glob("*.safetensors"):
        file.unlink()
    with pytest.raises(InputError, match=r"metrics\.jsonl is from an earlier run"):
        train_tiny(dataset)
    assert train_tiny(dataset, resume=True).weights.exists()


@pytest.mark.parametrize(
    ("place", "name", "saved"), [(Stepper, "step", 1), (loop, "find_in_split", 2)]
)
def test_ctrl_c_saves_in_a_step_and_in_a_validation(
    dataset, finished_run, monkeypatch, place, name, saved
):
    unbroken, usual = finished_run(epochs=2), getattr(place, name)
    with monkeypatch.context() as patch:
        patch.setattr(place, name, lambda *call: signal.raise_signal(signal.SIGINT) or usual(*call))
        with pytest.raises(KeyboardInterrupt):
            train_tiny(dataset, epochs=2)
    assert read_tensors(dataset.parent / "run/checkpoint.safetensors", Checkpoint)[1].done == saved
    assert_same_run(train_tiny(dataset, epochs=2, resume=True).weights.parent, unbroken)


def test_a_timed_run_stopped_before_it_has_a_step_count_is_saved_and_timed_anew(
    dataset, monkeypatch
):
    step, options = Stepper.step, {"epochs": None, "minutes": 0.02}
    with monkeypatch.context() as patch:
        patch.setattr(Stepper, "step", lambda *a: signal.raise_signal(signal.SIGINT) or step(*a))
        with pytest.raises(KeyboardInterrupt):
            train_tiny(dataset, **options)
    saved = read_tensors(dataset.parent / "run/checkpoint.safetensors", Checkpoint)[1]
    assert (saved.done, saved.schedule) == (1, None)
    assert train_tiny(dataset, resume=True, **options).steps >= 4


def test_a_job_holds_its_folder_saves_on_sigterm_to_all_and_leaves_no_worker_or_frame(dataset):
    out = dataset.parent / "run"
    (temporary := dataset.parent / "temporary").mkdir()
    backgrounds = f"--backgrounds={write_clip(dataset.parent / 'clip.mp4', 1)}"
    arguments = [*command(dataset, out, 10**5, validations=1), "--workers=2", backgrounds]
    environment = ONE_THREAD | {"TMPDIR": str(temporary)}
    with subprocess.Popen(
        arguments, env=environment, process_group=0, stderr=subprocess.PIPE
    ) as job:
        try:
            wait_for(out / "metrics.jsonl", job)
            while job.poll() is None and not (out / "metrics.jsonl").stat().st_size:
                time.sleep(0.01)
            assert list(temporary.glob("uavkernels-*/*.png"))
            with pytest.raises(InputError, match="another run is writing"):
                train_tiny(dataset, resume=True)
        finally:
            os.killpg(job.pid, signal.SIGTERM)
        # The pipe stays open for as long as any worker lives.
        assert b"saved at step" in job.communicate(timeout=120)[1]
    assert job.returncode == -signal.SIGTERM
    assert not list(temporary.glob("uavkernels-*"))
    assert read_tensors(out / "checkpoint.safetensors", Checkpoint)[1].done >= 20


def test_a_full_disk_leaves_the_last_checkpoint_to_resume_from(dataset, finished_run, monkeypatch):
    unbroken, out = finished_run(epochs=2), dataset.parent / "run"

    def fill_up(descriptor):
        if (out / "curves.png").exists() and os.fstat(descriptor).st_size > 10**5:
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fill_up)
        with pytest.raises(OSError, match=r"No space.*checkpoint\.safetensors"):
            train_tiny(dataset, epochs=2)
    assert not list(out.glob(".*"))
    assert_same_run(train_tiny(dataset, epochs=2, resume=True).weights.parent, unbroken)


@pytest.mark.slow
def test_twenty_kills_at_random_moments(dataset):
    """A validation and its writes follow every second step, so most kills land in or near one."""
    options = {"validations": 60, "plain_share": 0.7, "denoising_queries": 8, **WHOLE}
    unbroken, out, moments = dataset.parent / "unbroken", dataset.parent / "run", random.Random(0)
    subprocess.run(command(dataset, unbroken, 60, **options), env=ONE_THREAD, check=True)
    epoch = json.loads((unbroken / "metrics.jsonl").read_text().splitlines()[-1])["seconds"] / 60
    arguments = [*command(dataset, out, 60, **options), "--resume"]
    for _ in range(20):
        (out / ".lock").unlink(missing_ok=True)
        with subprocess.Popen(arguments, env=ONE_THREAD) as job:
            wait_for(out / ".lock", job)
            time.sleep(moments.uniform(0, 6 * epoch))
            job.kill()
        assert job.returncode == -signal.SIGKILL
        if (out / "checkpoint.safetensors").exists():
            read_tensors(out / "checkpoint.safetensors", Checkpoint)
        if (out / "best.safetensors").exists():
            Detector.load(out / "best.safetensors")
    assert read_tensors(out / "checkpoint.safetensors", Checkpoint)[1].done > 0
    subprocess.run(arguments, env=ONE_THREAD, check=True)
    assert_same_run(out, unbroken)
    assert not list(out.glob(".*"))


@pytest.mark.parametrize("is_readable", [True, False])
def test_a_resume_keeps_the_environment_that_the_run_began_in(dataset, earlier, is_readable):
    content = json.loads((file := earlier / "run.json").read_text())
    content["record"]["environment"] |= {"threads": 99, "version": "0.0.1"}
    file.write_text(json.dumps(content) if is_readable else "{")
    train_tiny(dataset, resume=True)
    environment = json.loads(file.read_text())["record"]["environment"]
    assert (environment == content["record"]["environment"]) == is_readable
