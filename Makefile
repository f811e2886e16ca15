# make recipe=NAME key=value ...   runs a recipe; add dry_run=true or public=true for those flags.
# Variables of this file are upper case. All others on the command line go to the recipe.
PYTHON ?= python3
VENV ?= .venv
CONSTRAINTS ?= constraints.txt
BIN = $(VENV)/bin
INSTALLED = $(VENV)/.installed

# Each value is quoted as it was typed. Passed on or exported by make, one with ' or $ would be broken or run.
GIVEN := $(foreach name,$(.VARIABLES),$(if $(filter command line,$(origin $(name))),$(name)))
OWN = PYTHON VENV CONSTRAINTS DATA BENCHMARK WHEELS CHECK recipe dry_run public
MAKEOVERRIDES =
ifneq ($(GIVEN),)
unexport $(GIVEN)
endif
quote = '$(subst ','\'',$(1))'
KEYS = $(foreach name,$(sort $(filter-out $(OWN),$(GIVEN))),$(call quote,$(name)=$(value $(name))))
yes_or_no = $(if $(filter-out false False no 0,$(value $(1))),$(error $(1) must be true or false))
flag = $(if $(filter command line,$(origin $(1))),$(if $(filter true True yes 1,$(value $(1))),$(2),$(yes_or_no)))

.PHONY: help run install test test-lowest lint reference benchmark gpu-check
.DEFAULT_GOAL := $(if $(filter-out PYTHON VENV CONSTRAINTS,$(GIVEN)),run,help)
.DELETE_ON_ERROR:

help:
	@echo "make recipe=quickstart                          train, score and report on demonstration data"
	@echo "make recipe=finetune src=en tgt=de train=FILE   the same on your own pairs"
	@echo "make install | test | lint | test-lowest | reference | benchmark DATA=FOLDER | gpu-check"

run: $(INSTALLED)
	$(if $(value recipe),,$(error Name a recipe, as in: make recipe=quickstart))
	@exec $(BIN)/hf-lowres run $(call quote,$(value recipe)) $(KEYS) $(call flag,dry_run,--dry-run) $(call flag,public,--public)

install: $(INSTALLED)

# On Linux, PyPI's torch brings gigabytes of CUDA. Without a GPU, take the CPU build if pip or PyTorch's index has it.
$(INSTALLED): setup.cfg $(CONSTRAINTS)
	@echo "Installing into $(VENV); this takes a few minutes, once." >&2
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: make PYTHON=...")'
	@test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	@if [ "$$(uname)" = Linux ] && ! nvidia-smi -L >/dev/null 2>&1; then \
	    torch="$$(grep '^torch==' $(CONSTRAINTS))+cpu"; \
	    $(BIN)/pip install -q --no-deps "$$torch" 2>/dev/null \
	    || $(BIN)/pip install -q --no-deps --retries 1 --timeout 20 --index-url https://download.pytorch.org/whl/cpu "$$torch" 2>/dev/null \
	    || echo "No CPU build of torch could be reached, so the default build is installed." >&2; \
	fi
	@$(BIN)/pip install -qq -c $(CONSTRAINTS) -e '.[demo,mining,words,dev]' >&2
	@touch $@

test: $(INSTALLED)
	$(BIN)/pytest -q -n auto --maxprocesses 4

# The tests on the lower bounds in setup.cfg, in an environment of their own.
test-lowest:
	mkdir -p build && $(PYTHON) scripts/lowest_versions.py > build/lowest.txt
	$(MAKE) test PYTHON=$(PYTHON) VENV=build/lowest CONSTRAINTS=build/lowest.txt

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

reference: $(INSTALLED)
	$(BIN)/python -m hf_lowres.recipes.reference docs/reference.md
	$(BIN)/python -m hf_lowres.recipes.api_reference docs/api.md

benchmark: $(INSTALLED)
	$(BIN)/python scripts/benchmark.py $(call quote,$(value DATA)) $(BENCHMARK)

# Installs nothing, so that it runs offline. Without .venv it uses the packages of $(PYTHON).
gpu-check:
	$(if $(wildcard $(INSTALLED)),$(BIN)/python,$(PYTHON)) scripts/gpu_check.py \
	    $(if $(value DATA),--data $(call quote,$(value DATA))) \
	    $(if $(value WHEELS),--wheels $(call quote,$(value WHEELS))) $(CHECK)
