# Every target sets up .venv if it is missing or out of date. PYTHON picks the interpreter, which must be 3.11 or later.
PYTHON ?= python3
VENV ?= .venv
PYTEST_ARGS ?= -n auto --maxprocesses 8 --dist worksteal

BIN := $(VENV)/bin
READY := $(VENV)/.ready

# test-all also compiles the Hopper kernels with the supported Tritons that are not the environment's own.
ifeq ($(shell uname -s),Linux)
TRITONS_READY := $(foreach release,3.6.0 3.8.0 3.9.0,$(VENV)/tritons/$(release)/.ready)
endif

.PHONY: demo venv test test-all tritons lint format

demo: $(READY)
	$(BIN)/python examples/demo.py

venv: $(READY)

test: $(READY)
	$(BIN)/python -m pytest -m 'not long' $(PYTEST_ARGS)

test-all: $(READY)
	@$(MAKE) --no-print-directory --jobs 3 tritons
	OTHER_TRITONS=$(VENV)/tritons $(BIN)/python -m pytest $(PYTEST_ARGS)

tritons: $(TRITONS_READY)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

format: $(READY)
	$(BIN)/ruff check --select I --fix .
	$(BIN)/ruff format .

$(READY): pyproject.toml requirements-dev.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "layoutc needs Python 3.11+: try make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --disable-pip-version-check -r requirements-dev.txt -e '.[dev]'
	touch $@

$(VENV)/tritons/%/.ready: | $(READY)
	rm -rf $(@D)
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --no-deps --target $(@D) triton==$*
	touch $@
