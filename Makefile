# Each target first sets up $(VENV), and reinstalls when the packaging or the C sources change.
PYTHON ?= python3
VENV ?= .venv
# What pip installs, for example: make test VENV=.venv-old INSTALL="'.[test]' 'numpy<2'"
INSTALL ?= -e '.[test]'
PYTEST_ARGS ?=

BIN := $(abspath $(VENV))/bin
export PATH := $(BIN):$(PATH)
BUILD_INPUTS := setup.py pyproject.toml $(sort $(wildcard build_support/*.* chainer_ub/convolution/cpu/*.[ch]))
# Named by content, so that a deleted source or a moved checkout counts as a change too.
STAMP := $(VENV)/.installed-$(firstword $(shell { pwd; echo $(INSTALL); cat $(BUILD_INPUTS); } | cksum))

.PHONY: test demo lint format venv

test: venv
	"$(BIN)/pytest" $(PYTEST_ARGS)

demo: venv
	"$(BIN)/python" examples/demo.py

lint: venv
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"

format: venv
	"$(BIN)/ruff" check --fix-only .
	"$(BIN)/ruff" format .

venv: $(STAMP)

$(VENV)/bin/pip:
	$(PYTHON) -m venv $(VENV)

# The kernels are optional, so an old library would hide a compile error.
$(STAMP): | $(VENV)/bin/pip
	rm -rf build $(VENV)/.installed-* $(if $(filter -e,$(INSTALL)),chainer_ub/convolution/cpu/_kernels*.so)
	"$(BIN)/python" -m pip install $(INSTALL)
	touch $@
