# Each target but test-gpu builds the environment that it runs in. test-cuda also needs g++.

PYTHON ?= python3
BIN := .venv/bin
PEERS := .venv-peers/bin
CUDA := .venv-cuda/bin
PYTHONS ?= python3.11 python3.12 python3.13
LOWEST = $(shell grep -E '^(dependencies|dist) =' pyproject.toml | grep -oE '[a-z_0-9]+>=[0-9.]+' | tr '>' '=')
PYTEST := -m pytest -n auto --dist worksteal
DEVICE_SUITES := tests/kernels tests/eager tests/graph tests/dualopt

# Packages are installed without bytecode, and Python writes it for the few files that it imports.
INSTALL := -m pip install --quiet --no-compile
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-all environments lint test-peers test-cuda test-gpu test-lowest test-pythons bench docs

demo: .venv-demo/installed
	.venv-demo/bin/python examples/digits.py

test: .venv/installed
	$(BIN)/python $(PYTEST) $(ARGS)

# What CI leaves out for its time: the full matrix, the lowest versions, and the huge cases.
test-all: lint
	$(MAKE) test test-cuda test-peers test-lowest ARGS="--full-matrix $(ARGS)"
	$(MAKE) test test-peers ARGS="-m huge $(ARGS)"

test-lowest: .venv-lowest/installed
	.venv-lowest/bin/python $(PYTEST) $(ARGS)

test-pythons:
	set -e; for python in $(PYTHONS); do \
		$$python -m venv --clear .venv-other; \
		.venv-other/bin/python $(INSTALL) --editable ".[test]"; \
		.venv-other/bin/python $(PYTEST) $(ARGS); \
	done

docs: .venv-peers/installed
	$(PEERS)/python docs/api.py > docs/api.md
	$(PEERS)/python -m benchmarks.chart

# mypy runs where torch is installed, so that it checks dualopt.torch against torch's own types.
lint: .venv/installed .venv-peers/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(PEERS)/mypy
	$(BIN)/lint-imports

# Naming the folder overrides the default options' --ignore. Idle OpenMP threads would spin on the
# cores that other workers need.
test-peers: .venv-peers/installed .venv-mxnet/installed
	OMP_WAIT_POLICY=passive $(PEERS)/python $(PYTEST) tests/peers $(ARGS)

# The CUDA path, without a GPU.
test-cuda: .venv-cuda/installed
	$(CUDA)/python $(PYTEST) tests/cuda $(ARGS)
	$(CUDA)/python $(PYTEST) --device emulated $(DEVICE_SUITES) $(ARGS)

# On a GPU, with the Python at hand. The first line fails at once if there is none.
test-gpu:
	$(PYTHON) -c "import dualopt; dualopt.set_device('gpu')"
	$(PYTHON) -m dualopt check
	$(PYTHON) $(PYTEST) --maxprocesses 8 --device gpu $(DEVICE_SUITES) $(ARGS)
	if $(PYTHON) -c "import torch"; then $(PYTHON) -m pytest --device gpu tests/peers/test_torch_on_gpu.py; fi
	$(PYTHON) -m benchmarks --device gpu

bench: .venv-peers/installed
	$(PEERS)/python -m benchmarks $(ARGS)

environments: .venv/installed .venv-peers/installed .venv-cuda/installed .venv-mxnet/installed

.venv-demo/installed: EXTRAS := demo
.venv/installed: EXTRAS := test,lint
.venv-peers/installed: EXTRAS := peers,lint
.venv-cuda/installed: EXTRAS := test-cuda
.venv-lowest/installed: EXTRAS := test
.venv-lowest/installed: PINS = $(LOWEST)
$(patsubst %,.venv%/installed,-demo -peers -cuda -lowest) .venv/installed: pyproject.toml
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/python $(INSTALL) --editable ".[$(EXTRAS)]" $(PINS)
	touch $@

# MXNet is an oracle that cannot live beside the others: it needs NumPy 1.
.venv-mxnet/installed:
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/python $(INSTALL) mxnet==1.9.1 "numpy<2"
	touch $@
