PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(PATH)

.PHONY: setup test test-ci test-all lint demo installs bench

# An editable install is not compiled, and where bytecode is never written every process would compile it again.
setup: .venv/installed
	@$(BIN)/python -m compileall -q src

.venv/installed: pyproject.toml constraints.txt src/samerun.pth
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[train,ocr,paddle,dev]"
	touch $@

test: setup
	$(BIN)/python -m pytest --numprocesses 2 --dist worksteal

test-ci: setup
	$(BIN)/python -m pytest --numprocesses 2 --dist worksteal -m ci

test-all: setup
	$(BIN)/python -m pytest --numprocesses 2 --dist worksteal -m ""

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

demo: setup
	@sh examples/demo.sh

installs:
	$(PYTHON) scripts/check_installs.py

bench: setup
	$(BIN)/python benchmarks/figures.py $(ONLY)
