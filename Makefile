PYTHON ?= python3
DEVICE ?= cuda
BIN := .venv/bin

.PHONY: install demo test test-slow gpu-check lint

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -c constraints.txt -e .
	touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/pip install -c constraints.txt -e ".[dev]"
	touch $@

demo: .venv/installed
	$(BIN)/python train.py
	$(BIN)/python sample.py --out_dir=out/default --start="def " --num_samples=3 --max_new_tokens=150

test: .venv/installed-dev
	$(BIN)/python -m pytest -n 2

test-slow: .venv/installed-dev
	$(BIN)/pip install -c constraints.txt -e ".[slow]"
	$(BIN)/python -m pytest -n 2 -m slow

# Installs nothing, so that it needs no network: it uses .venv if there is one, which needs `pip install -e ".[dev]"`.
gpu-check: READY := $(firstword $(wildcard $(BIN)/python) $(PYTHON))
gpu-check:
	$(READY) -m tools.bench --check --device=$(DEVICE)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
