PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt

.PHONY: run test bench calls check check-js constraints

run: $(VENV)/.base
	@exec $(BIN)/python example/shop/app.py

test: $(VENV)/.dev
	$(BIN)/python -m pytest -n 4 --dist worksteal

bench: $(VENV)/.dev
	$(BIN)/python -m benchmarks $(ARGS)

calls: $(VENV)/.dev
	$(BIN)/python -m benchmarks.calls $(ARGS)

check: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

check-js:
	npx --yes --package typescript@7.1.2 tsc --project tsconfig.json

# Pins the newest releases that pyproject.toml allows, in a scratch environment so that no stray package is listed.
constraints:
	scratch=$$(mktemp -d) && trap 'rm -rf "$$scratch"' EXIT && \
	$(PYTHON) -m venv "$$scratch" && \
	"$$scratch/bin/python" -m pip install --quiet --editable '.[all,dev]' && \
	"$$scratch/bin/python" -m pip freeze --exclude-editable > "$$scratch/pins" && \
	mv "$$scratch/pins" constraints.txt

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "HAL Engine needs Python 3.11 or later. Try: make PYTHON=python3.11")'
	@$(PYTHON) -m venv $(VENV)

$(VENV)/.base: pyproject.toml constraints.txt | $(BIN)/pip
	@echo "Installing HAL Engine in $(VENV). The first time, this takes a minute or two."
	@$(INSTALL) --editable .
	@touch $@

$(VENV)/.dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) --editable '.[all,dev]'
	@touch $@ $(VENV)/.base
