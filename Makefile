PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check
# What another system lacks shows in the stubs of the standard library and psutil. Leaving torch and the other packages
# unread takes a third of the time, and rules out the checks that need their types.
MYPY_ELSEWHERE := $(BIN)/mypy --follow-imports skip --allow-subclassing-any --allow-untyped-decorators \
	$(addprefix --disable-error-code=,var-annotated valid-type call-arg index)

.PHONY: setup demo test test-gpu bench bench-quality bench-recipes bench-gpu docs constraints lower-bounds

setup: .venv/.ready

# transformers 4.57 goes beside the environment, for the test that exports load alike in it.
.venv/.ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(PIP) --constraint constraints.txt --editable '.[all,dev]'
	$(PIP) --upgrade --no-deps --target .venv/transformers4 transformers==4.57.6 huggingface_hub==0.36.2 tokenizers==0.22.2
	touch $@

demo: setup
	$(BIN)/python examples/demo.py

test: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(MYPY_ELSEWHERE) --platform win32 --cache-dir .mypy_cache/win32
	$(MYPY_ELSEWHERE) --platform darwin --cache-dir .mypy_cache/darwin
	$(BIN)/lint-imports --no-logo
	@# The tests start hundreds of processes, and under PYTHONDONTWRITEBYTECODE each would compile the source.
	$(BIN)/python -m compileall -q src tests
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile

# Makes an environment of its own, with the oldest releases that pyproject.toml allows.
lower-bounds:
	$(PYTHON) scripts/lower_bounds.py

bench: setup
	$(BIN)/python benchmarks/step.py
	$(BIN)/python benchmarks/machine.py
	$(BIN)/python benchmarks/data.py
	$(BIN)/python benchmarks/ranks.py
	$(BIN)/python benchmarks/budget.py
	$(BIN)/python benchmarks/traffic.py
	$(BIN)/python benchmarks/cleaning.py
	$(BIN)/python benchmarks/chat.py
	$(BIN)/python benchmarks/experiments.py

bench-quality: setup
	$(BIN)/python benchmarks/quality.py
	$(BIN)/python benchmarks/methods.py

bench-recipes: setup
	$(BIN)/python benchmarks/recipes.py

# These take the Python that is there, as a GPU machine has its own build of torch.
test-gpu:
	PYTHONPATH=src$${PYTHONPATH:+:$$PYTHONPATH} $(PYTHON) tests/gpu/supervise.py $(TESTS)

bench-gpu:
	PYTHONPATH=src$${PYTHONPATH:+:$$PYTHONPATH} $(PYTHON) benchmarks/gpu.py $(PARTS)

docs: setup
	$(BIN)/kilnlm keys > docs/config.md

# Pin what is installed now. A local build tag, as in torch 2.13.0+cpu, would not resolve elsewhere.
constraints:
	$(BIN)/python -m pip freeze --exclude-editable | sed 's/+.*//' > constraints.txt
