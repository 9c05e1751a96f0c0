PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
# Installing compiles nothing, to save a minute. So what is imported must be kept, or each process compiles it anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup demo test stress lint

setup: .venv/installed

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --no-compile --editable ".[dev]"
	touch $@

demo: setup
	$(BIN)/slidefree demo --out demo-output

test: setup
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile

stress: setup
	SLIDEFREE_KILLS=13 OMP_NUM_THREADS=1 $(BIN)/python -m pytest tests/robustness

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
