PYTHON ?= python3
BIN := .venv/bin
# setuptools warns about every editable install, and pip shows that even when quiet.
PIP := PYTHONWARNINGS="ignore:Editable installation" \
  $(BIN)/python -m pip install --quiet --disable-pip-version-check
PYTEST := $(BIN)/python -m pytest --numprocesses auto --maxprocesses 4
# The simulator is built against CUDA 13. CUDA=12 is for a host whose driver or card is older.
CUDA := 13
# nvcc is for PyCUDA's SourceModule.
TOOLKIT_13 := "cuda-toolkit[cublas,nvrtc,cudart,nvcc,crt,cccl]==13.0.*"
TOOLKIT_12 := "cuda-toolkit[cublas,nvrtc,cudart,nvcc,cccl]==12.9.*"
TOOLKIT = $(or $(TOOLKIT_$(CUDA)),$(error CUDA is "$(CUDA)", but can only be 12 or 13))
# What the names of the extras end in: nothing for CUDA 13.
SUFFIX := $(filter-out 13,$(CUDA))
# Some tests compare with PyTorch. It is large, so only CI installs it.
TEST_ENV := .venv/dev-installed $(if $(CI),.venv/torch-installed)

.PHONY: demo test test-env lint test-cpu test-gpusim test-oldest test-newest gpu-env gpu-check \
  gpu-wheelhouse cuda-aware-mpi proto

demo: .venv/runtime-installed
	$(BIN)/caffe-facade demo

test: lint test-cpu test-gpusim

test-env: $(TEST_ENV)

lint: .venv/dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test-cpu: $(TEST_ENV)
	$(PYTEST) -m "not gpu and not simulator"

test-gpusim: $(TEST_ENV)
	@if $(MAKE) --no-print-directory gpu-env && tests/gpusim/run --check; then \
	  set -x; tests/gpusim/run $(PYTEST) -m "gpu or simulator"; \
	else \
	  echo "SKIPPED: all GPU tests, as the simulated GPU cannot be built here (see above)."; \
	  test -z "$$CI"; \
	fi

# The CPU tests, or those in TESTS, on the versions at either end of what setup.cfg admits.
# One test is left out, as only the pinned protoc writes the very bytes that are shipped.
test-oldest test-newest: test-%: build/versions/%/installed
	@xargs < build/versions/$*/versions.txt
	build/versions/$*/venv/bin/python -m pytest -m "not gpu and not simulator" \
	  -o cache_dir=build/versions/$*/pytest $(TESTS) \
	  --deselect tests/test_package.py::test_the_shipped_schema_is_the_one_in_proto

gpu-env: .venv/gpu$(SUFFIX)-installed

# A GPU host may be offline, so nothing is set up: this takes PYTHON, or a .venv that is ready.
READY_VENV = $(and $(filter file,$(origin PYTHON)),$(wildcard .venv/gpu*-installed),$(BIN)/python)
gpu-check:
	$(or $(READY_VENV),$(PYTHON)) -m tests.gpu.check $(strip \
	  $(if $(OUT),--out "$(OUT)") $(if $(STAGE),--stage "$(STAGE)") \
	  $(if $(CONFORMANCE),--conformance "$(CONFORMANCE)") \
	  $(if $(filter-out 0,$(REHEARSAL)),--rehearsal) $(CHECK_FLAGS))

gpu-wheelhouse:
	$(PYTHON) -m tests.gpu.check.wheelhouse --cuda $(CUDA) $(if $(LARGE_WHEELS),--large) $(TOOLKIT)

# The wheel's Open MPI takes no device memory, but conda-forge's does. One test needs that.
cuda-aware-mpi:
	test -d build/$@ || micromamba create --quiet --yes --prefix $(CURDIR)/build/$@ -c conda-forge openmpi=5

proto: .venv/dev-installed
	$(BIN)/python proto/generate.py

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/runtime-installed: setup.cfg | $(BIN)/python
	$(PIP) --editable ".[all]"
	touch $@

.venv/dev-installed: setup.cfg | $(BIN)/python
	$(PIP) --editable ".[all,dev]"
	touch $@ .venv/runtime-installed

# Naming the toolkit keeps a CUDA build of PyTorch from bringing another release of it.
.venv/torch-installed: | .venv/dev-installed
	$(PIP) torch==2.13.0 $(TOOLKIT)
	touch $@

.venv/gpu$(SUFFIX)-installed: setup.cfg | .venv/runtime-installed
	$(if $(filter-out $@,$(wildcard .venv/gpu*-installed)),\
	  $(error .venv has another CUDA release, and cannot hold both. Remove it first))
	$(PIP) --editable ".[cudnn$(SUFFIX),nccl$(SUFFIX)]" $(TOOLKIT) nvidia-cuda-nvdisasm
	$(BIN)/python tests/gpusim/install_pycuda.py
	$(PIP) --editable ".[pycuda$(SUFFIX)]" $(TOOLKIT)
	touch $@

build/versions/%/installed: setup.cfg tests/compatibility/install
	PYTHON=$(PYTHON) tests/compatibility/install $*
	touch $@
