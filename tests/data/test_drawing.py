from PIL import Image

from uavkernels.data.drawing import Mark, draw_boxes


def drawn(*marks):
    return draw_boxes(Image.new("RGB", (120, 80)), [Mark(*mark, 0) for mark in marks]).tobytes()


def test_accented_and_cyrillic_captions_have_their_own_glyphs():
    assert len({drawn(((20, 40, 50, 60), letter, 0)) for letter in "éüжe"}) == 4


def test_a_caption_that_would_hide_boxes_is_left_out():
    others = [((20, 20, 50, 36), "", 0), ((20, 64, 50, 78), "", 0)]
    assert drawn(((20, 40, 50, 60), "car", 0), *others) == drawn(((20, 40, 50, 60), "", 0), *others)
