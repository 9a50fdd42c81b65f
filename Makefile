# Everything goes into .venv, and each step is skipped once it is done.
PYTHON ?= python3
TORCH := torch==2.13.0
BIN := .venv/bin
export PATH := $(CURDIR)/$(BIN):$(PATH)
export AWS_EC2_METADATA_DISABLED := true
export HF_HUB_DISABLE_TELEMETRY := 1
export PIP_DISABLE_PIP_VERSION_CHECK := 1

.PHONY: demo test lint

demo: .venv/.horovod
	$(BIN)/python examples/demo.py

test: .venv/.dev .venv/.horovod
	$(BIN)/pytest --numprocesses 3 --dist worksteal $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.plugin: pyproject.toml | $(BIN)/python
	@echo "==> Installing $(TORCH), flytekit and the plugin (about a minute)"
	$(BIN)/pip install $(TORCH)
	$(BIN)/pip install --editable '.[horovod]' $(TORCH)
	@touch $@

.venv/.horovod: .venv/.plugin
	@echo "==> Installing Horovod (a few minutes, the first time on a machine)"
	$(BIN)/flyte-multigpu install-horovod
	@touch $@

.venv/.dev: .venv/.plugin
	@echo "==> Installing what the tests and examples need (about two minutes)"
	$(BIN)/pip install --editable '.[horovod,examples,dev]' $(TORCH)
	@touch $@
