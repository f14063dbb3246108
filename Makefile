# Every target sets up what it needs in $(VENV), and nothing outside it.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
TEST_EXTRAS := tables,plot,cluster,test

# Modules compile when first imported, which spares compiling the many that never are.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow lint notebooks bench clean

demo: $(VENV)/.demo
	$(BIN)/python examples/wages.py

# Two workers with one BLAS thread each: the tests are many and small.
test: $(VENV)/.test
	OPENBLAS_NUM_THREADS=1 $(BIN)/python -m pytest -q -n 2 --dist worksteal -m "not slow" $(ARGS)

test-slow: $(VENV)/.test
	OPENBLAS_NUM_THREADS=1 $(BIN)/python -m pytest -q -n 2 --dist worksteal -m slow $(ARGS)

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

notebooks: $(VENV)/.notebooks
	$(BIN)/python tools/run_notebooks.py $(ARGS)

# Some machines pin OpenBLAS to an old kernel, which would slow rivals and probkit unevenly.
bench: $(VENV)/.bench $(VENV)/nutpie/.ready
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE PROBKIT_NUTPIE_PYTHON=$(abspath $(VENV))/nutpie/bin/python \
		$(BIN)/python -m benchmarks $(SUITES)

# nutpie needs Numba, which pins another llvmlite, so it has an environment of its own.
$(VENV)/nutpie/.ready: | $(BIN)/python
	$(PYTHON) -m venv $(VENV)/nutpie
	$(VENV)/nutpie/bin/python -m pip install --quiet pymc nutpie numba
	touch $@

clean:
	rm -rf $(VENV) .mypy_cache .ruff_cache .pytest_cache .hypothesis .import_linter_cache

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo: EXTRAS := tables,demo
$(VENV)/.test: EXTRAS := $(TEST_EXTRAS)
$(VENV)/.lint: EXTRAS := $(TEST_EXTRAS),lint
$(VENV)/.notebooks: EXTRAS := $(TEST_EXTRAS),notebooks
$(VENV)/.bench: EXTRAS := $(TEST_EXTRAS),bench
$(addprefix $(VENV)/.,demo test lint notebooks): LAZILY := --no-compile
$(addprefix $(VENV)/.,demo test lint notebooks bench): pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet $(LAZILY) --editable ".[$(EXTRAS)]"
	touch $@
