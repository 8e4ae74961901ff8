"""Which kernels and architectures a build holds."""

import os
import re
import runpy
import shutil
import subprocess
import sys
import zipfile

import pytest

import uavkernels

from .stand_ins import ROOT, toolchain


@pytest.fixture
def programs(tmp_path, monkeypatch):
    """Puts only the given programs on PATH, each printing one text."""
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    monkeypatch.delenv(toolchain.VARIABLE, raising=False)
    monkeypatch.delenv(toolchain.STRICT_VARIABLE, raising=False)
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
        ("Ampere", "sm_80 sm_86 compute_86"),
        ("Ampere+Tegra;8.9 hopper", "sm_87 sm_89 sm_90 compute_90"),
        ("", ""),
    ],
)
def test_the_list_is_read_as_torch_reads_it(text, codes):
    assert toolchain.parse_architectures(text) == codes.split()


@pytest.mark.parametrize("entry", ["90", "sm_90", "Amp", "9.0+", "9.0PTX"])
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


@pytest.mark.parametrize("listed", ["9.0", "Ampere;9.0+PTX", "Common"])
def test_a_list_with_no_nvcc_fails_only_if_the_kernels_are_required(
    programs, monkeypatch, capsys, listed
):
    monkeypatch.setenv(toolchain.VARIABLE, listed)
    assert toolchain.wanted_architectures() == []
    assert capsys.readouterr().err.startswith("no CUDA kernels: there is no nvcc")
    monkeypatch.setenv(toolchain.STRICT_VARIABLE, "1")
    with pytest.raises(toolchain.BuildError, match="asks for the CUDA kernels, but there is no"):
        toolchain.wanted_architectures()


def run_setup(*arguments, folder=ROOT, **variables):
    command, environment = [sys.executable, "setup.py", *arguments], os.environ | variables
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("listed", "ending"), [("none", ""), ("8.7;Hopper", "+cu126.sm87.sm90.ptx90")]
)
def test_the_version_tells_cpu_and_gpu_builds_apart(programs, listed, ending):
    programs("nvcc", "release 12.6")
    programs("c++", "")
    done = run_setup("--version", CXX="c++", **{toolchain.VARIABLE: listed})
    assert done.stdout == f"{uavkernels.__version__}{ending}\n"


def test_the_compiler_is_tried_before_it_is_used(monkeypatch):
    why_unusable = runpy.run_path(str(ROOT / "csrc/cpu/compiler.py"))["why_unusable"]
    assert why_unusable() is None
    monkeypatch.setenv("CXXFLAGS", "-nostdinc")
    assert "cannot build C++17 with OpenMP and Python.h" in why_unusable()
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert "no-such-compiler cannot be run" in why_unusable()


def test_with_no_compiler_the_wheel_is_pure_python(programs, tmp_path):
    source = tmp_path / "source"
    shutil.copytree(ROOT / "csrc", source / "csrc")
    for name in ("setup.py", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    for package in ("uavkernels", "models", "search"):
        (source / package).mkdir()
        shutil.copy(ROOT / package / "__init__.py", source / package)
    variables = {"CXX": "c++", toolchain.VARIABLE: "9.0"}
    done = run_setup("bdist_wheel", folder=source, **variables)
    assert "no CPU kernels: the compiler c++ cannot be run" in done.stderr
    assert os.listdir(source / "dist") == [f"uavkernels-{uavkernels.__version__}-py3-none-any.whl"]
    done = run_setup("bdist_wheel", folder=source, **variables, **{toolchain.STRICT_VARIABLE: "1"})
    assert done.returncode == 1
    assert done.stderr.startswith("error: UAVKERNELS_REQUIRE_KERNELS asks for the CPU kernels")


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
