PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
# Where Python may write no bytecode, each of the tests' hundreds of processes would compile the package again.
COMPILE := $(BIN)/python -m compileall -q rolleval testkit

.PHONY: demo quick test lint install

demo: .venv/.installed
	$(BIN)/rolleval run --model HuggingFaceTB/SmolLM2-135M --datasets sample_arxivrollbench --method text

quick: .venv/.installed-quick
	$(COMPILE)
	$(BIN)/python -m pytest --quick --quiet --numprocesses 2 --dist worksteal

test: .venv/.installed-dev .venv/.model
	$(COMPILE)
	$(BIN)/python -m pytest --numprocesses 2 --dist worksteal

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: .venv/.installed-dev

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "rolleval needs Python 3.11 or newer: make PYTHON=...")'
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing into .venv. The first time takes a few minutes, mostly for PyTorch."
	$(INSTALL) --upgrade 'pip>=25.1'
	$(INSTALL) --editable '.[cpu]'
	@touch $@

.venv/.installed-quick: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --upgrade 'pip>=25.1'
	$(INSTALL) --editable . --group quick
	@touch $@

.venv/.installed-dev: .venv/.installed
	$(INSTALL) --editable '.[ray,kubernetes,mlflow,tensorboard,wandb]' --group dev
	@touch $@

# The tests themselves talk to loopback only.
.venv/.model: testkit/model.py | .venv/.installed
	HF_HUB_DISABLE_TELEMETRY=1 $(BIN)/python -m testkit.model
	@touch $@
