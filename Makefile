PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# The release that the figures in docs/ were measured with. pyproject.toml admits a range.
TORCH ?= torch==2.13.0

.PHONY: demo test lint gpu-check gpu-train

demo: $(VENV)/installed
	$(BIN)/slipwarp demo

# Two processes of one thread each finish sooner than one of two.
test: lint
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist loadfile

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# With a GPU, the tests run on it.
gpu-check: $(VENV)/installed
	$(BIN)/python -c "import torch; torch.zeros(1, device='cuda')"
	$(BIN)/pytest -q
	$(BIN)/python scripts/time_gpu.py --model lung
	$(BIN)/python scripts/time_gpu.py --model body
	$(BIN)/python scripts/time_training_step.py --device cuda

# Goes on from the shipped weights: make gpu-train LUNG_DATA=folder BODY_DATA=folder [MINUTES=60] [WORKERS=12]
MINUTES ?= 60
WORKERS ?= 12
TRAIN = $(BIN)/python -m monai.bundle run training --device cuda --minutes $(MINUTES) --workers $(WORKERS) --epochs 10000
gpu-train: $(VENV)/installed
	$(TRAIN) --config_file configs/lung/train.json --weights models/lung/model.pt --batch_size 4 \
		--dataset_dir "$(or $(LUNG_DATA),$(error Give LUNG_DATA))"
	$(TRAIN) --config_file configs/body/train.json --weights models/body/model.pt --organ_epochs 10000 \
		--dataset_dir "$(or $(BODY_DATA),$(error Give BODY_DATA))"

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet "$(TORCH)"
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

# A MONAI Label server, which the tests use if it is there. It needs Python 3.11.
.label/start: $(VENV)/installed scripts/make_label_env.py
	$(BIN)/python scripts/make_label_env.py .label --share
