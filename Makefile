PYTHON ?= python3
VENV ?= .venv
JOBS ?= 2
BIN := $(VENV)/bin

# The newest CUDA that the driver and the cards support, 12 or 13; empty without a card.
CUDA := $(shell $(PYTHON) -I bngraph/backends/cuda/driver.py 2>/dev/null)

# gpu-check installs nothing. It takes the project's environment if that has the test tools.
CHECK_PYTHON ?= $(if $(wildcard $(BIN)/pytest),$(BIN)/python,$(PYTHON))
SANITIZER ?= compute-sanitizer

.PHONY: run test test-full lint gpu-check clean

run: $(VENV)/.for-run
	$(BIN)/bngraph run batch_norm --shape 32,64,28,28

test: $(VENV)/.for-test
	$(BIN)/python -m pytest -n $(JOBS) $(PYTEST_ARGS)

test-full: $(VENV)/.for-test
	$(BIN)/python -m pytest -n $(JOBS) --full $(PYTEST_ARGS)

lint: $(VENV)/.for-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict
	$(BIN)/lint-imports --no-logo

gpu-check:
	@$(CHECK_PYTHON) -m tests.backends.cuda.require_card $(SANITIZER)
	OMP_NUM_THREADS=1 XLA_PYTHON_CLIENT_PREALLOCATE=false \
	  $(CHECK_PYTHON) -m pytest -q -n auto --maxprocesses 12 -m gpu
	for tool in memcheck racecheck synccheck; do \
	  $(SANITIZER) --tool $$tool --error-exitcode 1 --report-api-errors no \
	    $(CHECK_PYTHON) -m tests.backends.cuda.every_skeleton || exit 1; \
	done
	$(CHECK_PYTHON) -m bngraph bench --quick

clean:
	rm -rf build dist bngraph.egg-info .mypy_cache .pytest_cache .ruff_cache

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
	  { echo "bngraph needs Python 3.11 or newer: try make PYTHON=python3.12" >&2; exit 2; }
	$(PYTHON) -m venv $(VENV)

$(VENV)/.for-run: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.$(if $(CUDA),[cuda$(CUDA)])'
	touch $@

# CuPy is in no test extra, because its two builds exclude each other. Without a card the tests
# still check the launcher's calls against it.
$(VENV)/.for-test: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[test]' \
	  'cupy-cuda$(or $(CUDA),13)x>=14; sys_platform != "darwin"'
	touch $@
