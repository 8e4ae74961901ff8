import platform
import shutil
import subprocess
from pathlib import Path

import pytest

CSRC = Path(__file__).parents[2] / "csrc"
COMPILER = "c++" if platform.machine() == "aarch64" else "aarch64-linux-gnu-g++"


@pytest.mark.slow
@pytest.mark.skipif(shutil.which(COMPILER) is None, reason=f"there is no {COMPILER}")
@pytest.mark.parametrize("source", sorted(CSRC.glob("cpu/*/*.cpp")), ids=lambda path: path.stem)
def test_the_kernels_compile_for_neon(source):
    flags = ["-std=c++17", "-O3", "-fopenmp", "-ffp-contract=fast", "-DUAVKERNELS_ISA=baseline"]
    command = [COMPILER, *flags, f"-I{CSRC}", "-S", "-o", "-", source]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert ".4s" in done.stdout or source.stem in ("table", "steps")
