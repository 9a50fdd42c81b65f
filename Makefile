# Everything goes into .venv, and each step is skipped once it is done.
PYTHON ?= python3
TORCH := torch==2.13.0
BIN := .venv/bin
TOOLS := .venv/platform-tools
STORE_TOOLS := .venv/store-tools
UV := .venv/uv/bin/uv
export PATH := $(CURDIR)/$(BIN):$(PATH)
export AWS_EC2_METADATA_DISABLED := true
export HF_HUB_DISABLE_TELEMETRY := 1
export PIP_DISABLE_PIP_VERSION_CHECK := 1

# A step's output is shown only if it fails.
QUIETLY := sh -c 'output=$$("$$@" 2>&1) || { status=$$?; printf "%s\n" "$$output" "Failed: $$*" >&2; exit $$status; }' --

.PHONY: demo test test-slow test-all test-platform test-stores test-versions test-gpu test-horovod-nccl lint bench model bytecode

demo: .venv/.horovod bytecode
	@echo "==> Training with Horovod on a dev-cluster of two pods"
	@$(BIN)/python examples/demo.py

test: .venv/.dev .venv/.horovod model bytecode
	$(BIN)/pytest --numprocesses 3 --dist worksteal $(ARGS)

test-slow: override ARGS += --slow
test-slow: test

test-all: override ARGS += --exhaustive
test-all: test

# Against a real kube-apiserver and MinIO on loopback, and through the images' install steps.
test-platform: $(TOOLS)/.installed .venv/.dev .venv/.horovod bytecode
	PLATFORM_TOOLS=$(CURDIR)/$(TOOLS)/bin $(BIN)/pytest --numprocesses 2 --dist loadfile tests/platform/real $(ARGS)

# The blob store's contract, on every emulator. `make test` runs it on a folder and on moto.
test-stores: $(TOOLS)/.installed $(STORE_TOOLS)/.azurite $(STORE_TOOLS)/.gcs .venv/.dev bytecode
	PLATFORM_TOOLS=$(CURDIR)/$(TOOLS)/bin STORE_TOOLS=$(CURDIR)/$(STORE_TOOLS) \
		CONTRACT_STORES="folder moto minio minio_tls azurite fake_gcs" $(BIN)/pytest --slow tests/storage/test_contract.py $(ARGS)

# One short job on the lowest torch and flytekit that pyproject.toml accepts, and one on the highest.
# Each takes 7 GB while it runs, and is removed if it passes.
PINS_lowest := torch==2.8.0 flytekit==1.16.0 flytekitplugins-kfpytorch==1.16.0
test-versions: test-versions-lowest test-versions-highest
test-versions-%: $(UV) bytecode
	@echo "==> Installing the $* torch and flytekit"
	@$(QUIETLY) $(UV) venv --clear --python $(BIN)/python .venv/$*
	@$(QUIETLY) $(UV) pip install --no-cache --python .venv/$* --editable '.[torch]' $(PINS_$*) numpy pytest pytest-timeout
	env -u PYTHONDONTWRITEBYTECODE VERSIONS=$* .venv/$*/bin/pytest tests/versions -k "not older_torch" $(ARGS)
	rm -rf .venv/$*

# The next two share an environment of 6 GB, so that test-gpu also tries Horovod once that is built.
GPU_ENV := .venv/gpu
CUDA_ARCHITECTURE ?= 90
INSTALL_FOR_GPUS = $(QUIETLY) $(UV) pip install --python $(GPU_ENV) --editable '.[horovod]' $(TORCH) pip pytest pytest-timeout

$(GPU_ENV)/bin/python: | $(UV)
	@$(QUIETLY) $(UV) venv --python $(BIN)/python $(GPU_ENV)

# On this machine's GPUs, which must be idle. It asks for one before it installs anything.
test-gpu:
	@$(PYTHON) tests/gpu/require_gpu.py
	@$(MAKE) --no-print-directory --silent $(GPU_ENV)/bin/python bytecode
	@echo "==> Installing $(TORCH) into $(GPU_ENV)"
	@$(INSTALL_FOR_GPUS)
	@$(GPU_ENV)/bin/python tests/gpu/require_gpu.py --torch
	$(GPU_ENV)/bin/pytest tests/gpu $(ARGS)

