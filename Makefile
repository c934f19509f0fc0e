PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt
PYTEST := -m pytest --numprocesses auto --maxprocesses 4 --dist worksteal
TORCH_VENV := .venv-torch-$(TORCH)
OLDEST_VENV := .venv-oldest
GPU_PATH := PYTHONPATH="$(CURDIR)/src$${PYTHONPATH:+:$$PYTHONPATH}"
GPU := -m benchmarks.gpu $(if $(OUT),--out "$(OUT)") $(ARGS)

.PHONY: demo test test-torch test-oldest checks pytest constraints gpu gpu-rehearsal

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

# Needs no install and no network: it runs the checkout on whichever packages $(PYTHON) has.
gpu:
	$(GPU_PATH) $(PYTHON) $(GPU)

# The same on the pretend CUDA device, at toy sizes. A CPU takes longer over the tests.
gpu-rehearsal: $(VENV)/installed-dev
	$(GPU_PATH) $(BIN)/python -m tests.pretend_cuda python $(GPU) --seconds 1800

# Tests on another release of torch, as in `make test-torch TORCH=2.11.0 ARGS='tests/engine -x'`.
test-torch: $(TORCH_VENV)/installed
	$(TORCH_VENV)/bin/python $(PYTEST) $(ARGS)

# Tests the integrations on the oldest transformers, TRL, Lightning and so on that pyproject.toml allows.
test-oldest: $(OLDEST_VENV)/installed
	$(OLDEST_VENV)/bin/python $(PYTEST) -m 'not gpu' tests/integrations --ignore-glob '*diffusers*' $(ARGS)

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

# uv, because a CUDA build of torch is gigabytes, which it fetches in parallel and shares between environments.
$(TORCH_VENV)/installed: pyproject.toml constraints.txt
	$(if $(TORCH),,$(error Name a release of torch, as in `make test-torch TORCH=2.11.0`))
	$(PYTHON) -m venv $(TORCH_VENV)
	$(TORCH_VENV)/bin/python -m pip install --quiet uv
	grep -Ev '^(torch|triton)==' constraints.txt > $(TORCH_VENV)/constraints.txt
	$(TORCH_VENV)/bin/uv pip install --quiet --python $(TORCH_VENV) --constraint $(TORCH_VENV)/constraints.txt \
	  'torch==$(TORCH)' --editable '.[dev]'
	touch $@

$(OLDEST_VENV)/installed: pyproject.toml constraints-oldest.txt
	$(PYTHON) -m venv $(OLDEST_VENV)
	$(OLDEST_VENV)/bin/python -m pip install --quiet torch==2.13.0
	$(OLDEST_VENV)/bin/python -m pip install --quiet --requirement constraints-oldest.txt \
	  --editable '.[fp8]' pillow requests hypothesis pytest pytest-xdist
	touch $@
