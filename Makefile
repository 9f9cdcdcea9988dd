PYTHON ?= python3
BIN := .venv/bin
CONDA ?= $(notdir $(shell command -v micromamba || command -v mamba || command -v conda))
CONDA_OR_STOP = $(or $(CONDA),$(error this target needs micromamba, mamba or conda))
TOO_OLD := otafl-hw needs Python 3.11 or newer: name one, as in make PYTHON=python3.11. A radio node needs only 3.10: see docs/lab.md
PYTEST := $(BIN)/pytest -q -rfEs -n 2 --dist worksteal
SLOW := $(addprefix tests/,cli devices docs edge examples flower hardware runs studies link/test_off_the_bench.py)

.PHONY: install install-client demo test test-slow test-radio lint

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(if $(wildcard .venv/conda-meta),$(error .venv holds an edge client's install: remove it first))
	@$(PYTHON) -c 'import sys; sys.version_info < (3, 11) and sys.exit("$(TOO_OLD)")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt -e '.[dev]'
	touch $@

# The host of an edge client: no extras, and torch without CUDA. conda-forge brings the Python too.
install-client: | .venv/conda-meta
	$(BIN)/pip install --quiet .

.venv/conda-meta:
	$(if $(wildcard .venv),$(error .venv holds another install: remove it first))
	$(CONDA_OR_STOP) env create --quiet --yes --prefix $(CURDIR)/.venv --file environment-client.yml

demo: install
	$(BIN)/otafl run demo

test: install
	$(PYTEST) $(addprefix --ignore ,$(SLOW))

test-slow: install
	$(PYTEST) $(SLOW)

# UHD and GNU Radio, from conda-forge.
.venv-radio/installed: environment.yml
	rm -rf .venv-radio
	$(CONDA_OR_STOP) env create --quiet --yes --prefix $(CURDIR)/.venv-radio --file environment.yml
	.venv-radio/bin/pip install --quiet --no-deps -e .
	touch $@

# The light install of a radio host, on the oldest Python and numpy that a node supports.
.venv-light/installed: requirements-node.txt
	rm -rf .venv-light
	$(CONDA_OR_STOP) create --quiet --yes --prefix $(CURDIR)/.venv-light --override-channels -c conda-forge python=3.10 pip
	.venv-light/bin/pip install --quiet -r requirements-node.txt 'numpy==1.24.*'
	.venv-light/bin/pip install --quiet --no-deps -e .
	touch $@

test-radio: install .venv-radio/installed .venv-light/installed
	.venv-radio/bin/pytest -q --confcutdir tests/radio tests/radio/bindings
	$(BIN)/pytest -q -n 2 tests/radio/test_*.py

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
