PYTHON ?= python3
VENV ?= .venv
# cuda12 or cuda13, to match the driver: `make run CUDA=cuda13`
CUDA ?=

BIN := $(VENV)/bin
GPU_EXTRA := $(or $(CUDA),cuda13)
GPU := $(if $(CUDA),$(VENV)/.extra-$(CUDA))

.PHONY: run test parity lint test-gpu test-browser test-ray test-install bench bench-gpu

run: $(VENV)/.installed $(GPU)
	$(BIN)/opserve serve $(ARGS)

test: $(VENV)/.group-test
	$(BIN)/pytest -m "not parity and not browser and not ray and not install" $(ARGS)

parity: $(VENV)/.group-test $(VENV)/.group-parity
	$(BIN)/pytest -m parity tests/parity $(ARGS)

lint: $(VENV)/.group-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test-gpu: $(VENV)/.group-test $(VENV)/.extra-$(GPU_EXTRA)
	OPSERVE_REQUIRE_GPU=1 $(BIN)/pytest -m gpu $(ARGS)

test-browser: $(VENV)/.group-test $(VENV)/.group-browser
	$(BIN)/pytest -m browser $(ARGS)

test-install: $(VENV)/.group-test
	$(BIN)/pytest -m install $(ARGS)

bench: $(VENV)/.group-parity $(VENV)/.group-bench
	$(BIN)/python -m benchmarks.cpu
	$(BIN)/python -m benchmarks.service

bench-gpu: $(VENV)/.group-parity $(VENV)/.extra-$(GPU_EXTRA)
	$(BIN)/python -m benchmarks.gpu $(ARGS)

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet "pip>=25.1"
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.group-%: $(VENV)/.installed
	$(BIN)/pip install --quiet --group $*
	touch $@

$(VENV)/.extra-%: $(VENV)/.installed
	$(BIN)/pip install --quiet --editable ".[$*]"
	touch $@
