PYTHON ?= python3
DEVICE ?= cuda
BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(PATH)

.PHONY: setup test test-ci test-all test-trackers test-deepspeed test-paddlenlp test-onnx lint demo installs bench gpu

# An editable install is not compiled, and where bytecode is never written every process would compile it again.
setup: .venv/installed
	@$(BIN)/python -m compileall -q src

.venv/installed: pyproject.toml constraints.txt src/samerun.pth
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[train,ocr,paddle,dev]"
	touch $@

test: setup
	$(BIN)/python -m pytest --numprocesses 2 --dist worksteal

test-ci: setup
	$(BIN)/python -m pytest --numprocesses 2 --dist worksteal -m ci

test-all: setup
	$(BIN)/python -m pytest --numprocesses 2 --dist worksteal -m ""

# The trackers' clients have many dependencies, so they get an environment of their own. It takes the frameworks from .venv.
TRACKERS := clearml==2.1.12 comet_ml==3.59.1 mlflow-skinny==3.19.0 neptune==1.14.0.post2 neptune-scale==0.30.0 \
	swanlab==0.10.7 wandb==0.32.0
SITE_PACKAGES := -c "import sysconfig; print(sysconfig.get_path('purelib'))"

test-trackers: setup
	$(BIN)/python -m venv .venv/trackers
	.venv/trackers/bin/python -m pip install --quiet --editable . pytest $(TRACKERS)
	$(BIN)/python $(SITE_PACKAGES) > "$$(.venv/trackers/bin/python $(SITE_PACKAGES))/frameworks.pth"
	.venv/trackers/bin/python -m pytest tests/probe/test_trackers.py

# Once it is installed, transformers and Accelerate import DeepSpeed, so it is kept apart from the other tests.
test-deepspeed: setup
	$(BIN)/python -m venv .venv/deepspeed
	$(BIN)/python $(SITE_PACKAGES) > "$$(.venv/deepspeed/bin/python $(SITE_PACKAGES))/frameworks.pth"
	.venv/deepspeed/bin/python -m pip install --quiet --constraint constraints.txt --editable . deepspeed==0.20.4
	.venv/deepspeed/bin/python -m pytest -m slow tests/probe/test_deepspeed.py

# PaddleNLP needs an older huggingface_hub than transformers does, so the tests run in .venv and only call this Python.
# It declares many more dependencies than it imports, so those that it does import are listed here.
PADDLENLP_IMPORTS := aistudio-sdk==0.2.6 colorama colorlog datasets==3.6.0 fastapi huggingface_hub==0.36.2 jieba \
	requests sentencepiece seqeval six uvicorn

test-paddlenlp: setup
	$(BIN)/python -m venv .venv/paddlenlp
	$(BIN)/python $(SITE_PACKAGES) > "$$(.venv/paddlenlp/bin/python $(SITE_PACKAGES))/frameworks.pth"
	.venv/paddlenlp/bin/python -m pip install --quiet --no-warn-conflicts --editable . $(PADDLENLP_IMPORTS)
	.venv/paddlenlp/bin/python -m pip install --quiet --no-deps paddlenlp==2.8.1
	PADDLENLP_PYTHON="$(CURDIR)/.venv/paddlenlp/bin/python" $(BIN)/python -m pytest -m slow tests/checkpoints/test_real_paddlenlp.py

test-onnx: setup
	$(BIN)/python -m venv .venv/onnx
	$(BIN)/python $(SITE_PACKAGES) > "$$(.venv/onnx/bin/python $(SITE_PACKAGES))/frameworks.pth"
	.venv/onnx/bin/python -m pip install --quiet --constraint constraints.txt --editable . onnx==1.24.0 onnxscript==0.7.2 \
		onnxruntime==1.32.0
	.venv/onnx/bin/python -m pytest -m slow tests/tasks/test_onnx.py

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

demo: setup
	@sh examples/demo.sh

installs:
	$(PYTHON) scripts/check_installs.py

bench: setup
	$(BIN)/python benchmarks/figures.py $(ONLY)

# A machine with a GPU has its own build of torch, and often no network. So its Python is used as it is, where it can be.
gpu:
	@$(PYTHON) -c "import torch, psutil, safetensors, typer, xxhash" 2>/dev/null && python="$(PYTHON)" || \
		{ $(MAKE) setup && python="$(BIN)/python"; } && \
		"$$python" -m compileall -q src && "$$python" scripts/gpu --device $(DEVICE) $(ONLY)
