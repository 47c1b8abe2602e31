PYTHON ?= python3
EXTRAS ?= seqio,tfds,beam,faiss,gcs,wandb,mlflow,dev
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint requirements.lock --editable
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder
INPUTS := pyproject.toml setup.py requirements.lock

.PHONY: demo test test-slow test-all lint lock

demo: .venv/installed
	$(BIN)/tome demo --out runs/demo

test: .venv/installed-$(EXTRAS)
	$(PYTEST) -m 'not slow'

# The pretrained models get a new process, because a long-lived worker does not return its freed memory.
test-slow: .venv/installed-$(EXTRAS)
	$(PYTEST) -m 'slow and not pretrained'
	$(BIN)/pytest -m pretrained

test-all: test test-slow

lint: .venv/installed-$(EXTRAS)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Needs uv. The lock pins every platform's packages; an install takes only those that it needs.
# The `tpu` extra is left out, since jax pins libtpu itself.
lock:
	uv pip compile --quiet --upgrade --universal --python-version 3.14 --no-header --no-annotate \
		$(addprefix --extra ,seqio tfds beam faiss cuda gcs wandb mlflow dev oracles) pyproject.toml --output-file requirements.lock

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: $(INPUTS) | $(BIN)/python
	$(INSTALL) .
	touch $@

.venv/installed-%: $(INPUTS) | $(BIN)/python
	$(INSTALL) '.[$*]'
	touch $@ .venv/installed
