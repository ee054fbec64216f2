# Each target first sets up $(VENV), and reinstalls when the packaging or the C sources change.
PYTHON ?= python3
VENV ?= .venv
# What pip installs, for example: make test VENV=.venv-old INSTALL="'.[test]' 'numpy<2'"
INSTALL ?= -e '.[test]'
PYTEST_ARGS ?=
WORKERS ?= auto

BIN := $(abspath $(VENV))/bin
INSTALLER ?= "$(BIN)/python" -m pip install
export PATH := $(BIN):$(PATH)
BUILD_INPUTS := setup.py pyproject.toml $(sort $(wildcard build_support/*.* chainer_ub/*/*.[ch] chainer_ub/*/cpu/*.[ch]))
# Named by content, so that a deleted source or a moved checkout counts as a change too.
STAMP := $(VENV)/.installed-$(firstword $(shell { pwd; echo $(INSTALL); cat $(BUILD_INPUTS); } | cksum))

.PHONY: test demo docs lint format venv gpu-wheels gpu-check

test: venv
	"$(BIN)/pytest" -n $(WORKERS) --maxprocesses=4 --dist=loadgroup --no-loadscope-reorder $(PYTEST_ARGS)

demo: venv
	"$(BIN)/mpiexec" -n 2 "$(BIN)/python" examples/train_resnet.py --demo

docs: venv
	"$(BIN)/sphinx-build" --quiet --fail-on-warning --fresh-env docs build/docs

lint: venv
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"

format: venv
	"$(BIN)/ruff" check --fix-only .
	"$(BIN)/ruff" format .

# The GPU check runs on $(PYTHON)'s own CuPy, cuDNN, NumPy, SciPy and PyTorch. gpu-wheels, which
# needs a package index, gathers the rest; gpu-check then needs no network.
GPU_SITE := $(abspath build/gpu-site)

gpu-wheels:
	rm -rf wheelhouse/gpu
	$(PYTHON) -m pip wheel --wheel-dir wheelhouse/gpu --no-deps .
	$(PYTHON) -m pip wheel --wheel-dir wheelhouse/gpu 'cuda-pathfinder>=1.7' filelock hypothesis \
		mpi4py mpich packaging platformdirs protobuf pytest pytest-timeout setuptools six \
		threadpoolctl typing_extensions

# The wheel supplies Chainer; the Python files come from the checkout, so that edits count.
gpu-check:
	rm -rf "$(GPU_SITE)"
	$(if $(wildcard wheelhouse/gpu/*.whl),$(PYTHON) -m pip install --quiet --no-index --no-deps \
		--prefix "$(GPU_SITE)" --ignore-installed wheelhouse/gpu/*.whl)
	$(PYTHON) benchmarks/gpu_check.py --packages "$(GPU_SITE)" $(GPU_CHECK_ARGS)

venv: $(STAMP)

$(VENV)/bin/pip:
	$(PYTHON) -m venv $(VENV)

# The kernels are optional, so an old library would hide a compile error.
$(STAMP): | $(VENV)/bin/pip
	rm -rf build $(VENV)/.installed-* $(if $(filter -e,$(INSTALL)),chainer_ub/*/*.so chainer_ub/*/cpu/*.so)
	$(INSTALLER) $(INSTALL)
	touch $@
