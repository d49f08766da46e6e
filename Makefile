PYTHON ?= python3
VENV ?= .venv
RAY_VENV ?= .venv-ray
# Where test-windows and test-arm keep the Pythons that they fetch.
PLATFORMS ?= .venv-platforms
# cuda12 or cuda13, to match the driver: `make run CUDA=cuda13`
CUDA ?=

BIN := $(VENV)/bin
GPU_EXTRA := $(or $(CUDA),cuda13)
GPU := $(if $(CUDA),$(VENV)/.extra-$(CUDA))
# A network with nothing but loopback, for Ray and Dask. Every process in it ends with the command.
ISOLATED := unshare --map-root-user --net --pid --fork --kill-child --mount-proc \
	sh -c 'PATH="$$PATH:/usr/sbin:/sbin" ip link set lo up && "$$@"' -
# Holds opserve to AVX2, and each peer that has a setting for it. OpenCV has IPP inside, and PyTorch oneDNN and MKL.
ON_AVX2 := OPSERVE_CPU_TARGET=x86-64-v3 OPENCV_CPU_DISABLE=AVX512F,AVX512-SKX,AVX512-CLX OPENCV_IPP=avx2 \
	ATEN_CPU_CAPABILITY=avx2 ONEDNN_MAX_CPU_ISA=AVX2 MKL_ENABLE_INSTRUCTIONS=AVX2 \
	NPY_DISABLE_CPU_FEATURES=X86_V4,AVX512_ICL,AVX512_SPR
KERNEL_TABLES := bench-cpu bench-images bench-windows bench-filters bench-orders bench-signals bench-chooser bench-jobs

.PHONY: run test parity lint test-gpu test-browser test-openapi test-cluster test-image test-ray test-install test-windows test-arm
.PHONY: bench bench-load bench-gpu bench-ray $(KERNEL_TABLES)

run: $(VENV)/.installed $(GPU)
	$(BIN)/opserve serve $(ARGS)

test: $(VENV)/.group-test $(GPU)
	$(BIN)/pytest -n auto --dist worksteal -m "not parity and not browser and not openapi and not ray and not cluster and not install and not image" $(ARGS)

parity: $(VENV)/.group-test $(VENV)/.group-parity
	HYPOTHESIS_PROFILE=$${HYPOTHESIS_PROFILE:-full} $(BIN)/pytest -m parity tests/parity tests/test_docs.py $(ARGS)

lint: $(VENV)/.group-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

test-gpu: $(VENV)/.group-test $(VENV)/.extra-$(GPU_EXTRA)
	OPSERVE_REQUIRE_GPU=1 $(BIN)/pytest -m gpu $(ARGS)

test-browser: $(VENV)/.group-test $(VENV)/.group-browser
	$(BIN)/pytest -m browser tests/service/explorer $(ARGS)

test-openapi: $(VENV)/.group-test
	$(BIN)/pytest -m openapi tests/service/generated_client $(ARGS)

test-install: $(VENV)/.group-test
	$(BIN)/pytest -m install tests/test_install.py $(ARGS)

test-image: $(VENV)/.group-test
	$(BIN)/pytest -m image tests/deploy/test_image.py $(ARGS)

test-windows test-arm: test-%: $(VENV)/.installed
	tests/platforms/run $* $(PLATFORMS) $(BIN)/python $(ARGS)

test-cluster: $(VENV)/.group-test
	$(ISOLATED) $(BIN)/pytest -m cluster tests/client/test_dask_cluster.py $(ARGS)

test-ray: $(RAY_VENV)/.installed-ray
	$(ISOLATED) $(RAY_VENV)/bin/pytest -m ray tests/service/ray $(ARGS)

bench-ray: $(RAY_VENV)/.installed-ray
	$(ISOLATED) $(RAY_VENV)/bin/python -m benchmarks.ray_overhead $(ARGS)

# A processor with AVX-512 runs each table again as one without it would.
$(KERNEL_TABLES): bench-%: $(VENV)/.group-parity $(VENV)/.group-bench
	$(BIN)/python -m benchmarks.$* $(ARGS)
	if grep -qs avx512bw /proc/cpuinfo; then $(ON_AVX2) $(BIN)/python -m benchmarks.$* $(ARGS); fi

bench: $(KERNEL_TABLES)
	$(BIN)/python -m benchmarks.networks
	$(BIN)/python -m benchmarks.service
	$(BIN)/python -m benchmarks.starts
	$(BIN)/python -m benchmarks.compiles
	$(BIN)/python -m benchmarks.volumes
	$(BIN)/python -m benchmarks.pyramids
	$(BIN)/python -m benchmarks.files

bench-load: $(VENV)/.group-test
	$(BIN)/python -m harness.stalls
	$(BIN)/python -m harness.expensive_requests
	$(BIN)/python -m benchmarks.flood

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

$(RAY_VENV)/.installed-ray: pyproject.toml
	$(PYTHON) -m venv $(RAY_VENV)
	$(RAY_VENV)/bin/pip install --quiet --editable ".[ray]" hypothesis psutil pytest
	touch $@
