BIN := .venv/bin
UV := $(or $(shell command -v uv),.tools/uv/bin/uv)
INSTALL := $(UV) pip install --quiet --python .venv --constraints constraints.txt
EXTRAS :=
LLAMA_CPP := 9222
CONDA := micromamba create --yes --quiet --override-channels --channel conda-forge

export UV_SYSTEM_CERTS ?= true
# uv installs no bytecode, so without a bytecode cache each process would compile torch's sources again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test test-cluster soak fuzz bench gpu-check lint pin llama-server services

run: .venv/installed-$(EXTRAS)  ## Serve. Pass options as ARGS="--port 9000", and extras as EXTRAS=cluster,otel.
	@exec $(BIN)/submeter serve $(ARGS)

test: .venv/installed-dev
	$(BIN)/pytest -n 3 $(ARGS)

test-cluster: .venv/installed-dev services  ## On real PostgreSQL, S3 and Ray, in a network namespace. It needs Linux.
	REQUIRE_SERVICES=1 scripts/isolated.sh $(BIN)/pytest -n 2 tests/cluster $(ARGS)

soak: .venv/installed-dev  ## Twenty minutes of load under faults. Run `make test` first, which downloads its models.
	HF_HUB_OFFLINE=1 scripts/isolated.sh $(BIN)/python -m tests.soak $(ARGS)

bench: .venv/installed-dev  ## It takes about two hours. See docs/benchmarks.md for the peers and the data.
	@PYTHON=$(BIN)/python sh scripts/bench.sh

gpu-check: .venv/installed-dev  ## The tests and the benchmark that need a GPU, with 30 GiB of its memory and 20 GB of disk.
	@PYTHON=$(BIN)/python sh scripts/gpu-check.sh $(ARGS)

fuzz: .venv/installed-dev  ## Generated PROMPT queries and requests. Pass options as ARGS="--postgresql --seed 1".
	$(INSTALL) schemathesis
	$(BIN)/python -m tests.fuzz.queries
	HF_HUB_OFFLINE=1 scripts/isolated.sh $(BIN)/python -m tests.fuzz --schemathesis $(abspath $(BIN))/schemathesis $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

pin: | $(filter .tools/%,$(UV))  ## Update constraints.txt to the latest releases.
	UV="$(UV)" sh scripts/pin.sh

llama-server: .tools/llama.cpp/$(LLAMA_CPP)  ## For the tests of `engine: llama.cpp`. It needs micromamba.

.tools/llama.cpp/$(LLAMA_CPP):
	rm -rf $(@D)
	$(CONDA) --prefix "$(CURDIR)/$(@D)" 'llama.cpp=$(LLAMA_CPP)=cpu*'
	@touch $@

services: .tools/services/bin/weed  ## PostgreSQL and an S3 server, for the tests. It needs micromamba.

.tools/services/bin/weed:
	$(CONDA) --prefix "$(CURDIR)/.tools/services" postgresql=18 seaweedfs=4.18

# python3 runs outside the checkout, where a pyenv shim cannot fail on a .python-version that pyenv lacks.
.tools/uv/bin/uv:
	@cd / && python3 -m venv "$(CURDIR)/.tools/uv"
	@.tools/uv/bin/pip install --quiet --quiet uv

# On Linux the default build of torch depends on several gigabytes of CUDA libraries. Without a GPU, try the CPU build
# from the configured index and then from PyTorch's. If neither has it, the next rule installs the default build.
CPU_TORCH = UV_HTTP_RETRIES=0 $(INSTALL) --no-deps $(shell grep -o '^torch==[0-9.]*' constraints.txt)+cpu
PREFER_CPU_TORCH ?= $(shell [ "$$(uname)" = Linux ] && ! nvidia-smi >/dev/null 2>&1 && echo 1)

.venv/created: .python-version constraints.txt | $(filter .tools/%,$(UV))
	@echo "Installing into .venv. The first time takes a few minutes."
	@$(UV) venv --quiet --clear .venv
	@[ "$(PREFER_CPU_TORCH)" != 1 ] || { $(CPU_TORCH) || $(CPU_TORCH) --torch-backend cpu; } 2>/dev/null || true
	@touch $@

$(sort .venv/installed-$(EXTRAS) .venv/installed-dev): .venv/created pyproject.toml
	@$(INSTALL) --editable '.[$(@:.venv/installed-%=%)]'
	@touch $@
