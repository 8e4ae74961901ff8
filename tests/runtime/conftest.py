import pytest

from ..released.test_files import unpack


@pytest.fixture(scope="session")
def onnx_file(tmp_path_factory):
    return unpack("model.onnx", tmp_path_factory.mktemp("onnx"))
