PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt --editable

.PHONY: demo test lint benchmark docs

demo: .venv/has-base
	$(BIN)/olmo-train demo

test: .venv/has-dev
	$(BIN)/pytest --numprocesses 2 --dist loadfile $(ARGS)

lint: .venv/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Not echoed, so that stdout holds nothing else under ARGS=--json.
benchmark: .venv/has-benchmark
	@$(BIN)/python scripts/benchmark.py $(ARGS)

docs: .venv/has-base
	$(BIN)/python scripts/config_reference.py > docs/config.md

# The pip that comes with Python takes minutes longer to resolve the dependencies.
$(BIN)/pip:
	@$(PYTHON) -m venv --upgrade-deps .venv >&2

# One pip call each, with the project in it: separate calls let cached_path and transformers drift apart.
.venv/has-base: pyproject.toml constraints.txt | $(BIN)/pip
	@echo "Installing into .venv" >&2
	@$(INSTALL) . >&2
	@touch $@

.venv/has-%: pyproject.toml constraints.txt | $(BIN)/pip
	@echo "Installing the $* extra into .venv" >&2
	@$(INSTALL) '.[$*]' >&2
	@touch $@ .venv/has-base
