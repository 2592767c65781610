# `make test EXTRAS=dev,train` also tests training, which needs torch.
EXTRAS ?= dev
PYTHON_VERSION := $(file < .python-version)
BIN := .venv/bin
PYTHON := $(BIN)/python$(PYTHON_VERSION)
comma := ,
INSTALLED := .venv/installed-$(subst $(comma),-,$(EXTRAS))
# Without cached bytecode, every process that a test starts compiles its imports again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint download-python

demo: .venv/installed
	$(BIN)/sprayerd demo

test: $(INSTALLED)
	$(BIN)/pytest --numprocesses auto

lint: .venv/installed-dev-train
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --num-workers auto
	$(BIN)/lint-imports

# An environment that another Python version made lacks this file, and is replaced.
$(PYTHON):
	@python$(PYTHON_VERSION) -m venv --clear .venv 2>/dev/null || $(MAKE) --silent --no-print-directory download-python

download-python:
	@echo "Downloading Python $(PYTHON_VERSION) with uv" >&2
	@{ mkdir -p build && python3 -m pip install --quiet --upgrade --target build/uv uv && \
		build/uv/bin/uv venv --quiet --clear --seed --python $(PYTHON_VERSION) .venv; } >build/uv.log 2>&1 || \
		{ rm -rf .venv; echo "error: cannot download Python $(PYTHON_VERSION) (see build/uv.log);" \
			"install python$(PYTHON_VERSION) with its venv module, then run make again" >&2; exit 1; }

.venv/installed: pyproject.toml | $(PYTHON)
	$(BIN)/pip install --quiet --editable .
	touch $@

# Compiling every module of torch would take longer than compiling those that the tests import.
.venv/installed-%: pyproject.toml | $(PYTHON)
	$(BIN)/pip install --quiet --no-compile --editable '.[$(subst -,$(comma),$*)]'
	touch $@
