"""Builds the extensions. They need pybind11 and a compiler with OpenMP, and no torch.

Without such a compiler it builds a package of pure Python, which runs on the reference back end.
"""

import os
import platform
import runpy
import shlex
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pybind11
from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext

compiler = SimpleNamespace(**runpy.run_path("csrc/cpu/compiler.py"))
cuda = SimpleNamespace(**runpy.run_path("csrc/cuda/toolchain.py"))

FLAGS = ["-std=c++17", "-O3", "-g0", "-fopenmp", "-fvisibility=hidden", "-ffp-contract=fast"]
FLAGS += shlex.split(os.environ.get("CXXFLAGS", ""))  # Last, so that they win.

# Lowest first: of several copies of an inline function the linker keeps the first, so code
# shared between instruction sets never uses instructions that its caller may lack.
INSTRUCTION_SETS: dict[str, list[str]] = {"baseline": []}
if platform.machine() == "x86_64":
    INSTRUCTION_SETS["avx2"] = ["-mavx2", "-mfma"]
    INSTRUCTION_SETS["avx512"] = ["-mavx512f", "-mavx512dq", "-mavx512vl", "-mfma"]

KERNEL_FOLDER = Path("csrc/cpu/kernels")


def sources(folder: str, pattern: str) -> list[str]:
    return sorted(map(str, Path(folder).rglob(pattern)))


CPU = Extension("uavkernels._C", sources("csrc/cpu", "*.cpp"))
CUDA = Extension("uavkernels._cuda", ["csrc/cuda/bindings.cpp", *sources("csrc/cuda", "*.cu")])


class BuildKernels(build_ext):
    def run(self) -> None:
        # One that an earlier build left here would be packed or imported in spite of the list.
        Path(self.build_lib, self.get_ext_filename(CUDA.name)).unlink(missing_ok=True)
        Path(self.get_ext_fullpath(CUDA.name)).unlink(missing_ok=True)
        super().run()

    def build_extension(self, ext: Extension) -> None:
        (self.build_cuda if ext is CUDA else self.build_cpu)(ext)

    def compile_cpp(self, source: str | os.PathLike[str], folder: str, flags: list[str]) -> str:
        return self.compiler.compile(
            [source],
            output_dir=os.path.join(self.build_temp, folder),
            include_dirs=["csrc", pybind11.get_include()],
            extra_postargs=FLAGS + flags,
        )[0]

    def build_cpu(self, ext: Extension) -> None:
        """Compiles the kernels once for each instruction set, and everything else once."""
        kernels = [source for source in ext.sources if Path(source).parent == KERNEL_FOLDER]
        jobs = [(source, "shared", []) for source in ext.sources if source not in kernels]
        for name, flags in INSTRUCTION_SETS.items():
            jobs += [(source, name, [*flags, f"-DUAVKERNELS_ISA={name}"]) for source in kernels]
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            objects = list(pool.map(lambda job: self.compile_cpp(*job), jobs))
        self.compiler.link_shared_object(
            objects, self.get_ext_fullpath(ext.name), extra_postargs=["-fopenmp"], target_lang="c++"
        )

    def build_cuda(self, ext: Extension) -> None:
        """nvcc links its runtime statically, so the result loads with no driver or toolkit."""
        library = Path(self.get_ext_fullpath(ext.name))
        for folder in (library.parent, Path(self.build_temp)):
            folder.mkdir(parents=True, exist_ok=True)

        def compile_one(source: str | os.PathLike[str]) -> str:
            if Path(source).suffix == ".cpp":
                names = f'-DUAVKERNELS_ARCHITECTURES="{" ".join(architectures)}"'
                return self.compile_cpp(source, "cuda", [names])
            output = os.path.join(self.build_temp, f"{Path(source).name}.o")
            cuda.run_nvcc(architectures, [*cuda.FLAGS, "--threads=0", "-c", source, "-o", output])
            return output

        with ThreadPoolExecutor(os.cpu_count()) as pool:
            objects = list(pool.map(compile_one, ext.sources))
        cuda.run_nvcc(architectures, ["--shared", "--no-device-link", *objects, "-o", library])


def choose_extensions() -> tuple[list[Extension], list[str]]:
    """Return the extensions that this machine can build, and the GPU architectures among them."""
    if "sdist" in sys.argv:  # Sources are the same for every machine, and so is their version.
        return [CPU], []
    if reason := compiler.why_unusable():
        cuda.leave_out("CPU", reason)
        return [], []
    architectures = cuda.wanted_architectures()
    return [CUDA, CPU] if architectures else [CPU], architectures


try:
    extensions, architectures = choose_extensions()
    version = runpy.run_path("uavkernels/__init__.py")["__version__"]
    setup(
        version=version + cuda.local_version(architectures),
        packages=[
            *find_packages(include=["uavkernels", "uavkernels.*"]),
            "uavkernels.search",
            "uavkernels.models",
            *(f"uavkernels.models.{name}" for name in find_packages("models")),
        ],
        package_dir={
            "uavkernels": "uavkernels",
            "uavkernels.models": "models",
            "uavkernels.search": "search",
        },
        package_data={"uavkernels": ["py.typed"], "uavkernels.models": ["*.safetensors"]},
        ext_modules=extensions,
        cmdclass={"build_ext": BuildKernels},
    )
except cuda.BuildError as error:
    sys.exit(f"error: {error}")
