import json
from pathlib import Path

import onnx
import pytest

from uavkernels.errors import InputError
from uavkernels.runtime import Detector, ModelCard

STORED = {"classes": [[7, "car"]], "inference": {"size": [64, 96]}}


def read(kind=ModelCard, version="1", **changes):
    metadata = {"format_version": version, "uavkernels": json.dumps(STORED | changes)}
    return kind.from_metadata(Path("a.onnx"), metadata)


def test_a_later_field_that_only_describes_the_model_is_ignored():
    assert read(licence="CC0", scores={"ap": 0.5}) == read()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"inference": {"mirrored": True}}, r"does not know, in inference\.mirrored; upgrade"),
        ({"inference": {"pixels": "bgr"}}, r"does not know, in inference\.pixels; upgrade"),
        ({"version": "2"}, "format version 2.*upgrade"),
        ({"version": "0"}, "format version 0"),
        ({"inference": {"scale": 7}}, r"damaged header: inference\.scale"),
        ({"classes": []}, "damaged header: classes"),
    ],
)
def test_what_would_change_the_boxes_is_refused(changes, message):
    with pytest.raises(InputError, match=rf"a\.onnx .*{message}"):
        read(**changes)


def test_each_earlier_version_goes_through_the_migrations_since():
    def noting(text):
        return lambda content: content | {"trained_on": [*content.get("trained_on", []), text]}

    class Later(ModelCard):
        MIGRATIONS = (noting("to 2"), noting("to 3"))

    assert [read(Later, v).trained_on for v in "123"] == [("to 2", "to 3"), ("to 3",), ()]
    assert read(Later).to_metadata()["format_version"] == "3"


@pytest.mark.parametrize("change", [{"classes": [[1, "a"], [2, "b"]]}, {"inference": {"size": 96}}])
def test_an_onnx_graph_that_its_card_does_not_fit_is_refused(onnx_file, tmp_path, change):
    model = onnx.load(onnx_file)
    (entry,) = (entry for entry in model.metadata_props if entry.key == "uavkernels")
    entry.value = json.dumps(json.loads(entry.value) | change)
    onnx.save(model, tmp_path / "a.onnx")
    with pytest.raises(InputError, match=r"a\.onnx: .*do not fit its metadata"):
        Detector.load(tmp_path / "a.onnx")
