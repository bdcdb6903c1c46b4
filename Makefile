PYTHON ?= python3
VENV ?= .venv
MICROMAMBA ?= micromamba
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable
APT := $(if $(filter 0,$(shell id -u)),,sudo) apt-get

.PHONY: demo setup test quick lint bench demo-model browser postgres

demo: $(VENV)/.product
	$(BIN)/cig-audit run examples/demo.toml

setup: $(VENV)/.dev browser postgres

test: setup
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal

quick: $(VENV)/.dev
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal \
		tests/certify tests/attacks tests/cig_audit/pipeline tests/cig_audit/gate

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.dev $(VENV)/.bench
	$(BIN)/pytest benchmarks --benchmark-columns=min,rounds $(ONLY:%=-k %)

# Needs Fashion-MNIST's idx files: Debian's dataset-fashion-mnist.
demo-model: $(VENV)/.product
	$(BIN)/python -m recipes.demo

# The report's tests drive the system's Chromium: the one on PATH, or the one that CHROMIUM names. Poppler reads
# what it prints.
browser:
	@[ -n "$$CHROMIUM" ] || [ -n "$$(command -v chromium || command -v chromium-browser || command -v google-chrome)" ] \
		|| { $(APT) update -qq && $(APT) install -y -qq chromium; }
	@command -v pdftotext >/dev/null || { $(APT) update -qq && $(APT) install -y -qq poppler-utils; }

# The pgvector tests start a PostgreSQL of their own. CIG_AUDIT_POSTGRES may name another installation's prefix.
postgres: $(if $(CIG_AUDIT_POSTGRES),,.postgres/bin/postgres)

.postgres/bin/postgres:
	@command -v $(MICROMAMBA) >/dev/null || { echo "The tests need micromamba, to install PostgreSQL and pgvector"; exit 1; }
	$(MICROMAMBA) create --yes --quiet --prefix $(CURDIR)/.postgres --override-channels --channel conda-forge \
		postgresql=18 pgvector=0.8

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.product: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) . && touch $@

$(VENV)/.dev $(VENV)/.bench: $(VENV)/.%: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) ".[$*]" && touch $@
