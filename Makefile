# Every target sets up .venv first. PYTHON picks the interpreter, and EXTRAS=cuda adds GPU support.
PYTHON ?= python3
VENV ?= .venv
EXTRAS ?= gymnasium
BIN = $(VENV)/bin

.PHONY: tour test lint benchmark
.PRECIOUS: $(VENV)/installed-%

tour: $(VENV)/installed-$(EXTRAS)
	$(BIN)/telicjax run tour $(ARGS)

test: $(VENV)/installed-$(EXTRAS),test
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 8 --dist worksteal $(ARGS)

lint: $(VENV)/installed-$(EXTRAS),lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright --pythonpath $(BIN)/python

benchmark: $(VENV)/installed-$(EXTRAS),benchmark
	$(BIN)/python -m pip install --quiet --no-deps mdpax  # its requirements would pull in CUDA
	$(BIN)/python -m experiments.benchmarks $(ARGS)

$(VENV)/installed-%: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
