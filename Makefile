PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt
PYTEST := -m pytest --numprocesses auto --maxprocesses 4 --dist worksteal

.PHONY: demo test checks pytest constraints

demo: $(VENV)/installed
	run=runs/demo-$$(date +%Y%m%d-%H%M%S) && $(BIN)/mezzo train gpt --out $$run && $(BIN)/mezzo sample $$run

# Side by side, since the checks use one core.
test: $(VENV)/installed-dev
	$(MAKE) --jobs 2 --no-print-directory checks pytest

checks: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The GPU tests run apart, because every other test would take the pretend device for its default.
pytest: $(VENV)/installed-dev
	$(BIN)/python -m compileall -q src
	$(BIN)/python $(PYTEST) -m 'not gpu'
	$(BIN)/python -m tests.pretend_cuda python $(PYTEST) -m gpu

# Records the installed versions as the tested ones.
constraints: $(VENV)/installed-dev
	{ echo '# The tested versions. `make constraints` rewrites this file.'; \
	  $(BIN)/python -m pip freeze --exclude-editable | sed 's/+cpu$$//'; } > constraints.txt

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# torch goes first and alone, so that no other package chooses its build.
$(VENV)/installed-torch: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP) torch==2.13.0
	touch $@

$(VENV)/installed: $(VENV)/installed-torch
	$(PIP) --editable '.[recipes]'
	touch $@

$(VENV)/installed-dev: $(VENV)/installed-torch
	$(PIP) --editable '.[dev]'
	touch $@
