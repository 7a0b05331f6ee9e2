PYTHON ?= python3
BIN := .venv/bin

.PHONY: setup demo test lint docs bench gpu-check

setup: .venv/installed

.venv/installed: pyproject.toml .python-version
	python$$(cat .python-version) -m venv .venv
	$(BIN)/python -m pip install --editable ".[dev]"
	touch $@

# A separate target, because it needs a C compiler and the demo does not.
.venv/aligner: .venv/installed
	$(BIN)/python -m pip install --editable ".[align]"
	touch $@

demo: setup
	$(BIN)/cpc-audio demo

# Two single-threaded workers. Distributing by file builds each module's fixtures once. Without
# cached bytecode, every worker and child process would compile the package again.
test: .venv/aligner
	OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= $(BIN)/pytest -n 2 --dist loadfile

# Needs no network: it uses .venv if that exists, and otherwise the system's Python.
gpu-check:
	@PYTHONPATH=".$${PYTHONPATH:+:$$PYTHONPATH}" \
		$(if $(wildcard .venv/installed),$(BIN)/python,$(PYTHON)) benchmarks/gpu_check.py $(ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Strict mode fails on any broken link or anchor.
docs: setup
	$(BIN)/zensical build --clean --strict

bench: setup
	$(BIN)/python benchmarks/run.py $(ARGS)
