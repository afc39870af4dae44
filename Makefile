# Each target sets up what it needs in $(VENV); only the two that need micromamba go outside it.
#   make demo          trains the examples at a small size; pictures go to runs/demo/
#   make test          all tests; those that need a GPU skip without one
#   make test-gpu      the GPU tests, which fail without one
#   make test-versions one wheel on torch 2.4, 2.6, 2.8 and the usual one (needs micromamba)
#   make test-arm      the kernels on Arm, under emulation (needs Debian and micromamba)
#   make build         compiles in place: with CUDA if there is a GPU, or as TS3D_CUDA says
#   make lint          ruff, mypy and clang-format; `make format` applies the formatters
#   make sanitize      the CPU tests under AddressSanitizer and UBSan (Linux, GCC)
#   make sanitize-gpu  the GPU tests under compute-sanitizer
#   make docs          rewrites the API reference from the source
#   make setup         only installs what all of these need

PYTHON ?= python3
VENV ?= .venv
PYTEST_ARGS ?= -n auto --maxprocesses 4

BIN := $(VENV)/bin
ifeq ($(TS3D_CUDA),)
override TS3D_CUDA := $(shell $(PYTHON) -m build_tools.environment has-gpu)
endif
export TS3D_CUDA
# This clone comes before any copy that is installed beside a borrowed torch.
export PYTHONPATH := $(CURDIR)$(if $(PYTHONPATH),:$(PYTHONPATH))
ifeq ($(TS3D_CUDA),0)
export CUDA_VISIBLE_DEVICES :=
endif

EXAMPLES ?= segment detect complete
NATIVE_SOURCES = $(shell find torchsparse3d -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')

.PHONY: help setup demo test test-gpu test-versions test-arm build lint format sanitize sanitize-gpu docs clean
.NOTPARALLEL:

help:
	@sed -n 's/^# \{0,1\}//p' Makefile | head -12

setup: $(addprefix $(VENV)/.with-,examples test lint)

demo: $(VENV)/.with-examples build
	@set -e; for example in $(EXAMPLES); do \
	  echo; echo "== $$example"; \
	  "$(BIN)/python" examples/$$example.py --preset small --out runs/demo/$$example; \
	done
	@echo; echo "Pictures:" runs/demo/*/*.png

# The workers' threads outnumber the cores, so an idle one must sleep and not spin.
test sanitize: export OMP_WAIT_POLICY := PASSIVE

test: $(VENV)/.with-test build
	"$(BIN)/python" -m pytest $(PYTEST_ARGS)

# GPU machines often have no network.
test-gpu: build
	@$(MAKE) --no-print-directory $(VENV)/.with-test || \
	  echo "Going on without the test extra: tests that need a missing package will skip"
	TS3D_REQUIRE_GPU=1 "$(BIN)/python" -m pytest -m gpu $(PYTEST_ARGS)

test-versions: $(VENV)/.with-test
	bash .ci/wheel
	set -e; for torch in 2.4 2.6 2.8 "$(BIN)/python"; do bash .ci/versions "$$torch"; done
	_TS3D_FALLBACKS=1 bash .ci/versions "$(BIN)/python"

test-arm: $(VENV)/.created
	bash .ci/arm "$(BIN)/python"

build: export PYTHONPATH := $(PYTHONPATH):$(abspath $(VENV))/nvcc
build: $(VENV)/.with-examples
	@"$(BIN)/python" -m build_tools.environment nvcc "$(VENV)/nvcc"
	"$(BIN)/python" setup.py --quiet build_ext --inplace

lint: $(VENV)/.with-lint
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	@"$(BIN)/clang-format" --dry-run --Werror $(NATIVE_SOURCES)
	"$(BIN)/mypy"

format: $(VENV)/.with-lint
	"$(BIN)/ruff" check --select I --fix .
	"$(BIN)/ruff" format .
	@"$(BIN)/clang-format" -i $(NATIVE_SOURCES)

sanitize: $(VENV)/.with-test
	bash .ci/sanitize "$(BIN)/python" $(PYTEST_ARGS)

sanitize-gpu: $(VENV)/.with-test build
	bash .ci/sanitize-gpu "$(BIN)/python"

docs: build
	"$(BIN)/python" -m build_tools.api_reference

clean:
	rm -rf build dist *.egg-info torchsparse3d/backend/*.so

$(VENV)/.created:
	$(PYTHON) -m build_tools.environment create "$(VENV)"
	@touch $@

$(addprefix $(VENV)/.with-,examples test lint): $(VENV)/.with-%: pyproject.toml | $(VENV)/.created
	@echo "Installing torchsparse3d[$*] into $(VENV)"
	@TS3D_COMPILE=0 "$(BIN)/python" -m pip install --quiet --no-build-isolation -e ".[$*]"
	@touch $@
