"""Every public name documents its arguments and its result."""

import dataclasses
import importlib
import inspect
import re
from typing import NoReturn

from pydantic import BaseModel

PACKAGES = ["ops", "nn", "compat", "models", "runtime", "search", "experiments"]


def public_objects():
    for package in ["uavkernels", *(f"uavkernels.{name}" for name in PACKAGES)]:
        module = importlib.import_module(package)
        for name in module.__all__:
            thing = getattr(module, name)
            if inspect.isclass(thing):
                for member, method in vars(thing).items():
                    method = getattr(method, "__func__", method)
                    if inspect.isfunction(method) and not member.startswith("_"):
                        yield f"{package}.{name}.{member}", method
            if callable(thing):
                yield f"{package}.{name}", thing


def arguments_of(thing):
    if inspect.isclass(thing) and issubclass(thing, BaseModel):
        return [name for name, field in thing.model_fields.items() if not field.description]
    if inspect.isclass(thing) and "__init__" not in vars(thing) and not issubclass(thing, tuple):
        return []
    if dataclasses.is_dataclass(thing):
        return [field.name for field in dataclasses.fields(thing)]
    names = inspect.signature(thing).parameters
    return [name for name in names if name not in ("self", "cls") and not name.startswith("_")]


def faults_of(thing):
    text = inspect.getdoc(thing) or ""
    if not text:
        return ["has no docstring"]
    faults = [
        f"does not describe {name}"
        for name in arguments_of(thing)
        if not re.search(rf"(?m)^\s+\**{name}:", text)
    ]
    returns = None if inspect.isclass(thing) else inspect.signature(thing).return_annotation
    if returns not in (None, "None", NoReturn) and not re.search(r"(?m)^(Return|Yield)s?\b", text):
        faults.append("does not say what it returns")
    return faults


def test_every_public_name_is_documented():
    # torch.nn.Module's hook only shapes how a module is printed.
    things = {name: thing for name, thing in public_objects() if not name.endswith("extra_repr")}
    assert len(things) > 32
    assert [f"{name} {fault}" for name, thing in things.items() for fault in faults_of(thing)] == []
