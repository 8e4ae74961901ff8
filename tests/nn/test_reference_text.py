"""The API reference and the option tables are made from these texts, so none may be missing."""

import inspect
import re

import pytest

import uavkernels
from uavkernels import nn, ops
from uavkernels.models import AutoUAVFormerConfig, HSFDETRConfig, Recipe, Target
from uavkernels.models.networks.base import DetectionModel
from uavkernels.search import SearchSettings, SearchSpace

LAYERS = [getattr(nn, name) for name in nn.__all__]
FUNCTIONS = [
    *(getattr(ops, name) for name in ops.__all__),
    *(layer.forward for layer in LAYERS),
    uavkernels.patch,
    uavkernels.backend,
    DetectionModel.forward,
    DetectionModel.fuse,
]
BUILT_BY_US = [Target, *(layer for layer in LAYERS if "__init__" in vars(layer))]


@pytest.mark.parametrize("thing", FUNCTIONS + BUILT_BY_US, ids=lambda thing: thing.__qualname__)
def test_every_argument_and_result_is_documented(thing):
    text = inspect.cleandoc(thing.__doc__)
    arguments = [name for name in inspect.signature(thing).parameters if name != "self"]
    assert re.findall(r"(?m)^    (\w+): ", text) == arguments
    assert ("\nReturns:\n" in text) == (thing in FUNCTIONS)


@pytest.mark.parametrize(
    "settings", [HSFDETRConfig, AutoUAVFormerConfig, Recipe, SearchSpace, SearchSettings]
)
def test_every_option_has_a_description(settings):
    for name, field in settings.model_fields.items():
        assert re.fullmatch(r"[A-Z].*\.", field.description or ""), name
