"""The docs' Python examples run, and their tables name every option."""

import re
import shutil
from pathlib import Path

import pytest

from uavkernels.models import AutoUAVFormerConfig, Detector, HSFDETRConfig, Recipe, create_model
from uavkernels.search import SearchSettings, SearchSpace

from .helpers import TINY_MODEL

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = [
    pytest.param(code, id=f"{page.name}-{number}")
    for page in PAGES
    for number, code in enumerate(re.findall(r"(?s)```python\n(.*?)```", page.read_text()))
]


@pytest.mark.parametrize("code", EXAMPLES)
def test_example(code, dataset, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(dataset / "val", "photos")
    Path("run").mkdir()
    Detector(create_model("hsf-detr-nano", num_classes=1, **TINY_MODEL), ["car"]).save(
        "run/best.safetensors"
    )
    exec(code, {})


@pytest.mark.parametrize(
    "settings", [HSFDETRConfig, AutoUAVFormerConfig, Recipe, SearchSpace, SearchSettings]
)
def test_every_option_is_described(settings):
    text = "".join(page.read_text() for page in PAGES)
    assert [name for name in settings.model_fields if f"`{name}`" not in text] == []
