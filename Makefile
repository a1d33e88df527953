PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed

# PROFILE=paper|cpu|demo chooses the profile; ARGS passes any other settings.
SETTINGS := $(if $(PROFILE),profile=$(PROFILE)) $(ARGS)

# Two processes keep the cores busier than one does. A launcher in ARGS takes their place.
ifeq ($(PROFILE)$(findstring hydra,$(ARGS)),cpu)
WORKERS := hydra/launcher=joblib hydra.launcher.n_jobs=2
endif

.PHONY: demo reproduce figures status test lint bench coverage gpu install

demo: $(INSTALLED)
	$(BIN)/gradbound-reproduce profile=demo $(ARGS)

reproduce: $(INSTALLED)
	$(BIN)/gradbound-reproduce $(WORKERS) $(SETTINGS)

figures: $(INSTALLED)
	$(BIN)/gradbound-report $(SETTINGS)

status: $(INSTALLED)
	$(BIN)/gradbound-status $(SETTINGS)

test: $(INSTALLED)
	$(BIN)/python -m pytest $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(INSTALLED)
	$(BIN)/python scripts/bench.py $(ARGS)

coverage: $(INSTALLED)
	$(BIN)/python scripts/coverage_experiment.py $(ARGS)

# Everything that needs CUDA: its tests, the benchmark, and the full protocol.
gpu: $(INSTALLED)
	$(BIN)/python -m pytest tests/test_cuda.py
	$(BIN)/python scripts/bench.py --device cuda
	$(BIN)/gradbound-reproduce profile=paper device=cuda $(ARGS)

install: $(INSTALLED)

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@
