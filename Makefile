PYTHON ?= python3
# Installed only where .venv has no torch, so an XPU build that you put there stays.
TORCH ?= torch==2.13.0
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check
# `make demo DEVICE=xpu` installs this in place of a torch that has no XPU backend.
XPU_TORCH ?= torch --index-url https://download.pytorch.org/whl/xpu
EACH_CARD := PYTHONPATH=tests $(BIN)/python -m virtual_card.each $(if $(ALL),--all)
# PYTEST_ARGS may select only tests that need a card.
NONE_SELECTED := [ $$? = 5 -a -n "$(if $(PYTEST_ARGS),narrowed)" ]
CXX_FILES = $(shell find csrc tests -name '*.cpp' -o -name '*.hpp' -o -name '*.h')

.PHONY: demo xpu-torch dev test test-host test-cards test-ipex test-newest quick fuzz check-xe count-xe sanitize dist test-dist lint format clean

demo: $(if $(filter xpu%,$(DEVICE)),xpu-torch) .venv/package.done
	$(BIN)/python scripts/build.py
	$(if $(filter xpu%,$(DEVICE)),$(BIN)/python -m onednn_ops build)
	$(BIN)/python -m onednn_ops demo $(if $(DEVICE),--device $(DEVICE)) $(DEMO_ARGS)

xpu-torch: | $(BIN)/python
	$(BIN)/python -c "import sys, torch; sys.exit(not torch.version.xpu)" 2>/dev/null || \
		$(PIP) --force-reinstall $(XPU_TORCH)

dev: .venv/extras.done
	$(BIN)/python scripts/build.py --sycl
	@scripts/on-card b580 -c "" || [ $$? = 77 ]  # sets up the virtual card, where the host allows

test: test-host test-cards

test-host: dev
	$(BIN)/python -m pytest $(PYTEST_ARGS) || $(NONE_SELECTED)

test-cards: dev
	$(EACH_CARD) --xpu -- -m pytest $(PYTEST_ARGS)

quick: dev
	$(BIN)/python -m pytest -m "not slow" -k "not (baseline or on_avx2 or reference)" \
		--ignore tests/models/test_transformers.py $(PYTEST_ARGS)

# Arguments that name a target are for the host alone.
fuzz: dev
	PYTHONPATH=tests $(BIN)/python -m fuzz $(FUZZ_ARGS)
	$(if $(filter-out -%,$(firstword $(FUZZ_ARGS))),,$(EACH_CARD) -- -m fuzz $(FUZZ_ARGS))

# IPEX needs torch 2.8, so it has an environment of its own. -p imports it before any test.
# torchao, which one test compares with, cannot be imported on that torch.
test-ipex: build/ipex/extras.done
	build/ipex/bin/python scripts/build.py
	build/ipex/bin/python -m pytest -p intel_extension_for_pytorch --assert=plain \
		--deselect tests/ops/test_quantize.py::test_equal_bits_with_torchao $(PYTEST_ARGS)

# An environment of its own, since the newest torch is a download of gigabytes. The virtual card
# would run .venv's.
test-newest:
	$(PYTHON) -m venv build/newest
	build/newest/bin/python -m pip install --quiet --upgrade torch transformers peft \
		--editable ".[transformers,plot,test]"
	build/newest/bin/python scripts/build.py
	build/newest/bin/python -m pytest -k "not sycl" --ignore tests/virtual_card $(PYTEST_ARGS)

check-xe: dev
	$(BIN)/python scripts/check_xe.py $(if $(ALL),--only .)

# oneDNN needs its own release of the runtime.
count-xe: dev
	for card in $(or $(CARDS),b580 lnl a770); do \
		scripts/on-card --oneapi 2026.0.0 $$card -m virtual_card.count $(COUNT_ARGS) || exit; \
	done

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
