PYTHON ?= python3
BIN := .venv/bin
INSTALL = $(BIN)/uv pip install --quiet --system-certs --python $(BIN)/python -c constraints.txt
# With no NVIDIA driver, torch's CPU build saves 5 GB. It comes from PyTorch's own index, which
# `make TORCH_BUILD=` leaves alone. uv may not know a mirror that pip knows, so pip comes last.
TORCH_BUILD ?= $(if $(shell command -v nvidia-smi),,cpu)
LIGHT = $(if $(TORCH_BUILD),UV_HTTP_RETRIES=0 $(INSTALL) --torch-backend $(TORCH_BUILD),false)
install = $(LIGHT) -e $(1) 2>/dev/null || $(INSTALL) -e $(1) \
	|| $(BIN)/pip install --quiet -c constraints.txt -e $(1)

# uv leaves Python to compile each module when it is first imported, which must then be kept.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow lint docs bench

demo: .venv/core
	$(BIN)/histomark demo -o demo --overwrite

# One thread for each test process, since the processes already fill the cores.
test: .venv/ready
	OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -n auto --maxprocesses 4 --dist loadfile -m "not slow"

# The scripts that rebuild the papers' tables, in miniature.
test-slow: .venv/ready
	$(BIN)/pytest -m slow

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/ready
	$(BIN)/python docs/make_reference.py

# Rewrites the figures in docs/benchmarks.md. It takes an hour, and needs HISTOMARK_DATA.
# OpenVINO is only compared with. Its one further dependency is a telemetry client.
bench: .venv/ready .venv-peer/ready
	$(BIN)/pip install --quiet --no-deps openvino==2026.5.1
	$(BIN)/python -m benchmarks

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv==0.14.0

.venv/core: pyproject.toml constraints.txt | $(BIN)/uv
	$(call install,.)
	touch $@

.venv/ready: pyproject.toml constraints.txt | $(BIN)/uv
	$(call install,".[dev]")
	touch $@

# LazySlide and InstanSeg get their own environment, with the same torch and timm as ours.
.venv-peer/ready: constraints.txt
	$(PYTHON) -m venv .venv-peer
	.venv-peer/bin/pip install --quiet lazyslide==0.13.0 instanseg-torch==0.1.2 $$(grep -E '^(torch|timm)' constraints.txt)
	touch $@
