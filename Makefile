# Each target makes the environment that it needs. Choose another with `make test PYTHON=python3.13 VENV=.venv313`.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint benchmark fuzz clean
.PRECIOUS: $(VENV)/with-%

demo: $(VENV)/installed
	$(BIN)/litejit benchmark mobilenet_v2_qs8 --verify

# The workers already use every core, so NumPy's own threads would only get in their way.
test: $(VENV)/with-test
	OPENBLAS_NUM_THREADS=1 $(BIN)/python -m pytest -q -n auto --dist worksteal $(PYTEST_FLAGS)

# mypy's verdict depends on NumPy's version, which the tests' requirements settle.
lint: $(VENV)/with-test $(VENV)/with-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: $(VENV)/with-benchmark
	$(BIN)/python tools/compare_peers.py

fuzz: $(VENV)/with-fuzz
	$(BIN)/python tools/fuzz.py

clean:
	rm -rf $(VENV) build dist

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable .
	@touch $@

$(VENV)/with-%: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable '.[$*]'
	@touch $@
