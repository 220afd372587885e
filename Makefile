PYTHON ?= python3
BIN := .venv/bin

.PHONY: setup demo test test-gpu bench bench-gpu docs constraints

setup: .venv/.ready

.venv/.ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[all,dev]'
	touch $@

demo: setup
	$(BIN)/python examples/demo.py

test: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal

bench: setup
	$(BIN)/python benchmarks/step.py
	$(BIN)/python benchmarks/data.py

docs: setup
	$(BIN)/kilnlm keys > docs/config.md

# Pin what is installed now. A local build tag, as in torch 2.13.0+cpu, would not resolve elsewhere.
constraints:
	$(BIN)/python -m pip freeze --exclude-editable | sed 's/+.*//' > constraints.txt
