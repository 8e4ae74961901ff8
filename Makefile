PYTHON ?= python3
BIN := .venv/bin
CPP := $(shell find csrc -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')
HARNESS := $(wildcard tests/gpu/cuda_on_host/*.h)
RESULTS ?= runs/gpu-check

.PHONY: demo test test-slow benchmark gpu-check lint format

demo: .venv/.built
	$(BIN)/uavkernels demo

test: .venv/.test
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 8 --dist worksteal

test-slow: .venv/.test
	$(BIN)/pytest -m slow

benchmark: .venv/.test
	$(BIN)/pytest --benchmark

# It installs nothing, so it runs offline: in .venv if `make test` has made one, else in PYTHON.
gpu-check:
	$(if $(wildcard .venv/.test),$(BIN)/python,$(PYTHON)) tests/gpu/check.py $(RESULTS) $(STAGES)

# mypy does not follow setup.py's mapping of models/ and search/, so it reads a built tree.
lint: .venv/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(CPP) $(HARNESS)
	rm -rf build/typed
	$(BIN)/python setup.py --quiet build_py -d build/typed
	cd build/typed && ../../$(BIN)/mypy --config-file ../../pyproject.toml \
		--cache-dir ../../.mypy_cache uavkernels

format: .venv/.lint
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CPP) $(HARNESS)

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
