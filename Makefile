PYTHON ?= python3
TORCH ?= torch==2.13.0
SEED ?= 0
BIN := .venv/bin

.PHONY: demo test test-all lint bench soak

.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet '$(TORCH)'
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

demo: .venv/ready
	@PATH="$(CURDIR)/$(BIN):$$PATH" examples/demo.sh

test: .venv/ready
	$(BIN)/pytest --numprocesses 2 -m 'not slow'

test-all: .venv/ready
	$(BIN)/pytest --numprocesses 2

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/ready
	-$(BIN)/python -m benchmarks.peers
	$(BIN)/python -m benchmarks $(ONLY)

soak: .venv/ready
	$(BIN)/python -m benchmarks soak-in-place soak-warm --faults 800 --seed $(SEED)
	$(BIN)/python -m benchmarks soak-nodes --faults 400 --seed $(SEED)
