MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
PYTHON ?= python3
BIN := .venv/bin

.PHONY: serve test bench gpu-check

serve: .venv/installed-serve
	$(BIN)/tokenmill serve $(MODEL) $(ARGS)

test: .venv/installed-test .venv/installed-templates .venv/packers
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest $(ARGS)

bench: .venv/installed-bench
	$(BIN)/python -m benchmarks.serve --model $(MODEL) $(ARGS)

# Installs nothing, so that it runs offline. The benchmark gets what the tests leave of 8 minutes.
gpu-check: CHECKED := $(if $(and $(filter file,$(origin PYTHON)),$(wildcard .venv/installed-test)),$(BIN)/python,$(PYTHON))
gpu-check: STARTED := $(shell date +%s)
gpu-check:
	$(CHECKED) -c 'import torch; assert torch.cuda.is_available(), "torch finds no GPU"'
	$(CHECKED) -m pytest tests/gpu tests/model_runner tests/models/test_families.py -k 'triton or gpu' --ignore tests/gpu/test_compiling.py
	$(CHECKED) -m benchmarks.gpu --seconds $$(($(STARTED) + 450 - $$(date +%s)))

$(BIN)/pip:
	$(PYTHON) -m venv .venv

# The tests only read trl's collection of chat templates, so they need none of its dependencies.
.venv/installed-templates: constraints.txt | $(BIN)/pip
	$(BIN)/pip install --disable-pip-version-check --constraint constraints.txt --no-deps trl
	touch $@

# The tests use only these libraries' packing code. Their dependencies would replace torch, so they are kept apart.
.venv/packers: | .venv/installed-test
	$(BIN)/pip install --disable-pip-version-check --no-deps --no-build-isolation --target $@ autoawq==0.2.9 gptqmodel==7.7.0

# One stamp for each extra of pyproject.toml, so that serving does not wait for the test tools.
.venv/installed-%: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --disable-pip-version-check --constraint constraints.txt --editable '.$(if $(filter-out serve,$*),[$*])'
	touch $@
