PYTHON ?= python3
VENV ?= .venv
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
# More flags for `vllm serve`, such as ARGS="--port 8001", or for the GPU check.
ARGS ?=
# A pytest expression for cases of the rehearsal or of test-hosts, as CASES=glm.
CASES ?=
# The network's own image, on which `make image` builds.
BASE ?=
# The offline machine's Python, for rehearsing the kit.
KIT_PYTHON ?= python3.12

BIN := $(abspath $(VENV))/bin
# Set up to start quickly beside other programs; docs/install.md has production's.
SERVER = $(BIN)/vllm serve $(MODEL) --enable-poc --host 127.0.0.1 --enforce-eager \
	--max-num-seqs 16 --kv-cache-memory-bytes 2G $(ARGS)
# A test file's servers are its own, so a file stays with one worker.
PYTEST = $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder \
	--durations 15
# The environment's programs, such as ninja, serve torch's compiler too.
export PATH := $(BIN):$(PATH)

.PHONY: install demo serve test test-full test-all gpu-check gpu-kit gpu-kit-rehearsal \
	gpu-rehearsal test-hosts image lint check-patches pins stock clean

install:
	@$(PYTHON) -m tools.install $(VENV)

demo: install
	$(BIN)/python examples/demo.py $(SERVER)

serve: install
	$(SERVER)

test: install lint
	$(PYTEST)

test-full: install stock
	$(PYTEST) -m slow

# Both in one run, which starts the shared servers once.
test-all: install stock
	$(PYTEST) -m 'not gpu'

# Ray stays out of the environment, where vLLM would find it in every test. In a user
# namespace the tests need no root.
test-hosts: install build/ray
	unshare --map-root-user --net sh -c 'ip link set lo up && exec "$$@"' sh \
		$(BIN)/pytest --verbose -m slow -k "$(CASES)" \
		tests/hosts/test_two_hosts.py tests/hosts/other_ways.py

build/ray:
	$(BIN)/pip install --quiet --no-deps --target $@ ray==2.60.0 msgpack==1.2.4

image:
	@deploy/build.sh "$(BASE)" $(ARGS)

gpu-check: install
	$(BIN)/python -m benchmarks.gpu $(ARGS)

gpu-kit: install
	$(BIN)/python -m tools.gpu_kit.pack

gpu-kit-rehearsal: gpu-kit
	$(BIN)/python -m tools.gpu_kit.rehearse $(KIT_PYTHON) $(ARGS)

# The null GPU is an H100, so it has no use for the SM120 kernels.
gpu-rehearsal:
	@VLLM_TARGET_DEVICE=cuda CUDACXX=none $(PYTHON) -m tools.install .venv-cuda
	VLLM_TARGET_DEVICE=cuda .venv-cuda/bin/pytest --verbose -k "$(CASES)" \
		tests/nullgpu/rehearsal.py tests/nullgpu/rehearsal_sizes.py

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache --no-logo
	$(BIN)/mypy

check-patches: install
	$(BIN)/python -m tools.patches check

pins: install
	$(BIN)/python -m tools.patches pin

# Plain vLLM with only the patches that make the CPU flavour run. It takes the kernels
# that `install` has compiled.
stock: install
	@POC_BUILD_STOCK=1 $(PYTHON) -m tools.install .venv-stock

clean:
	rm -rf .venv .venv-stock .venv-cuda .venv-kit .gpu-kit dist
