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

.PHONY: demo test test-slow test-all test-platform test-stores test-horovod-nccl lint bench bytecode

demo: .venv/.horovod bytecode
	@echo "==> Training with Horovod on a dev-cluster of two pods"
	@$(BIN)/python examples/demo.py

test: .venv/.dev .venv/.horovod bytecode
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

# Compiles and links what every CUDA image with Horovod does. It needs no GPU, and runs nothing on one.
NCCL_BUILD := .venv/horovod-nccl
CUDA_ARCHITECTURE ?= 90
test-horovod-nccl: $(UV)
	@echo "==> Installing $(TORCH) and the nvcc of its CUDA release into $(NCCL_BUILD) (6 GB)"
	@$(QUIETLY) $(UV) venv --allow-existing --python $(BIN)/python $(NCCL_BUILD)
	@$(QUIETLY) $(UV) pip install --python $(NCCL_BUILD) --editable '.[horovod]' $(TORCH) 'cuda-toolkit[nvcc,cccl]' pip
	HOROVOD_CUDA_HOME=$$(echo $(CURDIR)/$(NCCL_BUILD)/lib/*/site-packages/nvidia/cu[0-9]*) \
		HOROVOD_BUILD_CUDA_CC_LIST=$(CUDA_ARCHITECTURE) \
		$(NCCL_BUILD)/bin/flyte-multigpu install-horovod --require-nccl --rebuild --cache-dir $(NCCL_BUILD)/cache $(ARGS)

# About two hours, half an hour of it watching an agent. scale.py and soak.py need root.
FIGURES := build/figures.json
BENCHMARKS = "peers.py --json $(FIGURES)" "peers.py --store s3 start restart" fast_execute.py checkpoints.py transfers.py \
	coordinator.py bundle_race.py checks.py "hangs.py jobs" "hangs.py guard" drills.py \
	$(if $(filter 0,$(shell id -u)),"scale.py --json $(FIGURES)" soak.py) "plot.py $(FIGURES) build/performance.png"
bench: $(TOOLS)/.installed .venv/.dev .venv/.horovod bytecode
	$(BIN)/pip install --quiet matplotlib
	mkdir -p build && rm -f $(FIGURES)
	@failed=; for each in $(BENCHMARKS); do echo "==> $$each"; \
		PLATFORM_TOOLS=$(CURDIR)/$(TOOLS)/bin $(BIN)/python benchmarks/$$each || failed="$$failed '$$each'"; done; \
		test -z "$$failed" || { echo "Failed, or missed a target:$$failed"; exit 1; }

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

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