# Compiles and links what every CUDA image with Horovod does. It needs no GPU, and runs nothing on one.
test-horovod-nccl: $(GPU_ENV)/bin/python
	@echo "==> Installing $(TORCH) and the nvcc of its CUDA release into $(GPU_ENV)"
	@$(INSTALL_FOR_GPUS) 'cuda-toolkit[nvcc,cccl]'
	HOROVOD_CUDA_HOME=$$(echo $(CURDIR)/$(GPU_ENV)/lib/*/site-packages/nvidia/cu[0-9][0-9]) \
		HOROVOD_BUILD_CUDA_CC_LIST=$(CUDA_ARCHITECTURE) \
		$(GPU_ENV)/bin/flyte-multigpu install-horovod --require-nccl --rebuild --cache-dir $(GPU_ENV)/cache $(ARGS)
	$(GPU_ENV)/bin/python -c 'import horovod.torch as hvd; assert hvd.nccl_built() and hvd.cuda_built()'

# About two hours. scale.py, failover.py and soak.py need root. ARGS can name some: see benchmarks/run.py.
bench: $(TOOLS)/.installed .venv/.dev .venv/.horovod bytecode
	@$(QUIETLY) $(BIN)/pip install matplotlib
	$(BIN)/python benchmarks/run.py $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Not stamped in .venv, because Hugging Face's cache can be cleared without it.
MODEL := distilbert/distilgpt2
HAS_MODEL := import huggingface_hub as hub; exit(not all(hub.try_to_load_from_cache("$(MODEL)", name) for name in ("model.safetensors", "tokenizer.json")))
GET_MODEL := import huggingface_hub as hub; hub.snapshot_download("$(MODEL)", allow_patterns=["*.json", "merges.txt", "model.safetensors"])
model: .venv/.dev
	@$(BIN)/python -c '$(HAS_MODEL)' || { echo "==> Downloading $(MODEL) (350 MB)"; $(QUIETLY) $(BIN)/python -c '$(GET_MODEL)'; }

# As an ordinary install has. With PYTHONDONTWRITEBYTECODE set, every process of every pod would compile it again.
bytecode: | $(BIN)/python
	@$(BIN)/python -m compileall -q plugins dev-cluster tests/support

$(BIN)/python:
	@echo "==> Making .venv"
	@$(QUIETLY) $(PYTHON) -m venv .venv

.venv/.plugin: pyproject.toml | $(BIN)/python
	@echo "==> Installing $(TORCH), flytekit and the plugin (about a minute)"
	@$(QUIETLY) $(BIN)/pip install $(TORCH)
	@$(QUIETLY) $(BIN)/pip install --editable '.[horovod]' $(TORCH)
	@touch $@

.venv/.horovod: .venv/.plugin
	@echo "==> Installing Horovod (a few minutes, the first time on a machine)"
	@$(BIN)/flyte-multigpu install-horovod
	@touch $@

# s3fs holds botocore back. Unless boto3 is held with it, pip tries hundreds of versions.
.venv/.dev: .venv/.plugin
	@echo "==> Installing what the tests and examples need (about two minutes)"
	@$(QUIETLY) $(BIN)/pip install --editable '.[horovod,examples,dev]' $(TORCH) \
		"boto3<=$$($(BIN)/python -c 'import botocore; print(botocore.__version__)')"
	@touch $@

$(UV): | $(BIN)/python
	@$(QUIETLY) $(BIN)/pip install --target .venv/uv uv==0.13.7

$(TOOLS)/.installed: | $(BIN)/python
	@command -v micromamba >/dev/null || { \
		echo "This target takes kube-apiserver, etcd and MinIO from conda-forge, and needs micromamba for that."; \
		echo "Install it (see the Mamba project's documentation), put it on PATH, and run this again."; \
		echo "'make test' does not need it."; exit 1; }
	@echo "==> Installing kube-apiserver, etcd, MinIO and uv (under a minute, 800 MB)"
	rm -rf $(TOOLS)
	micromamba create --yes --quiet --prefix $(CURDIR)/$(TOOLS) --override-channels --channel conda-forge \
		kubernetes-server=1.34 kubernetes-client=1.34 etcd minio-server
	$(BIN)/pip install --quiet --target $(TOOLS)/uv uv==0.13.7
	ln -s ../uv/bin/uv $(TOOLS)/bin/uv
	@touch $@

# Later releases of Azurite need Node.js 22.
$(STORE_TOOLS)/.azurite: | $(BIN)/python
	@command -v npm >/dev/null || { echo "test-stores takes Azurite from npm. Install Node.js, and run this again."; exit 1; }
	@echo "==> Installing Azurite (under a minute)"
	mkdir -p $(STORE_TOOLS)
	npm install --prefix $(STORE_TOOLS) --no-audit --no-fund --no-update-notifier --ignore-scripts azurite@3.35.0
	@touch $@

$(STORE_TOOLS)/.gcs: | $(BIN)/python
	@command -v go >/dev/null || { echo "test-stores builds fake-gcs-server with Go. Install Go, and run this again."; exit 1; }
	@echo "==> Building fake-gcs-server (about two minutes)"
	GOBIN=$(CURDIR)/$(STORE_TOOLS)/bin CGO_ENABLED=0 go install github.com/fsouza/fake-gcs-server@v1.56.1
	@touch $@
