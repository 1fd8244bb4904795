PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Each worker keeps its own pools of ranks, so more than two cost more memory than they save time.
PARALLEL ?= -n 2 --dist loadfile -p no:benchmark

# The ends of what gradkit supports. A GPU build of torch brings its own Triton.
OLDEST_PYTHON ?= python3.10
TORCH_oldest := 2.11.0
TORCH_newest := $(shell sed -n 's/^torch==//p' requirements-newest.txt)
TORCH ?= $(TORCH_newest)

.PHONY: train test test-slow bytecode test-cuda lint benchmark test-long test-libraries test-versions test-installs test-hosts gpu-check

train: $(VENV)/.product
	$(BIN)/gradkit train $(ARGS)

test: bytecode
	$(BIN)/pytest $(PARALLEL) -m "not slow" $(ARGS)

test-slow: bytecode
	$(BIN)/pytest $(PARALLEL) -m slow $(ARGS)

# Hundreds of processes import the source, and some environments let none of them keep its bytecode.
bytecode: $(VENV)/.development
	$(BIN)/python -m compileall -q kernels/src packages/*/src tools/src testing gpu_checks

# PyPI's CUDA build of torch, on the stand-ins of testing/cuda/. The huge tensors and the table of kernels are
# left to a real GPU, since here the reference would only be compared with itself.
CUDA_TESTS := cuda_tests kernels/tests/test_triton_gpu.py packages/clip/tests/test_clip_devices.py \
	packages/step/tests/engine/test_step_costs.py packages/step/tests/checkpoint/test_async.py
test-cuda: $(VENV)/.development
	$(BIN)/python -m testing.cuda $(TORCH) -m pytest $(PARALLEL) -m "gpu or stand_ins" $(CUDA_TESTS) \
		--deselect kernels/tests/test_triton_gpu.py::test_past_two_to_the_31_elements $(ARGS)

lint: $(VENV)/.development
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python tools/scripts/api_reference.py --check

benchmark: $(VENV)/.development
	$(BIN)/pytest benchmarks $(ARGS)

test-long: $(VENV)/.development
	GRADKIT_LONG=1 $(BIN)/pytest $(ARGS)

# In a folder of their own, since transformers imports some of them wherever it finds them.
test-libraries: $(VENV)/.development $(VENV)/libraries/.installed
	PYTHONPATH=$(abspath $(VENV)/libraries) $(BIN)/pytest library_tests $(ARGS)

$(VENV)/libraries/.installed: library_tests/requirements.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-deps --upgrade --target $(@D) -r $<
	touch $@

test-versions: test-oldest test-newest
	$(MAKE) test-cuda TORCH=$(TORCH_oldest)

test-oldest test-newest: test-%: .venv-%/.development
	.venv-$*/bin/pytest $(PARALLEL) $(ARGS)

test-installs: $(VENV)/.development
	$(BIN)/python tools/scripts/check_installs.py

test-hosts: $(VENV)/.development
	$(BIN)/python tools/scripts/two_hosts.py

# It installs nothing, since GPU machines come with a torch of their own.
gpu-check:
	$(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON)) tools/scripts/gpu_check.py $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.product: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet $$(grep '^torch==' requirements-dev.txt) -e .
	touch $@

$(VENV)/.development: pyproject.toml requirements-dev.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet -r requirements-dev.txt
	touch $@

.venv-oldest/.development .venv-newest/.development: .venv-%/.development: pyproject.toml requirements-newest.txt
	$(if $(filter oldest,$*),$(OLDEST_PYTHON),$(PYTHON)) -m venv .venv-$*
	.venv-$*/bin/python -m pip install --quiet torch==$(TORCH_$*) pytest pytest-xdist hypothesis griffe -e '.[hf,lightning,plot]'
	touch $@
