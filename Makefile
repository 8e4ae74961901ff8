PYTHON ?= python3
BIN := .venv/bin
CPP := $(shell find csrc -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')
HARNESS := $(wildcard tests/gpu/cuda_on_host/*.h tests/neon/*.cpp)
RESULTS ?= runs/gpu-check
FLOORS ?= build/floors

.PHONY: demo test test-slow test-floors benchmark figures sanitize gpu-check lint docs format tree

demo: .venv/.built
	$(BIN)/uavkernels demo

test: .venv/.test
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 8 --dist worksteal

test-slow: .venv/.test
	$(BIN)/pytest -m slow

# The Python files are copied anew each time, so only a change to the C++ needs a new build.
# -I keeps the sources, and the extension that was built for .venv, off the path.
FLOORS_PYTHON := $(FLOORS)/venv/bin/python -I
FLOORS_SITE = $$($(FLOORS_PYTHON) -c 'import sysconfig; print(sysconfig.get_path("platlib"))')
test-floors: $(FLOORS)/.built
	find $(FLOORS_SITE)/uavkernels -name '*.py' -delete
	TORCH_CUDA_ARCH_LIST=none $(FLOORS_PYTHON) setup.py --quiet build_py -d $(FLOORS_SITE)
	$(FLOORS_PYTHON) -m pytest tests/floors/commands.py \
		$(addprefix tests/data/test_,images.py tiff.py video.py fonts.py)

benchmark: .venv/.openvino
	$(BIN)/pytest --benchmark

# Runs the benchmarks, and rewrites the docs' tables and chart from them.
figures: .venv/.openvino
	mkdir -p runs
	$(BIN)/pytest benchmarks --benchmark -k "not tenfold" --benchmark-json=runs/papers.json
	$(BIN)/pytest benchmarks --benchmark -k tenfold --no-compile --benchmark-json=runs/tenfold.json
	$(BIN)/python -m benchmarks.publish runs/papers.json runs/tenfold.json

# Python is not built with the sanitizers, so their runtime is preloaded, and leaks are not sought.
SANITIZE := -fsanitize=address,undefined -fno-sanitize-recover=all
sanitize: .venv/.test
	rm -rf build/sanitize
	CXXFLAGS="-Og -g1 $(SANITIZE)" LDFLAGS="$(SANITIZE)" TORCH_CUDA_ARCH_LIST=none \
		$(BIN)/pip install --no-deps --target build/sanitize .
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
		ASAN_OPTIONS=detect_leaks=0 PYTHONPATH=build/sanitize $(BIN)/python -P -m pytest tests/ops tests/compat \
		tests/plan/test_steps.py tests/plan/test_executor.py \
		--capture=sys -k "(test_steps or test_executor or random_shapes or winograd or branch_sets or large_kernel or every_width or radix or drawn_calls or each_instruction or few_and_many or few_queries) and not (triton or cuda or reference)"

# It installs nothing, so it runs offline: in .venv if `make test` has made one, else in PYTHON.
gpu-check:
	$(if $(wildcard .venv/.test),$(BIN)/python,$(PYTHON)) tests/gpu/check.py $(RESULTS) $(STAGES)

# mypy and MkDocs do not follow setup.py's mapping of models/ and search/, so they read this copy.
tree: .venv/.lint
	rm -rf build/tree
	$(BIN)/python setup.py --quiet build_py -d build/tree

lint: tree
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(CPP) $(HARNESS)
	cd build/tree && ../../$(BIN)/mypy --config-file ../../pyproject.toml \
		--cache-dir ../../.mypy_cache uavkernels

docs: tree .venv/.docs
	$(BIN)/mkdocs build --strict

format: .venv/.lint
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CPP) $(HARNESS)
	$(BIN)/python docs/write_options.py

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.built: pyproject.toml setup.py $(CPP) | $(BIN)/pip
	$(BIN)/pip install -e '.[detect]'
	touch $@

# A rival in the benchmarks. Its dependencies are NumPy, which is there, and a telemetry package.
.venv/.openvino: | .venv/.test
	$(BIN)/pip install --no-deps openvino
	touch $@

$(FLOORS)/.pinned: pyproject.toml tests/floors/pins.py
	$(PYTHON) -m venv $(FLOORS)/venv
	$(FLOORS_PYTHON) tests/floors/pins.py > $(FLOORS)/pins.txt
	$(FLOORS_PYTHON) -m pip install -r $(FLOORS)/pins.txt
	touch $@

$(FLOORS)/.built: setup.py $(CPP) | $(FLOORS)/.pinned
	TORCH_CUDA_ARCH_LIST=none $(FLOORS_PYTHON) -m pip install --no-deps --no-build-isolation .
	touch $@

# The tools of one extra, without building the extension again.
.venv/.test .venv/.lint .venv/.docs: .venv/.%: pyproject.toml | .venv/.built
	$(BIN)/python -c 'import tomllib; \
		print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["optional-dependencies"]["$*"], sep="\n")' > $@.txt
	$(BIN)/pip install -r $@.txt
	touch $@
