PYTHON ?= python3
# Installed only where .venv has no torch, so an XPU build that you put there stays.
TORCH ?= torch==2.13.0
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check
CXX_FILES = $(shell find csrc -name '*.cpp' -o -name '*.hpp' -o -name '*.h')

.PHONY: demo dev test test-ipex quick fuzz check-xe sanitize dist test-dist lint format clean

demo: .venv/package.done
	$(BIN)/python scripts/build.py
	$(BIN)/python -m onednn_ops demo

dev: .venv/extras.done
	$(BIN)/python scripts/build.py --sycl

test: dev
	$(BIN)/python -m pytest $(PYTEST_ARGS)

quick: dev
	$(BIN)/python -m pytest -m "not slow" -k "not (baseline or on_avx2 or reference or xe)" \
		--ignore tests/test_transformers.py $(PYTEST_ARGS)

fuzz: dev
	PYTHONPATH=tests $(BIN)/python -m fuzz $(FUZZ_ARGS)

# IPEX needs torch 2.8, so it has an environment of its own. -p imports it before any test.
# torchao, which one test compares with, cannot be imported on that torch.
test-ipex: build/ipex/extras.done
	build/ipex/bin/python scripts/build.py
	build/ipex/bin/python -m pytest -p intel_extension_for_pytorch --assert=plain \
		--deselect tests/test_quantize.py::test_equal_bits_with_torchao $(PYTEST_ARGS)

check-xe: .venv/package.done
	$(BIN)/python scripts/check_xe.py $(if $(ALL),--all)

sanitize: .venv/extras.done
	$(BIN)/python scripts/sanitize.py $(if $(ALL),--all)

dist: .venv/dist.done
	rm -rf dist
	$(BIN)/python scripts/dist.py

test-dist: dev dist
	$(BIN)/python -m pytest tests/dist_checks.py $(PYTEST_ARGS)

lint: .venv/extras.done
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)

format: .venv/extras.done
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format
	$(BIN)/clang-format -i $(CXX_FILES)

clean:
	rm -rf build dist onednn_ops/_lib

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/package.done: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip show --quiet torch 2>/dev/null || $(PIP) "$(TORCH)"
	$(PIP) --editable .
	touch $@

.venv/extras.done: .venv/package.done
	$(PIP) --editable ".[transformers,plot,test,lint]"
	touch $@

.venv/dist.done: .venv/package.done
	$(PIP) --editable ".[dist]"
	touch $@

build/ipex/extras.done: pyproject.toml
	$(PYTHON) -m venv build/ipex
	build/ipex/bin/python -m pip install --quiet --editable ".[ipex,plot,test]"
	touch $@
