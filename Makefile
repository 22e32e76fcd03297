PYTHON ?= python3
TORCH ?= torch==2.13.0
CUDA_TORCH ?= torch==2.14.1
SEED ?= 0
HISTORIES ?= 100000
# For the packages that come after torch.
INSTALL_FLAGS ?=
BIN := .venv/bin
CUDA_BIN := .venv-cuda/bin
OLDER_BIN := .venv-older/bin
TORCH_VENV := .venv-torch
# The oldest that the callbacks claim.
OLDER_LIBRARIES := transformers==4.51.3 accelerate==1.6.0 lightning==2.2.5 \
	pytorch-lightning==2.2.5 datasets==3.5.0 tensorboard torchdata 'setuptools<81'
OF_TRAINERS := $(addprefix tests/integrations/test_,trainer_setups.py torn_checkpoints.py lightning.py)
# Real cards if there are any, and else the stand-in.
ON_GPUS := $(if $(wildcard /dev/nvidia[0-9]*),,tests/nccl/standin/fakegpu.py $(CUDA_BIN)/python --)
# For two cores, since tests often wait. By default one worker may be dealt minutes more than another.
PARALLEL := --numprocesses 3 --dist worksteal

.PHONY: demo test test-quick test-torch test-newer-torch test-older-libraries standin test-nccl gpu-check mutants lint bench soak soak-faults

.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet '$(TORCH)'
	$(BIN)/pip install --quiet $(INSTALL_FLAGS) --editable '.[dev]'
	touch $@

.venv-cuda/ready: pyproject.toml
	$(PYTHON) -m venv .venv-cuda
	$(CUDA_BIN)/pip install --quiet '$(CUDA_TORCH)'
	$(CUDA_BIN)/pip install --quiet $(INSTALL_FLAGS) --editable '.[lightning,test,transformers]' deepspeed
	touch $@

.venv-older/ready: pyproject.toml
	$(PYTHON) -m venv .venv-older
	$(OLDER_BIN)/pip install --quiet '$(TORCH)'
	$(OLDER_BIN)/pip install --quiet $(INSTALL_FLAGS) --editable '.[test]' $(OLDER_LIBRARIES)
	touch $@

demo: .venv/ready
	@PATH="$(CURDIR)/$(BIN):$$PATH" examples/demo.sh

test: .venv/ready
	$(BIN)/pytest $(PARALLEL) --ignore tests/nccl

test-quick: .venv/ready
	$(BIN)/pytest $(PARALLEL) --ignore tests/nccl -m 'not slow'

# torch_compat is where torch's private names are. With no GPU, the CUDA build runs it on Gloo.
test-newer-torch: .venv-cuda/ready
	$(CUDA_BIN)/pytest $(PARALLEL) tests/torch_compat

# The environment is made anew, since PYTHON and TORCH differ from run to run.
test-torch:
	$(PYTHON) -m venv --clear $(TORCH_VENV)
	$(TORCH_VENV)/bin/pip install --quiet --no-compile '$(TORCH)' --editable '.[etcd,test]' omegaconf torchdata
	$(TORCH_VENV)/bin/pytest $$(grep -v '^#' tests/each_torch.txt)

test-older-libraries: .venv-older/ready
	$(OLDER_BIN)/pytest --numprocesses 2 $(OF_TRAINERS)

# Compiles it ahead of its first use.
standin: .venv-cuda/ready
	$(ON_GPUS) true

test-nccl: .venv-cuda/ready
	$(ON_GPUS) $(CUDA_BIN)/pytest $(PARALLEL) tests/nccl

gpu-check: .venv-cuda/ready
	$(ON_GPUS) $(CUDA_BIN)/python -m benchmarks.gpu_check $(ONLY)

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/ready
	-$(BIN)/python -m benchmarks.peers
	$(BIN)/python -m benchmarks $(ONLY)

mutants: .venv/ready
	$(BIN)/python tests/mutants.py

soak: mutants soak-faults
	HISTORIES=$(HISTORIES) SEED=$(SEED) $(BIN)/pytest --numprocesses 2 tests/core/test_histories.py
	PROGRAMS=2000 SEED=$(SEED) $(BIN)/pytest --numprocesses 2 tests/state/test_programs.py

# Each soak runs even if an earlier one has failed.
soak-faults: .venv/ready .venv-cuda/ready
	status=0; soak() { "$$@" --seed $(SEED) || status=1; }; \
	soak $(BIN)/python -m benchmarks soak-in-place --faults 1450; \
	soak $(BIN)/python -m benchmarks soak-warm --faults 220; \
	soak $(ON_GPUS) $(CUDA_BIN)/python -m benchmarks soak-nccl --faults 200; \
	soak $(BIN)/python -m benchmarks soak-nodes --faults 140; \
	soak $(BIN)/python -m benchmarks soak-shards --faults 60; \
	exit $$status
