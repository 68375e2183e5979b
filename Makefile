PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
CLUSTERS := .venv-clusters
TRAINERS := .venv-trainers
# Only their data readers run. Those are plain Python, and work on 3.11 although two of the packages ask for 3.12.
READERS := ai2-olmo-core==3.0.0 maxtext==0.2.7 megatron-bridge==0.8.0 torchtitan==0.4.0
FLINK_JAR := build/flink/beam-flink.jar
ON_TOKENIZERS := $(patsubst %,tests/tokcore/encoders/%.py,test_gpt2 test_hf test_labelled test_models test_vocab_files \
	kernels/test_choosing kernels/test_exactness)
PYTEST := $(BIN)/python -m pytest -q -n auto --maxprocesses 4 --dist worksteal
PIP := -m pip install --quiet --disable-pip-version-check

# Many container images set this. Each process that a test starts would then compile Beam anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo test test-slow test-judged test-clusters test-flink test-dataflow test-portable test-trainers flink-jar lint docs bench pin clean

install: $(VENV)/installed

demo: $(VENV)/installed
	$(BIN)/tokcore run configs/demo.toml
	$(BIN)/tokcore inspect out/demo

test: $(VENV)/tested
	$(PYTEST) -m 'not slow' $(ARGS)

test-slow: $(VENV)/tested
	$(PYTEST) -m slow $(ARGS)

# tests/judged compares with transformers, TRL and datatrove. They need tokenizers 0.2x, so the engines' tests run again.
test-judged: $(VENV)/tested $(VENV)/tokenizers-0.2x/installed
	PYTHONPATH=$(CURDIR)/$(VENV)/tokenizers-0.2x $(PYTEST) tests/judged $(ON_TOKENIZERS) $(ARGS)

test-dataflow $(CLUSTERS)/installed: export UV_CACHE_DIR := $(CURDIR)/$(CLUSTERS)/cache

# A real Flink, and Dataflow against mocks, in a network namespace that has only loopback.
ISOLATED := $(CLUSTERS)/bin/python -m tests.clusters.isolated -q --timeout 600

test-clusters: test-flink test-dataflow test-portable

test-flink: $(CLUSTERS)/installed $(FLINK_JAR)
	$(ISOLATED) tests/clusters/test_flink.py $(ARGS)

test-dataflow test-portable: test-%: $(CLUSTERS)/installed
	$(ISOLATED) tests/clusters/test_$*.py $(ARGS)

flink-jar: $(FLINK_JAR)

# Real trainers take a step on what tokcore wrote. Not part of CI, since torch is large.
test-trainers: $(TRAINERS)/installed
	$(TRAINERS)/bin/python -m pytest -q tests/trainers $(ARGS)

lint: $(VENV)/tested
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Rewrites the lists in docs/options.md from the options' declarations.
docs: $(VENV)/tested
	$(BIN)/python -m tests.reference

bench: $(VENV)/installed $(VENV)/tokenizers-0.2x/installed .venv-peers/installed
	$(BIN)/python -m tests.benchmarks.bench --peers .venv-peers/bin/python $(ARGS)

# Rewrites constraints.txt from what is installed. Upgrade in $(VENV) first.
pin:
	$(BIN)/python -m pip list --format=freeze --exclude tokcore --exclude pip --exclude setuptools > constraints.txt

clean:
	rm -rf $(VENV) $(CLUSTERS) $(TRAINERS) .venv-peers build dist out/demo

$(BIN)/python:
	$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "tokcore needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python $(PIP) -c constraints.txt -e .
	touch $@

# The tests' environments are filled by uv, which is quicker than pip by minutes.
$(VENV)/tested: pyproject.toml constraints.txt tests/requirements.txt | $(BIN)/python
	$(BIN)/python $(PIP) -c constraints.txt uv
	$(BIN)/uv pip install --quiet --python $(VENV) -c constraints.txt \
		-e '.[fasttext,gcs,html,language,s3,trafilatura]' -r tests/requirements.txt
	touch $(VENV)/installed $@

$(VENV)/tokenizers-0.2x/installed: tests/judges.txt | $(BIN)/python
	$(BIN)/python $(PIP) --no-deps --upgrade --target $(@D) -r $<
	touch $@

# uv's cache lets a test build a worker's environment offline.
$(CLUSTERS)/installed: pyproject.toml constraints.txt tests/clusters/requirements.txt tests/clusters/constraints.txt
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/python $(PIP) -c constraints.txt uv
	$(@D)/bin/uv pip install --quiet --python $(@D) -c constraints.txt -c tests/clusters/constraints.txt \
		-e '.[dataflow,html,language]' -r tests/clusters/requirements.txt
	touch $@

# Without constraints.txt, since transformers needs the older tokenizers. megatron-core's dependencies need a GPU.
$(TRAINERS)/installed: pyproject.toml tests/trainers/requirements.txt tests/judges.txt
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/python $(PIP) -c constraints.txt uv
	$(@D)/bin/uv pip install --quiet --python $(@D) -e . -r tests/trainers/requirements.txt
	$(@D)/bin/uv pip install --quiet --python $(@D) --no-deps megatron-core==0.16.1
	$(@D)/bin/uv pip install --quiet --python $(@D) --no-deps --python-version 3.12 --target $(@D)/readers $(READERS)
	touch $@

$(FLINK_JAR): configs/flink/pom.xml
	rm -rf $(@D)
	mvn --batch-mode --quiet --file $< -Dinto=$(CURDIR)/$(@D)/work
	mv $(@D)/work/$(@F) $@

.venv-peers/installed: tests/benchmarks/requirements.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python $(PIP) -r $<
	touch $@
