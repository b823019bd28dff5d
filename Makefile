# Each target makes .venv, with the versions in requirements/pins.txt, if it is missing.
PYTHON ?= python3
BIN := .venv/bin
PINS := requirements/pins.txt
# Python compiles the few files that are imported, once. pip would take minutes to compile all.
INSTALL := $(BIN)/pip install --quiet --no-compile --constraint $(PINS)
unexport PYTHONDONTWRITEBYTECODE
EXTRAS := 8bit,fasttext,hf,http,ray,s3,tensorboard,trackio,wandb
DEVICE ?= cuda
DATA ?= bench-data/raw
BENCHMARKS ?= shard published ingest curate scaling batches bestfit find plan checking step small_step save mamba families time_to_loss \
	pretrained conversations mixture
# These run a second time, with bounds checks on and with tokenizers 1.0.
ENCODER_TESTS := test_compiled.py test_json_pieces.py test_patterns.py test_loading.py \
	test_machine.py::test_bounds_checks_stop_the_encoder_at_the_end_of_a_buffer

.PHONY: demo quick test test-variants test-lowest lint bench gpu-check

demo: .venv/.base
	$(BIN)/lmprep demo

# A minute or two: no type check, and none of the tests that tests/conftest.py marks as slow.
quick: .venv/.test
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/pytest --quiet --numprocesses 2 --dist loadfile -m "not slow"

test: .venv/.test
	$(MAKE) --jobs 2 lint test-variants
	$(BIN)/pytest --quiet --numprocesses 2 --dist loadfile

test-variants: .venv/.test
	NUMBA_BOUNDSCHECK=1 NUMBA_CACHE_DIR=.venv/bounds-checked PYTHONPATH=.venv/tokenizers1 \
		$(BIN)/pytest --quiet $(addprefix tests/tokenize/,$(ENCODER_TESTS))
	PYTHONPATH=.venv/harness $(BIN)/pytest --quiet tests/judge/test_harness.py

# Not part of CI: the tests on the lowest versions that pyproject.toml allows, torch apart.
test-lowest: .venv-lowest/.test
	.venv-lowest/bin/pytest --quiet --numprocesses 2 --dist loadfile

lint: .venv/.test
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo

bench: .venv/.test bench-data/peers/.done | $(DATA)
	$(INSTALL) mambapy spacy
	for name in $(BENCHMARKS); do $(BIN)/python -m benchmarks.$$name --data $(DATA) || exit; done

gpu-check: .venv/.test
	$(BIN)/python -m benchmarks.gpu --device $(DEVICE)

.venv/.base: pyproject.toml $(PINS)
	$(PYTHON) -m venv .venv
	$(INSTALL) torch==2.13.0 --editable .
	touch $@

# transformers needs tokenizers 0.23, so 1.0 is kept aside for a second run of its adapter's tests.
# So is the harness, since pyarrow would import its pandas in every process of the other tests.
.venv/.test: .venv/.base requirements/test.txt requirements/harness.txt
	$(INSTALL) --editable ".[$(EXTRAS)]" -r requirements/test.txt
	$(BIN)/pip install --quiet --upgrade --no-deps --target .venv/tokenizers1 tokenizers==1.0.0
	$(INSTALL) --upgrade --no-deps --target .venv/harness -r requirements/harness.txt
	touch $@

# Each lower bound becomes an exact version, so bounds that contradict each other fail here.
# The lowest s3fs needs an old boto3, which pip would look for through hundreds of releases.
.venv-lowest/.test: pyproject.toml requirements/test.txt
	$(PYTHON) -m venv --clear .venv-lowest
	grep -oE '"[a-z0-9._-]+>=[0-9.]+' pyproject.toml | grep -vE '"(torch|setuptools)>' \
		| sed 's/"//; s/>=/==/' > .venv-lowest/bounds.txt
	.venv-lowest/bin/pip install --quiet --constraint .venv-lowest/bounds.txt torch==2.13.0 "boto3<=1.41.5" \
		--editable ".[$(EXTRAS)]" -r requirements/test.txt
	touch $@

bench-data/raw: | .venv/.base
	$(BIN)/python -m benchmarks.corpus $@.partial
	mv $@.partial $@

bench-data/peers/.done: requirements/peers.txt
	$(PYTHON) -m venv bench-data/peers
	bench-data/peers/bin/pip install --quiet -r requirements/peers.txt
	touch $@
