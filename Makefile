# Each target needs only Python and make: it builds the environment that it runs in.

PYTHON ?= python3
BIN := .venv/bin
PEERS := .venv-peers/bin

.PHONY: demo test lint test-peers bench

demo: .venv/installed
	$(BIN)/python examples/digits.py

test: .venv/installed
	$(BIN)/python -m pytest -n auto $(ARGS)

lint: .venv/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# Naming the folder overrides the default options' --ignore.
test-peers: .venv-peers/installed
	$(PEERS)/python -m pytest -n auto tests/peers $(ARGS)

bench: .venv-peers/installed
	$(PEERS)/python -m benchmarks.step $(ARGS)

.venv/installed: EXTRAS := test,lint
.venv-peers/installed: EXTRAS := peers
.venv/installed .venv-peers/installed: pyproject.toml
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/python -m pip install --quiet --editable ".[$(EXTRAS)]"
	touch $@
