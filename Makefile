# Every target sets up what it needs in .venv. With `VENV=` it uses the active environment instead,
# and installs nothing.
VENV ?= .venv
READY := $(if $(VENV),$(VENV)/.ready)
ifneq ($(VENV),)
export PATH := $(abspath $(VENV))/bin:$(PATH)
endif

# Without a GPU the CUDA kernels cannot run, so one architecture is enough to check that they
# compile. The tests cover every instruction set, and CI compiles those that it cannot run.
ifeq ($(shell nvidia-smi --list-gpus 2>/dev/null | grep '^GPU'),)
build: export SURVEXT_CUDA_ARCHITECTURES ?= 90
endif
build wheel: export SURVEXT_CPU_TARGETS ?= all

SANITIZER = LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	ASAN_OPTIONS=detect_leaks=0

.PHONY: demo test test-emulator lint bench gpu wheel build

demo: build
	python -m examples.pbc

test: build
	python -m pytest -q
	$(if $(filter Linux,$(shell uname)),$(MAKE) test-emulator)

test-emulator: build
	cmake -S . -B build/emulator -G Ninja -DSURVEXT_EMULATOR=ON -DSURVEXT_STRICT=$(SURVEXT_STRICT) \
		-DPython_EXECUTABLE="$$(command -v python)" -Dpybind11_DIR="$$(python -m pybind11 --cmakedir)"
	cmake --build build/emulator
	$(SANITIZER) python -m pytest -q --capture=sys --backend cuda_emulator
	$(SANITIZER) python -m pytest -q --capture=sys --backend sanitized

lint: $(READY)
	ruff check .
	ruff format --check .
	mypy
	lint-imports --no-cache
	clang-format --dry-run --Werror $$(find csrc tests/cuda_emulator -name '*.h' -o -name '*.cpp' -o -name '*.cu*')

bench: build
	$(if $(VENV),python -m pip install -q --group peers)
	python -m bench $(ARGS)

# Everything that needs a real GPU, on a build with every tuning candidate.
gpu: export SURVEXT_CUDA = ON
gpu: export SURVEXT_CUDA_TUNING = ON
gpu: build
	python -m bench.gpu_suite $(ARGS)

# A wheel in dist/ for this platform and this Python, built from the sdist in isolation.
wheel: export SURVEXT_CUDA_ARCHITECTURES ?= all
wheel:
ifneq ($(VENV),)
	test -d $(VENV) || python3 -m venv $(VENV)
	python -m pip install -q --upgrade 'pip>=25.1'
	python -m pip install -q --group wheel
endif
	rm -rf build/wheel
	python -m build --outdir build/wheel
ifeq ($(shell uname),Linux)
	auditwheel repair --wheel-dir dist build/wheel/*.whl
else
	mkdir -p dist && cp build/wheel/*.whl dist
endif

build: $(READY)
	$(if $(VENV),python -m build_support.cuda | xargs -r python -m pip install -q)
	python setup.py -q build_ext --inplace

$(READY): pyproject.toml
	python3 -m venv $(VENV)
	python -m pip install -q --upgrade 'pip>=25.1'
	python -m pip install -q --group dev
	touch $@
