PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := -m pip install --quiet --disable-pip-version-check

.PHONY: install demo test lint bench pin clean

install: $(VENV)/installed

demo: $(VENV)/installed
	$(BIN)/tokcore run configs/demo.toml
	$(BIN)/tokcore inspect out/demo

# The tests of the tokenizers run twice: on tokenizers 1.x, and on the 0.2x that transformers pins.
test: $(VENV)/tested $(VENV)/tokenizers-0.2x/installed
	$(BIN)/python -m pytest -q -n auto --maxprocesses 4 $(ARGS)
	PYTHONPATH=$(CURDIR)/$(VENV)/tokenizers-0.2x $(BIN)/python -m pytest -q tests/tokcore/encoders $(ARGS)

lint: $(VENV)/tested
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/installed .venv-peers/installed
	$(BIN)/python -m tests.benchmarks.bench --peers .venv-peers/bin/python $(ARGS)

# Rewrites constraints.txt from what is installed. Upgrade in $(VENV) first.
pin:
	$(BIN)/python -m pip list --format=freeze --exclude tokcore --exclude pip --exclude setuptools > constraints.txt

clean:
	rm -rf $(VENV) .venv-peers build dist out/demo

$(BIN)/python:
	$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "tokcore needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python $(PIP) -c constraints.txt -e .
	touch $@

$(VENV)/tested: $(VENV)/installed tests/requirements.txt
	$(BIN)/python $(PIP) -c constraints.txt -e '.[gcs,s3]' -r tests/requirements.txt
	touch $@

$(VENV)/tokenizers-0.2x/installed: | $(BIN)/python
	$(BIN)/python $(PIP) --no-deps --upgrade --target $(@D) tokenizers==0.23.3
	touch $@

.venv-peers/installed: tests/benchmarks/requirements.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python $(PIP) -r $<
	touch $@
