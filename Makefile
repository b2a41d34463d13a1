# Needs only Python 3.14, make, and a python3 to install uv with. Everything goes inside this folder.
PYTHON ?= python3
UV := .tools/bin/uv
BIN := .venv/bin

.PHONY: install demo test test-all lint

$(UV):
	$(PYTHON) -m venv .tools
	.tools/bin/pip install --quiet 'uv>=0.14,<0.15'

install: $(UV)
	$(UV) sync --locked --inexact --extra engine --extra ray

demo: install
	$(BIN)/kvferry demo

test: install
	$(BIN)/pytest

test-all: install
	$(UV) sync --locked --inexact --extra gsm8k
	$(BIN)/pytest -m ''

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
