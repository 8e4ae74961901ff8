"""Private PyTorch APIs stand in one module, and no network changes a module's class."""

import ast
from pathlib import Path

import pytest
from torch import nn

ROOT = Path(__file__).parents[2]
SOURCES = {
    file.resolve()
    for folder in ("uavkernels", "models", "search", "benchmarks")
    for file in (ROOT / folder).rglob("*.py")
}


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


CONVOLUTION = nn.Conv2d(1, 1, 1)
PRIVATE_MEMBERS = set(filter(is_private, [*dir(CONVOLUTION), *vars(CONVOLUTION), "_base"]))


def private_uses(source):
    nodes, imported = list(ast.walk(ast.parse(source))), {}
    for node in nodes:
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            imported |= {alias.asname or alias.name: prefix + alias.name for alias in node.names}
    from_torch = {name: path for name, path in imported.items() if path.split(".")[0] == "torch"}
    yield from (path for path in from_torch.values() if any(map(is_private, path.split("."))))
    for node in nodes:
        if isinstance(node, ast.Attribute) and is_private(node.attr):
            text = ast.unparse(node)
            # A class that is no module may use such a name for a member of its own.
            is_member = node.attr in PRIVATE_MEMBERS and text != "self._parameters"
            if is_member or text.split(".")[0] in from_torch:
                yield text


@pytest.mark.parametrize(
    "source",
    [
        "import torch._dynamo",
        "from torch.utils._pytree import tree_map",
        "from torch import _foreach_add_",
        "import torch\ntorch.cuda._sleep(1)",
        "from torch.autograd import forward_ad as ad\nad._current_level",
        "model._modules.copy()",
    ],
)
def test_each_kind_of_private_use_is_seen(source):
    assert list(private_uses(source))


def test_only_one_module_uses_private_torch_apis():
    uses = {file: list(private_uses(file.read_text())) for file in SOURCES}
    assert uses.pop((ROOT / "uavkernels/ops/torch_internals.py").resolve())
    assert {file: found for file, found in uses.items() if found} == {}


def test_only_patch_changes_a_modules_class():
    folders = {file.parent.name for file in SOURCES if ".__class__ = " in file.read_text()}
    assert folders == {"patching"}
