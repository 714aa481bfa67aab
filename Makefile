PYTHON ?= python3
VENV ?= .venv
WHEELS ?= .whl
BIN := $(VENV)/bin
BUILD_INPUTS := pyproject.toml setup.py $(wildcard oarlock/kernels/shm/native/* oarlock/kernels/fused/*.[ch])

.PHONY: demo test test-all lint soak bench gpu-check clean

demo: $(VENV)/has-examples
	$(BIN)/oarlock launch -n 2 --device cpu examples/digits.py

test: $(VENV)/has-test
	$(BIN)/pytest -m "not peers and not heavy"

test-all: $(VENV)/has-test $(VENV)/has-peers
	$(BIN)/pytest

lint: $(VENV)/has-lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

soak: $(VENV)/has-test
	$(BIN)/python tests/soak.py $(if $(FAULTS),--faults $(FAULTS)) $(if $(SEED),--seed $(SEED))

bench:
	$(PYTHON) -m benchmarks $(ONLY)

# With the Python that has CuPy, and no network.
gpu-check:
	$(if $(wildcard $(WHEELS)/*.whl),$(PYTHON) -m pip install --quiet --no-index --no-deps \
		--upgrade --target build/wheels $(WHEELS)/*.whl)
	$(PYTHON) setup.py --quiet build_ext --inplace
	PYTHONPATH="$(CURDIR):$(CURDIR)/build/wheels" $(PYTHON) tests/gpu_check.py

clean:
	rm -rf $(VENV) .venv-bench build dist *.egg-info oarlock/kernels/*/*.so

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

# One stamp for each extra of pyproject.toml that is installed.
$(VENV)/has-%: $(BUILD_INPUTS) | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".[$*]"
	touch $@
