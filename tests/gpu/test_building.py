"""Which architectures a build holds."""

import os
import re
import shutil
import subprocess
import sys
import zipfile

import pytest

from .stand_ins import ROOT, toolchain


@pytest.fixture
def programs(tmp_path, monkeypatch):
    """Puts only the given programs on PATH, each printing one text."""
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    monkeypatch.delenv(toolchain.VARIABLE, raising=False)
    (tmp_path / "bin").mkdir()

    def install(name, text):
        (tmp_path / "bin" / name).write_text(f"#!/bin/sh\nprintf '{text}'\n")
        (tmp_path / "bin" / name).chmod(0o755)

    return install


@pytest.mark.parametrize(
    ("text", "codes"),
    [
        ("8.7;9.0", "sm_87 sm_90"),
        (" 7.5  8.6+PTX ", "sm_75 sm_86 compute_86"),
        ("9.0a,12.0+ptx;9.0a;", "sm_90a sm_120 compute_120"),
        ("", ""),
    ],
)
def test_the_list_is_read_as_torch_reads_it(text, codes):
    assert toolchain.parse_architectures(text) == codes.split()


@pytest.mark.parametrize("entry", ["90", "sm_90", "Hopper", "9.0+", "9.0PTX"])
def test_a_bad_entry_is_named(entry):
    with pytest.raises(toolchain.BuildError, match=re.escape(f"holds {entry!r}")):
        toolchain.parse_architectures(f"8.7;{entry}")


def test_with_no_list_the_gpus_present_decide(programs, monkeypatch, capsys):
    assert toolchain.wanted_architectures() == []
    programs("nvidia-smi", "8.9\n6.1\n8.9\n")
    assert toolchain.wanted_architectures() == []
    programs("nvcc", "release 11.5\nsm_75\nsm_89\n")
    assert toolchain.wanted_architectures() == []
    assert "is not of CUDA 12 or later" in capsys.readouterr().err
    programs("nvcc", "release 12.6\nsm_75\nsm_89\n")
    assert toolchain.wanted_architectures() == ["sm_89"]
    assert capsys.readouterr().err == "no CUDA kernels for sm_61: nvcc lacks it\n"
    with monkeypatch.context() as patch:
        patch.setenv(toolchain.VARIABLE, "none")
        assert toolchain.wanted_architectures() == []
    programs("nvidia-smi", "NVIDIA-SMI has failed: 580.1 is not loaded\n")
    assert toolchain.wanted_architectures() == []


def test_a_list_with_no_nvcc_fails_the_build(programs):
    done = subprocess.run(
        [sys.executable, "setup.py", "--version"],
        cwd=ROOT,
        env=os.environ | {toolchain.VARIABLE: "9.0"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1
    assert done.stderr.startswith("error: TORCH_CUDA_ARCH_LIST asks for CUDA kernels, but there")


needs_nvcc = pytest.mark.skipif(toolchain.find_nvcc() is None, reason="there is no nvcc")


@needs_nvcc
def test_an_architecture_that_nvcc_lacks_is_named(tmp_path):
    with pytest.raises(toolchain.BuildError, match=r"(?s)cannot build for sm_10:.*Unsupported"):
        toolchain.run_nvcc(["sm_10"], ["-c", ROOT / "csrc/cuda/sampling.cu", "-o", tmp_path / "o"])


@pytest.mark.slow
@needs_nvcc
def test_a_wheel_holds_just_the_listed_architectures(tmp_path):
    triton = pytest.importorskip("triton")
    ignored = shutil.ignore_patterns(".*", "build", "runs", "*.so", "*.egg-info")
    source = shutil.copytree(ROOT, tmp_path / "source", ignore=ignored)

    def output(*command, **variables):
        environment = os.environ | variables
        return subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)

    def build(listed):
        folder = tmp_path / f"wheel {listed}"
        pip = [sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-build-isolation"]
        output(*pip, "--wheel-dir", folder, source, **{toolchain.VARIABLE: listed})
        zipfile.ZipFile(next(folder.glob("*.whl"))).extractall(folder)
        return folder, next(folder.glob("uavkernels/_cuda*.so"), None)

    # All in one source folder: nothing of an earlier build may come along.
    for listed, cubins, ptx in (("7.5+PTX", {"75"}, {"75"}), ("8.7;9.0", {"87", "90"}, set())):
        folder, library = build(listed)
        for flag, expected in (("--list-elf", cubins), ("--list-ptx", ptx)):
            listing = output(triton.knobs.nvidia.cuobjdump.path, flag, library)
            assert set(re.findall(r"\.sm_(\d+)\.", listing)) == expected
    assert not re.search("libcuda|libtorch", output("readelf", "--dynamic", library))
    printed = output(sys.executable, "-m", "uavkernels", "info", PYTHONPATH=str(folder))
    assert "CUDA kernels built for: sm_87, sm_90\n" in printed
    assert build("none")[1] is None
