PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: install demo test lint crash-check bench gpu-check clean

install: $(READY)

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev,all]'
	touch $@

# INPUT reaches the shell through the environment, so any file name is safe.
demo: export DEMO_INPUT := $(value INPUT)
demo: $(READY)
	if [ -n "$$DEMO_INPUT" ]; then set -- --input="$$DEMO_INPUT"; else set -- --dataset python-docs; fi; \
	$(BIN)/rnnlm preprocess "$$@" --output-h5 data/demo.h5 --test-frac 0
	$(BIN)/rnnlm train --input-h5 data/demo.h5 --checkpoint-name models/demo \
		--preset tuned --time-budget 60 --print-every 100
	$(BIN)/rnnlm sample --checkpoint models/demo_best --length 1000 --temperature 0.7

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint
	OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal

crash-check: $(READY)
	$(BIN)/python -m tests.crashes random 200

bench: $(READY)
	$(BIN)/python -m benchmarks $(ARGS)

# On $(PYTHON) as it is, with no network. It needs rnnlm's dependencies, Triton, pytest and hypothesis.
gpu-check:
	$(PYTHON) -c "import sys, torch; sys.exit(None if torch.cuda.is_available() else 'no CUDA GPU')"
	$(PYTHON) -m pytest tests/test_gpu.py tests/test_placement.py -k 'not meta'; tested=$$?; \
	$(PYTHON) -m benchmarks.gpu $(ARGS) && exit $$tested

clean:
	rm -rf .venv build dist .*_cache .hypothesis
