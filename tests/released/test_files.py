"""Files that release 0.1.0 wrote still open, and its runs go on."""

import json
import lzma
import shutil
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest

from uavkernels.data.division import Division
from uavkernels.files import digest
from uavkernels.models import evaluate
from uavkernels.runtime import Detector

from .runs import run_search, run_training, write_data

HERE = Path(__file__).parent
EXPECTED = json.loads((HERE / "expected.json").read_text())

pytestmark = [
    pytest.mark.filterwarnings("ignore::uavkernels.errors.DataWarning"),
    pytest.mark.usefixtures("blank_plots"),
]


def unpack(name, folder):
    folder.mkdir(exist_ok=True)
    (folder / name).write_bytes(lzma.decompress((HERE / f"{name}.xz").read_bytes()))
    return folder / name


@pytest.fixture
def data(tmp_path):
    return write_data(tmp_path / "data")


def test_a_checkpoint_resumes_as_it_did_in_that_release(data, tmp_path):
    out = unpack("checkpoint.safetensors", tmp_path / "run").parent
    assert run_training(data, out, resume=True).steps == EXPECTED["steps"]
    before, after = map(json.loads, (out / "metrics.jsonl").read_text().splitlines())
    assert before == EXPECTED["log"][0]
    # The loss depends on the restored weights, and on the optimiser's state.
    for name in ("step", "learning_rate", "loss_l1", "loss_overlap"):
        assert after[name] == pytest.approx(EXPECTED["log"][1][name], rel=0.02)


def test_a_search_goes_on_from_its_scored_generation(data, tmp_path):
    (tmp_path / "search").mkdir()
    state = json.loads(Path(shutil.copy(HERE / "search.json", tmp_path / "search")).read_text())
    result = run_search(data, tmp_path / "search", resume=True)
    saved = json.loads((tmp_path / "search" / "search.json").read_text())
    assert saved["candidates"][:2] == state["candidates"]
    assert (saved["generations_scored"], len(result.candidates)) == (2, 4)
    assert result.finetuned.weights.exists()


def test_a_division_names_the_images_that_were_trained_on(data):
    division = Division.beside(HERE / "coco-results.json")
    assert (division.seed, division.val) == (0, ("2.bmp",))
    assert set(division.trained_on) == {digest(data / "images" / name) for name in division.train}


def test_an_onnx_file_gives_what_it_gave_in_that_release(data, tmp_path):
    file = unpack("model.onnx", tmp_path)
    (result,) = Detector.load(file).predict(data / "images" / "0.bmp", 0)
    assert {(found.label, found.category_id) for found in result.detections} == {("vélo", 7)}
    ours, theirs = (
        sorted(([*row["box"], 100 * row["score"]] for row in rows), key=lambda r: (r[0] // 8, r[1]))
        for rows in (asdict(result)["detections"], EXPECTED["detections"])
    )
    np.testing.assert_allclose(ours, theirs, atol=0.05)
    assert evaluate(data, file, progress=False).images == 1  # The one that was held out.
