PYTHON ?= python3
BIN := .venv/bin
PEERS := .venv-peers/bin
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile
TORCH := $(shell grep '^torch==' constraints.txt)

.PHONY: install demo test reproduce lint bench

install: .venv/installed

# torch goes in first, so that a build already on this machine or in pip's cache is the one used.
.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet $(TORCH)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/emulators demo

test: install
	$(PYTEST)

reproduce: install
	$(PYTEST) -m long

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# AutoEmulate asks for a package that clashes with this torch, so its other needs are listed by hand.
.venv-peers/installed: benchmarks/requirements.txt
	$(PYTHON) -m venv .venv-peers
	$(PEERS)/pip install --quiet $(TORCH)
	$(PEERS)/pip install --quiet --requirement benchmarks/requirements.txt
	$(PEERS)/pip install --quiet --no-deps autoemulate==2.1.2
	touch $@

bench: install .venv-peers/installed
	$(BIN)/python benchmarks/main_job.py --peers $(PEERS)/python
	$(BIN)/python benchmarks/truth.py --peers $(PEERS)/python
	$(BIN)/python benchmarks/everything.py
	$(BIN)/python benchmarks/memory.py
	$(BIN)/python benchmarks/forest_carbon.py --epochs 2
	OMP_NUM_THREADS=1 $(BIN)/python benchmarks/rollout.py
	$(BIN)/python benchmarks/shapley.py
	$(BIN)/python benchmarks/accuracy.py
	$(BIN)/python benchmarks/designs.py
	$(BIN)/python benchmarks/sobol.py
	$(BIN)/python benchmarks/waves.py
	$(BIN)/python benchmarks/posterior.py
	$(BIN)/python benchmarks/intervals.py
	$(BIN)/python benchmarks/importance.py
	$(BIN)/python benchmarks/mars.py
	$(BIN)/python benchmarks/native.py
	$(BIN)/python benchmarks/native.py --steps
	$(BIN)/python benchmarks/exports.py
	$(BIN)/python benchmarks/optimise.py --peers $(PEERS)/python
