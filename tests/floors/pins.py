"""Prints the lowest version that pyproject.toml allows of each dependency, for pip."""

import re
import tomllib
from pathlib import Path

TEST_TOOLS = {"hypothesis", "pytest", "pytest-benchmark"}


def pins(pyproject):
    project = pyproject["project"]
    requirements = [*pyproject["build-system"]["requires"], *project["dependencies"]]
    for extra, needs in project["optional-dependencies"].items():
        if extra == "test":
            requirements += [need for need in needs if name_of(need) in TEST_TOOLS]
        elif extra not in ("lint", "docs"):
            requirements += [need for need in needs if name_of(need) != project["name"]]
    for requirement in dict.fromkeys(requirements):
        if ">=" not in requirement:
            raise SystemExit(f"{requirement} states no lowest version")
        yield requirement.replace(">=", "==", 1)


def name_of(requirement):
    return re.match(r"[\w.-]+", requirement)[0]


if __name__ == "__main__":
    text = Path(__file__).parents[2].joinpath("pyproject.toml").read_text()
    print(*pins(tomllib.loads(text)), sep="\n")
