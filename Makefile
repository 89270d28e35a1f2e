PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt

.PHONY: train test test-slow test-slurm test-lowest gpu-check format docs bench

train: .venv/ready
	$(BIN)/python train.py model=flatten task=cumsum

test: .venv/ready-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy
	$(BIN)/python -m compileall -q tdtrain tasks
	$(BIN)/pytest -m 'not slow' --numprocesses 2 --dist worksteal

test-slow: .venv/ready-dev
	$(BIN)/pytest -m slow --numprocesses 2 --dist worksteal

test-slurm: .venv/ready-dev
	scripts/with_slurm.sh $(BIN)/pytest -m slurm --numprocesses 2

test-lowest: .venv-lowest/ready
	.venv-lowest/bin/pytest --numprocesses 2 --dist worksteal

# With the interpreter at hand: it installs nothing, and needs no network.
gpu-check:
	$(PYTHON) scripts/gpu_check.py

format: .venv/ready-dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

docs: .venv/ready-dev
	$(BIN)/python scripts/key_reference.py
	$(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env docs site

bench: .venv/ready
	$(INSTALL) --editable '.[bench]'
	$(BIN)/python scripts/benchmarks/step.py

.venv/ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) --no-compile --editable '.[all]'
	$(BIN)/python -m compileall -qq -j 0 .venv || true  # on every core; like pip, pass over what does not compile
	touch $@

.venv/ready-dev: .venv/ready
	$(INSTALL) --editable '.[all,dev]'
	touch $@

.venv-lowest/ready: pyproject.toml
	$(PYTHON) -m venv --clear .venv-lowest
	.venv-lowest/bin/pip install --quiet uv hatchling hypothesis pytest pytest-xdist
	.venv-lowest/bin/uv pip install --quiet --compile-bytecode --python .venv-lowest --resolution lowest-direct --editable '.[all,optuna]'
	touch $@
