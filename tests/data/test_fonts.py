import dataclasses
import logging

import numpy as np
import pytest
from fontTools.fontBuilder import FontBuilder
from fontTools.pens.ttGlyphPen import TTGlyphPen
from PIL import Image

from uavkernels.data import fonts
from uavkernels.data.dataset import DetectionArrays
from uavkernels.data.drawing import Mark, draw_boxes
from uavkernels.data.splits import DataSet
from uavkernels.metrics.comparison import Comparison
from uavkernels.metrics.plots import CONFUSION_FILE, CURVES_FILE, save_plots
from uavkernels.metrics.scores import summarise

WALKER = "行人"


def write_font(path, characters):
    """Write a font with only these characters, each a triangle of its own height."""
    glyphs = {}
    for place, name in enumerate([".notdef", *(f"u{ord(c):X}" for c in characters)]):
        pen = TTGlyphPen(None)
        pen.moveTo((0, 0))
        pen.lineTo((900, 0))
        pen.lineTo((0, 300 + 250 * place))
        pen.closePath()
        glyphs[name] = pen.glyph()
    builder = FontBuilder(1000, isTTF=True)
    builder.setupGlyphOrder(list(glyphs))
    builder.setupCharacterMap(dict(zip(map(ord, characters), list(glyphs)[1:], strict=True)))
    builder.setupGlyf(glyphs)
    builder.setupHorizontalMetrics(dict.fromkeys(glyphs, (1000, 0)))
    builder.setupHorizontalHeader(ascent=900, descent=-100)
    builder.setupNameTable({"familyName": "Test", "styleName": "Bold"})
    builder.setupOS2(usWeightClass=700)
    builder.setupPost()
    builder.save(path)
    return str(path)


@pytest.fixture
def installed(monkeypatch):
    """Give a list that stands for the system's fonts."""
    files = []
    monkeypatch.setattr(fonts, "_installed", lambda: files)
    fonts._font_for.cache_clear()
    yield files
    fonts._font_for.cache_clear()


def drawn(name):
    mark = Mark((20, 40, 50, 60), name, 7, 0, "0.90")
    return draw_boxes(Image.new("RGB", (120, 80)), [mark]).tobytes()


@pytest.mark.parametrize("name", [WALKER, "car 车", "caf\udce9", "a\0b"])
def test_a_name_that_no_font_has_is_drawn_as_its_id(installed, tmp_path, name):
    (tmp_path / "damaged.ttf").write_text("no font")
    placeholders = write_font(tmp_path / "placeholders.ttf", f"{WALKER}车\u0378")
    installed += [str(tmp_path / "damaged.ttf"), placeholders]
    assert drawn(name) == drawn("class 7")


def test_each_character_is_drawn_in_a_font_that_has_it(installed, tmp_path):
    installed += [write_font(tmp_path / "a.ttf", WALKER), write_font(tmp_path / "b.ttf", "车")]
    assert fonts.split_by_font(f"{WALKER}车 1") == [
        (WALKER, installed[0]),
        ("车", installed[1]),
        (" 1", fonts.DEFAULT_FONT),
    ]
    assert len({drawn(name) for name in (WALKER, WALKER[::-1], "class 7")}) == 3


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("has_font", [False, True])
def test_plots_use_another_font_or_the_id(installed, dataset, tmp_path, caplog, has_font):
    if has_font:
        installed.append(write_font(tmp_path / "a.ttf", WALKER))
    split = DataSet(dataset).read("val")
    objects = map(split.objects, range(len(split)))
    found = [DetectionArrays(boxes, np.ones(len(boxes)), labels) for boxes, labels in objects]
    comparison = Comparison(split, found)
    scores = summarise(comparison)

    def plotted(name):
        classes = [
            dataclasses.replace(row, name=name or f"class {row.id}") for row in scores.classes
        ]
        save_plots(comparison, dataclasses.replace(scores, classes=classes, split="验"), tmp_path)
        return [(tmp_path / file).read_bytes() for file in (CURVES_FILE, CONFUSION_FILE)]

    with caplog.at_level(logging.WARNING):
        same = [a == b for a, b in zip(plotted(WALKER), plotted(None), strict=True)]
    assert same == [not has_font] * 2
    assert not caplog.records
