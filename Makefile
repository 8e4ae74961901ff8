PYTHON ?= python3
BIN := .venv/bin
CPP := $(shell find csrc -name '*.h' -o -name '*.cpp')

.PHONY: demo test test-slow benchmark lint format

demo: .venv/.built
	$(BIN)/uavkernels demo

test: .venv/.test
	$(BIN)/pytest

test-slow: .venv/.test
	$(BIN)/pytest -m slow

benchmark: .venv/.test
	$(BIN)/pytest --benchmark

# mypy does not follow setup.py's mapping of models/ and search/, so it reads a built tree.
lint: .venv/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(CPP)
	rm -rf build/typed
	$(BIN)/python setup.py --quiet build_py -d build/typed
	cd build/typed && ../../$(BIN)/mypy --config-file ../../pyproject.toml \
		--cache-dir ../../.mypy_cache uavkernels

format: .venv/.lint
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CPP)

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.built: pyproject.toml setup.py $(CPP) | $(BIN)/pip
	$(BIN)/pip install -e '.[detect]'
	touch $@

# The tools of one extra, without building the extension again.
.venv/.test .venv/.lint: .venv/.%: pyproject.toml | .venv/.built
	$(BIN)/python -c 'import tomllib; \
		print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["optional-dependencies"]["$*"], sep="\n")' > $@.txt
	$(BIN)/pip install -r $@.txt
	touch $@
