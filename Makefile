# Each target makes the environment that it needs. Choose another with `make test PYTHON=python3.13 VENV=.venv313`.
PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: demo test test-lowest test-windows lint benchmark fuzz clean
.PRECIOUS: $(VENV)/with-%

demo: $(VENV)/installed
	$(BIN)/litejit benchmark mobilenet_v2_qs8 --verify

# The workers already use every core, so NumPy's own threads would only get in their way. Many tests start
# a Python, which without cached bytecode would compile all of litejit anew.
PYTEST = OPENBLAS_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= $(BIN)/python -m pytest -q -n auto --dist worksteal $(PYTEST_FLAGS)

test: $(VENV)/with-test
	$(PYTEST)

# On the oldest release of each dependency that pyproject.toml allows. It needs Python 3.11.
test-lowest: VENV = .venv-lowest
test-lowest:
	$(PYTHON) -m venv --clear $(VENV)
	$(BIN)/python -m pip install --quiet --disable-pip-version-check uv
	$(BIN)/uv pip install --quiet --python $(VENV) --resolution lowest-direct --requirements pyproject.toml
	$(BIN)/uv pip freeze --quiet --python $(VENV) > $(VENV)/lowest.txt
	$(BIN)/uv pip install --quiet --python $(VENV) --constraints $(VENV)/lowest.txt --editable '.[test]'
	$(PYTEST)

# A quick subset on Windows' Python, under Wine. The tool lists the programs that it needs.
test-windows: $(VENV)/with-test
	$(BIN)/python -m pip install --quiet --disable-pip-version-check uv
	$(BIN)/python tools/windows.py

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
	rm -rf $(VENV) .venv-lowest build dist

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable .
	@touch $@

$(VENV)/with-%: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable '.[$*]'
	@touch $@
