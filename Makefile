PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# The release that the figures in docs/ were measured with. pyproject.toml admits a range.
TORCH ?= torch==2.13.0

.PHONY: demo test lint

demo: $(VENV)/installed
	$(BIN)/slipwarp demo

test: lint
	$(BIN)/pytest -q

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet "$(TORCH)"
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

# A MONAI Label server, which the tests use if it is there. It needs Python 3.11.
.label/start: $(VENV)/installed scripts/make_label_env.py
	$(BIN)/python scripts/make_label_env.py .label --share
