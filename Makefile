PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt
SOURCES := pyproject.toml setup.py constraints.txt $(wildcard service/loramux/engine/kernels/cpu/*.[ch])

.PHONY: serve test test-large test-cuda lint benchmark install install-dev

serve: install
	exec $(BIN)/loramux serve $(ARGS)

test: install-dev
	$(BIN)/python -m pytest -n 2 --dist loadgroup $(ARGS)

test-large: install-dev
	$(BIN)/python -m pytest -m large --timeout 1800 $(ARGS)

lint: install-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python scripts/generate_protos.py --check

benchmark: install-dev
	$(INSTALL) -e '.[peers]'
	$(BIN)/python -m loadtests $(ARGS)

# Installs nothing: it is for a CUDA machine that already has torch, triton, transformers and peft.
test-cuda:
	PYTHONPATH=service $(PYTHON) -m loadtests.cuda $(ARGS)

install: .venv/.installed
install-dev: .venv/.installed-dev

$(BIN)/python:
	$(PYTHON) -m venv .venv

# torch goes first, so that a build of it that pip is set to prefer, such as a CPU one, is the one kept.
.venv/.installed .venv/.installed-dev: $(SOURCES) | $(BIN)/python
	@echo "Installing loramux into .venv. The first time takes a few minutes."
	$(INSTALL) $(shell grep '^torch==' constraints.txt)
	$(INSTALL) -e '.$(if $(findstring dev,$@),[dev])'
	@touch .venv/.installed $@
