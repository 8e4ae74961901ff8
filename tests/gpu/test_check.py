"""`make gpu-check` calls nothing a pass that did not run to its end."""

import importlib
import json
import shutil
import sys

import pytest

from . import check


def skips_every_test(stage):
    # Stands in for pytest, which takes seconds to start.
    report = '<all><testsuite tests="2" skipped="2"/></all>'
    program = f"import sys; open(sys.argv[-1].partition('=')[2], 'w').write({report!r})"
    stage.test(under=[sys.executable, "-c", program])


def hangs(stage):
    stage.deadline -= check.SECONDS_FOR_A_STAGE
    stage.run([sys.executable, "-c", "import time; time.sleep(600)"])


@pytest.mark.parametrize(
    ("stage", "verdict"),
    [
        (lambda stage: stage.require("sys", "not_installed"), "SKIPPED, for lack of not_installed"),
        (skips_every_test, "SKIPPED, as every test was"),
        (lambda stage: stage.run([sys.executable, "-c", "1 / 0"]), "FAILED"),
        (hangs, "TIMED OUT"),
    ],
)
def test_a_stage_that_did_not_finish_fails_the_check_and_the_next_runs(
    stage, verdict, tmp_path, monkeypatch
):
    says_so = [sys.executable, "-c", "print('it ran')"]
    monkeypatch.setattr(check, "STAGES", {"bad": stage, "good": lambda own: own.run(says_so)})
    monkeypatch.setattr(check, "SITE", tmp_path)
    (tmp_path / "bad.json").write_text("an earlier run's figures")
    assert not check.run_stages(tmp_path, ["bad", "good"])
    assert f"bad: {verdict} (" in (tmp_path / "bad.log").read_text()
    assert (tmp_path / "good.log").read_text().startswith("it ran\n")
    assert not (tmp_path / "bad.json").exists()


@pytest.mark.parametrize(
    ("built", "verdict"),
    [(None, "SKIPPED, as the build"), ("_C.so", "SKIPPED the CUDA"), ("_cuda.so", "passed")],
)
def test_a_gpus_tests_pass_only_on_a_whole_build(built, verdict, tmp_path, monkeypatch):
    monkeypatch.setattr(check, "HAS_GPU", True)
    monkeypatch.setattr(check, "SITE", tmp_path / "site")
    monkeypatch.setattr(check.torch.cuda, "get_device_capability", lambda: (7, 5))
    monkeypatch.setattr(check.Stage, "test_in_parallel", lambda *_: None)
    if built:
        (check.SITE / "uavkernels").mkdir(parents=True)
        (check.SITE / "uavkernels" / built).touch()
    assert check.run_stages(tmp_path, ["tests"]) == (verdict == "passed")
    assert (tmp_path / "tests.log").read_text().startswith(f"tests: {verdict}")


def test_the_results_of_a_real_run_become_tables_and_a_dry_runs_never_do(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(check.ROOT)
    publish = importlib.import_module("benchmarks.publish")
    docs = shutil.copytree(publish.DOCS, tmp_path / "docs")
    monkeypatch.setattr(publish, "DOCS", docs)
    monkeypatch.setattr(sys, "argv", ["publish", str(tmp_path)])
    row = {"table": "throughput", "hardware": "a GPU", "row": {"work": "made up", "rate": "7"}}
    times = {"seconds": {"ours": 0.002, "rival": 0.003}, "hardware": "a GPU", "is_cpu": False}
    model = {"model": "made-up", "task": "prediction, batch 1", **times}
    (tmp_path / "cut-off.json").touch()

    def run(is_dry_run):
        cases = [{"extra_info": case | {"is_dry_run": is_dry_run}} for case in (row, model)]
        (tmp_path / "stage.json").write_text(json.dumps({"benchmarks": cases}))
        publish.main()

    with pytest.raises(SystemExit, match="a dry run"):
        run(True)
    assert "made" not in (docs / "gpu.md").read_text().partition("<!-- ops -->")[2]
    run(False)
    page = (docs / "gpu.md").read_text()
    assert "| made up | 7 |" in page
    assert "| `made-up` | 2.00 | 3.00 (1.50" in page
