MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
PYTHON ?= python3
BIN := .venv/bin

.PHONY: serve test bench

serve: .venv/installed-serve
	$(BIN)/tokenmill serve $(MODEL) $(ARGS)

test: .venv/installed-test .venv/installed-templates
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest $(ARGS)

bench: .venv/installed-bench
	$(BIN)/python -m benchmarks.serve --model $(MODEL) $(ARGS)

$(BIN)/pip:
	$(PYTHON) -m venv .venv

# The tests only read trl's collection of chat templates, so they need none of its dependencies.
.venv/installed-templates: constraints.txt | $(BIN)/pip
	$(BIN)/pip install --disable-pip-version-check --constraint constraints.txt --no-deps trl
	touch $@

# One stamp for each extra of pyproject.toml, so that serving does not wait for the test tools.
.venv/installed-%: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --disable-pip-version-check --constraint constraints.txt --editable '.$(if $(filter-out serve,$*),[$*])'
	touch $@
