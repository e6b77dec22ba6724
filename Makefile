VENV ?= .venv
BIN := $(abspath $(VENV))/bin
READY := $(VENV)/.ready
export PATH := $(BIN):$(abspath $(VENV))/java/lib/jvm/bin:$(PATH)

.PHONY: setup demo test integration integration-services integration-models lint bench lock

setup: $(READY)

$(READY): .python-version pyproject.toml requirements.lock
	bash scripts/setup.sh $(VENV)
	touch $@

demo: setup
	$(BIN)/python demo/run.py

test: setup
	$(BIN)/pytest -q --numprocesses 2 --dist worksteal

# Most of these tests wait on one process at a time, so two halves run side by side.
integration: setup
	$(MAKE) --jobs 2 --output-sync integration-services integration-models

integration-services:
	$(BIN)/pytest -q -m "integration and not connect" tests/operations tests/storage
	$(BIN)/pytest -q -m connect

integration-models:
	$(BIN)/pytest -q -m integration --ignore tests/operations --ignore tests/storage

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: setup
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python -r benchmarks/requirements.txt
	$(BIN)/python benchmarks/run.py $(CASES)

# UPGRADE=1 takes new releases.
lock:
	uv pip compile --quiet --universal --python-version $$(cat .python-version) \
		$(if $(UPGRADE),--upgrade) --all-extras --group dev \
		--no-header --no-annotate pyproject.toml -o requirements.lock
