"""Installs the part of uavkernels that predicts from ONNX files. It needs no torch or compiler."""

import runpy
import tomllib
from pathlib import Path

from setuptools import find_packages, setup

project = tomllib.loads(Path("../pyproject.toml").read_text())["project"]
requirements = [*project["dependencies"], *project["optional-dependencies"]["runtime"]]
parts = ["cli", "data", "experiments", "metrics", "runtime"]

setup(
    name=project["name"],
    version=runpy.run_path("../uavkernels/__init__.py")["__version__"],
    description=project["description"],
    license_expression=project["license"],
    python_requires=project["requires-python"],
    install_requires=[line for line in requirements if not line.startswith("torch")],
    packages=find_packages("..", include=["uavkernels", *(f"uavkernels.{p}*" for p in parts)]),
    package_dir={"uavkernels": "../uavkernels"},
    package_data={"uavkernels": ["py.typed"]},
    entry_points={"console_scripts": [" = ".join(pair) for pair in project["scripts"].items()]},
)
