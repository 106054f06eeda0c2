# Each target does its own set-up, and needs only make and Python 3.11 or newer.
PYTHON ?= python3
BIN := .venv/bin

# A strict editable install is a tree of links under build/. That is how mypy and import-linter see
# four folders as one package, and why a new source file needs a new install.
INSTALL := $(BIN)/pip install --quiet --config-settings editable_mode=strict --editable
SOURCES := find actors journal mailbox plugins -name __pycache__ -prune -o -type f -print | sort

.PHONY: demo test test-quick test-deep test-mutation lint bench bench-wide bench-scale bench-peers ALWAYS

demo: build/installed
	@$(BIN)/perdure demo

test: build/installed-dev
	$(BIN)/pytest --numprocesses auto --dist worksteal

# What differs most between Pythons and between versions of the dependencies. It needs no server.
QUICK := engine journal mistakes entities behaviour schedules embedding inspector/test_pages.py
test-quick: build/installed-dev
	$(BIN)/pytest --numprocesses auto --dist worksteal -k 'not postgres' $(QUICK:%=tests/%)

test-deep: build/installed-dev
	$(BIN)/pytest --numprocesses auto --dist worksteal -m deep --timeout 900

test-mutation: build/installed-dev
	$(BIN)/python tests/mutation/planted.py
	$(BIN)/python tests/mutation/run.py

lint: build/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo

bench: build/installed-dev
	$(BIN)/python benchmarks/mailbox_throughput.py

bench-wide: build/installed-dev
	$(BIN)/python benchmarks/wide.py

bench-scale: build/installed-dev
	$(BIN)/python benchmarks/scale.py

bench-peers:
	bash benchmarks/peers/run.sh

# -I keeps this folder off sys.path, where mailbox/ would hide the standard library's module.
$(BIN)/pip:
	@$(PYTHON) -I -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "perdure needs Python 3.11 or newer. Name one: make PYTHON=python3.12" >&2; exit 1; }
	$(PYTHON) -I -m venv .venv

build/sources: ALWAYS
	@mkdir -p build
	@$(SOURCES) | cmp -s - $@ || $(SOURCES) > $@

build/installed: $(BIN)/pip pyproject.toml build/sources
	$(INSTALL) .
	@touch $@

build/installed-dev: $(BIN)/pip pyproject.toml build/sources
	$(INSTALL) '.[dev]'
	@touch $@ build/installed
