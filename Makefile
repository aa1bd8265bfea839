PYTHON ?= $(if $(shell command -v python3.11),python3.11,python3)
VENV ?= .venv
STUDY ?= atlas
BIN := $(VENV)/bin
# Without a GPU, set this to the address of PyTorch's index of CPU builds, before .venv is built.
TORCH_INDEX ?=

# Most modules are never imported, so each is compiled when it first is, and Python must keep that.
PIP := $(BIN)/python -m pip install --quiet --no-compile
unexport PYTHONDONTWRITEBYTECODE
INSTALL := $(PIP) --constraint envs/constraints.txt --editable
PINS = sed '/Only the extras/q' envs/constraints.txt
TORCH_PINS := ^(torch|torchvision)==
CUDA_PINS := ^(nvidia|cuda|triton)

.PHONY: study figures install install-torch install-others encoders loggers agents manuscript
.PHONY: test test-quick test-slurm lint reference pictures benchmark

study: $(VENV)/.installed
	$(BIN)/snakemake --cores all

figures: $(VENV)/.installed
	$(BIN)/earthadapt snapshot
	$(BIN)/dvc pull
	$(BIN)/snakemake --cores all
	$(BIN)/snakemake --cores all --config study=atlas_full
	$(BIN)/snakemake --cores all --config study=eurosat

install: $(VENV)/.installed

encoders: $(VENV)/.installed-encoders

loggers: $(VENV)/.installed-loggers

agents: $(VENV)/.installed-agents

# Twice, for the citations.
manuscript:
	cd paper && for pass in 1 2; do pdflatex -interaction=nonstopmode -halt-on-error \
		-output-directory='$(STUDY)' '\def\study{$(STUDY)}\input{manuscript}' || exit; done

test: $(VENV)/.installed-dev
	$(BIN)/pytest --numprocesses 2 --dist loadgroup

test-quick: $(VENV)/.installed-dev
	$(BIN)/pytest --numprocesses 2 --dist loadgroup --ignore tests/workflow -m "not slow and not downloads"

test-slurm: $(VENV)/.installed-dev
	tests/workflow/slurm/with-cluster $(BIN)/pytest tests/workflow/slurm/on_cluster.py

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy src
	$(BIN)/lint-imports
	$(BIN)/snakefmt --check Snakefile workflow
	$(BIN)/snakemake --lint

reference: $(VENV)/.installed
	$(BIN)/python -m reference

# Needs Graphviz. `tred` leaves out each arrow that others imply.
pictures: $(VENV)/.installed
	dot -Tsvg docs/images/methods.dot -o docs/images/methods.svg
	dot -Tsvg docs/images/packages.dot -o docs/images/packages.svg
	$(BIN)/snakemake --rulegraph | tred | dot -Tsvg -Grankdir=LR -Granksep=0.3 -o docs/images/rules.svg

benchmark: $(VENV)/.installed-dev
	$(BIN)/python -m benchmarks.decoder_speed
	$(BIN)/python -m benchmarks.adaptation_speed
	$(BIN)/python -m benchmarks.assimilation_speed
	$(BIN)/python -m benchmarks.batched_step
	$(BIN)/python -m benchmarks.probe_speed
	$(BIN)/python -m benchmarks.earth_engine
	$(BIN)/python -m benchmarks.overlaps
	$(BIN)/python -m benchmarks.point_tiles
	$(BIN)/python -m benchmarks.chips
	$(BIN)/python -m benchmarks.maps
	$(BIN)/python -m benchmarks.forest_growth
	$(BIN)/python -m benchmarks.zones
	$(BIN)/python -m benchmarks.local_labels
	$(BIN)/python -m benchmarks.growth
	$(BIN)/python -m benchmarks.import_memory
	$(BIN)/python -m benchmarks.store_reads
	$(BIN)/python -m benchmarks.training_reads
	$(BIN)/python -m benchmarks.training_memory
	$(BIN)/python -m benchmarks.snapshot
	$(BIN)/python -m benchmarks.digests

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# pip uses one core, so two share the pinned packages of a new environment, and resolve nothing.
# The project's own installation then adds whatever they could not.
$(VENV)/.pinned: | $(BIN)/python
	$(MAKE) --no-print-directory --jobs 2 install-torch install-others PINS="$(PINS)"
	touch $@

install-torch:
ifdef TORCH_INDEX
	$(PINS) | grep -E '$(TORCH_PINS)' > $(VENV)/torch.txt
	$(PIP) --no-deps --index-url '$(TORCH_INDEX)' --requirement $(VENV)/torch.txt
else ifeq ($(shell uname),Linux)
	$(PINS) | grep -E '$(TORCH_PINS)|$(CUDA_PINS)' > $(VENV)/torch.txt
	-$(PIP) --no-deps --requirement $(VENV)/torch.txt
endif

install-others:
	$(PINS) | grep -Ev '$(TORCH_PINS)|$(CUDA_PINS)' > $(VENV)/others.txt
	-$(PIP) --no-deps --requirement $(VENV)/others.txt

$(VENV)/.installed: pyproject.toml envs/constraints.txt | $(VENV)/.pinned
	$(INSTALL) .
	touch $@

$(VENV)/.installed-%: pyproject.toml envs/constraints.txt | $(VENV)/.pinned
	$(INSTALL) '.[$*]'
	touch $@ $(VENV)/.installed

$(VENV)/.installed-dev: PINS = cat envs/constraints.txt
$(VENV)/.installed-dev: pyproject.toml envs/constraints.txt | $(VENV)/.pinned
	$(INSTALL) '.[dev,encoders,loggers,agents]'
	touch $@ $(VENV)/.installed $(addprefix $(VENV)/.installed-,encoders loggers agents)
