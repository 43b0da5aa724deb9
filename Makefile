# Every target sets up .venv first. PYTHON picks the interpreter, and EXTRAS=cuda adds GPU support.
VERSION := $(shell cat .python-version)
PYTHON ?= python$(VERSION)
VENV ?= .venv
EXTRAS ?= gymnasium
BIN = $(VENV)/bin
PYTEST = $(BIN)/python -m pytest --numprocesses auto --maxprocesses 8 --dist worksteal
NONE_SELECTED = 5
IS_RIGHT_VERSION = -c 'import sys; sys.exit("%d.%d" % sys.version_info[:2] != "$(VERSION)")' 2>/dev/null

.PHONY: tour test lint docs figures benchmark
.PRECIOUS: $(VENV)/installed-%

tour: $(VENV)/installed-$(EXTRAS)
	$(BIN)/telicjax run tour $(ARGS)

# The tests on awkward inputs run as users run the code, with XLA's optimizations on. ARGS=--long runs more.
test: $(VENV)/installed-$(EXTRAS),test
	$(PYTEST) -m "not awkward" $(ARGS) || test $$? = $(NONE_SELECTED)
	XLA_FLAGS= $(PYTEST) -m awkward $(ARGS) || test $$? = $(NONE_SELECTED)

lint: $(VENV)/installed-$(EXTRAS),lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright --pythonpath $(BIN)/python

# --strict fails on broken links, but only prints the warnings about docstrings, so any other line fails too.
docs: $(VENV)/installed-$(EXTRAS),docs
	$(BIN)/zensical build --strict --clean 2>$(VENV)/docs.log || echo "zensical failed" >>$(VENV)/docs.log
	@! grep -Ev '^No issues found$$' $(VENV)/docs.log >&2

figures: $(VENV)/installed-$(EXTRAS),test
	REDRAW_FIGURES=1 $(PYTEST) tests/test_docs.py --long -k tutorial

benchmark: $(VENV)/installed-$(EXTRAS),benchmark
	$(BIN)/python -m pip install --quiet --no-deps mdpax  # its requirements would pull in CUDA
	$(BIN)/python -m experiments.benchmarks $(ARGS)

$(VENV)/installed-%: pyproject.toml | $(VENV)/python-$(VERSION)
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	@touch $@

$(VENV)/python-$(VERSION):
	@$(BIN)/python $(IS_RIGHT_VERSION) || $(PYTHON) $(IS_RIGHT_VERSION) || { \
		echo "telicjax needs Python $(VERSION): get it with 'uv python install $(VERSION)' or from python.org, or pass PYTHON=/its/path." >&2; exit 1; }
	@test ! -e $(BIN)/python || $(BIN)/python $(IS_RIGHT_VERSION) || { \
		echo "$(VENV) was made with another Python than $(VERSION): delete it, or pass VENV=another/folder." >&2; exit 1; }
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	@touch $@
