"""Builds the C++ extension. It needs pybind11 and a compiler with OpenMP, and no torch."""

import os
import platform
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pybind11
from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext

FLAGS = ["-std=c++17", "-O3", "-g0", "-fopenmp", "-fvisibility=hidden", "-ffp-contract=fast"]

# Lowest first: of several copies of an inline function the linker keeps the first, so code
# shared between instruction sets never uses instructions that its caller may lack.
INSTRUCTION_SETS: dict[str, list[str]] = {"baseline": []}
if platform.machine() == "x86_64":
    INSTRUCTION_SETS["avx2"] = ["-mavx2", "-mfma"]
    INSTRUCTION_SETS["avx512"] = ["-mavx512f", "-mavx512dq", "-mavx512vl", "-mfma"]

KERNEL_FOLDER = Path("csrc/cpu/kernels")


class BuildPerInstructionSet(build_ext):
    """Compiles the kernels once for each instruction set, and everything else once."""

    def build_extension(self, ext: Extension) -> None:
        kernels = [source for source in ext.sources if Path(source).parent == KERNEL_FOLDER]
        jobs = [(source, "shared", []) for source in ext.sources if source not in kernels]
        for name, flags in INSTRUCTION_SETS.items():
            jobs += [(source, name, [*flags, f"-DUAVKERNELS_ISA={name}"]) for source in kernels]

        def compile_one(job: tuple[str | os.PathLike[str], str, list[str]]) -> str:
            source, folder, flags = job
            return self.compiler.compile(
                [source],
                output_dir=os.path.join(self.build_temp, folder),
                include_dirs=["csrc", pybind11.get_include()],
                extra_postargs=FLAGS + flags,
            )[0]

        with ThreadPoolExecutor(os.cpu_count()) as pool:
            objects = list(pool.map(compile_one, jobs))
        self.compiler.link_shared_object(
            objects, self.get_ext_fullpath(ext.name), extra_postargs=["-fopenmp"], target_lang="c++"
        )


setup(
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
    package_data={"uavkernels": ["py.typed"]},
    ext_modules=[Extension("uavkernels._C", sorted(map(str, Path("csrc").rglob("*.cpp"))))],
    cmdclass={"build_ext": BuildPerInstructionSet},
)
