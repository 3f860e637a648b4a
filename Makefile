PYTHON_VERSION := $(shell cat .python-version)
PYTHON ?= python$(PYTHON_VERSION)
BIN := .venv/bin

.PHONY: install study test test-slow lint benchmark pins

install: .venv/installed

.venv/installed: requirements.txt pyproject.toml .python-version
	@$(PYTHON) --version 2> /dev/null | grep -qF "Python $(PYTHON_VERSION)." || { \
	  echo "rlsweep needs Python $(PYTHON_VERSION), the newest that Ray supports: install it with" \
	    "'uv python install $(PYTHON_VERSION)' or from python.org, or set PYTHON to its path." >&2; \
	  exit 1; }
	@$(BIN)/python --version 2> /dev/null | grep -qF "Python $(PYTHON_VERSION)." || \
	  $(PYTHON) -m venv --clear .venv
	$(BIN)/pip install --quiet --requirement requirements.txt --editable .
	touch $@

.venv/dev-installed: .venv/installed
	$(BIN)/pip install --quiet --requirement requirements.txt --editable '.[dev]'
	touch $@

study: install
	$(BIN)/rlsweep run collision

# Without cached bytecode, each of the tests' subprocesses would compile the package again.
test test-slow: export PYTHONDONTWRITEBYTECODE :=

test: .venv/dev-installed
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile

test-slow: .venv/dev-installed
	$(BIN)/pytest -m slow

lint: .venv/dev-installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# `make benchmark ONLY="td studies"` runs some of them.
benchmark: install
	$(BIN)/pip install --quiet --requirement requirements.txt --editable '.[benchmark]'
	$(BIN)/python -m benchmarks $(ONLY)

# Checks that every pin, and all that it needs, has a wheel for each supported platform.
pins: .venv/dev-installed
	for platform in x86_64-manylinux_2_28 aarch64-manylinux_2_28 aarch64-apple-darwin; do \
	  MACOSX_DEPLOYMENT_TARGET=14.0 $(BIN)/uv pip compile --quiet --only-binary :all: \
	    --python-version $(PYTHON_VERSION) --python-platform $$platform requirements.txt > /dev/null \
	    || exit 1; \
	done
