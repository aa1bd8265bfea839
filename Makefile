PYTHON ?= $(if $(shell command -v python3.11),python3.11,python3)
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --constraint envs/constraints.txt --editable

.PHONY: study figures test lint benchmark

study: $(VENV)/.installed
	$(BIN)/snakemake --cores all

figures: $(VENV)/.installed
	$(BIN)/dvc pull
	$(BIN)/snakemake --cores all

test: $(VENV)/.installed-dev
	$(BIN)/pytest --numprocesses 2 --dist loadgroup

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy src
	$(BIN)/lint-imports
	$(BIN)/snakefmt --check Snakefile workflow

benchmark: $(VENV)/.installed
	$(BIN)/python -m benchmarks.decoder_speed

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml envs/constraints.txt | $(BIN)/python
	$(INSTALL) .
	touch $@

$(VENV)/.installed-dev: pyproject.toml envs/constraints.txt | $(BIN)/python
	$(INSTALL) '.[dev]'
	touch $@ $(VENV)/.installed
