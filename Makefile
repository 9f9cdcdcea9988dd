PYTHON ?= python3
BIN := .venv/bin
CONDA ?= $(notdir $(shell command -v micromamba || command -v mamba || command -v conda))

.PHONY: install demo test test-radio lint

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt -e '.[dev]'
	touch $@

demo: install
	$(BIN)/otafl run demo

test: install
	$(BIN)/pytest -q -rfEs -n 2 --dist worksteal

# UHD and GNU Radio, from conda-forge.
.venv-radio/installed: environment.yml
	$(if $(CONDA),,$(error make test-radio needs micromamba, mamba or conda))
	rm -rf .venv-radio
	$(CONDA) env create --quiet --yes --prefix $(CURDIR)/.venv-radio --file environment.yml
	.venv-radio/bin/pip install --quiet --no-deps -e .
	touch $@

# The light install of a radio host, on the oldest numpy that a node supports.
.venv-node/installed: requirements-node.txt
	$(PYTHON) -m venv .venv-node
	.venv-node/bin/pip install --quiet -r requirements-node.txt 'numpy==1.24.*; python_version<"3.12"'
	.venv-node/bin/pip install --quiet --no-deps -e .
	touch $@

test-radio: install .venv-radio/installed .venv-node/installed
	.venv-radio/bin/pytest -q --confcutdir tests/radio tests/radio/bindings
	$(BIN)/pytest -q -n 2 tests/radio/test_*.py

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
