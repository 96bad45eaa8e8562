# Every target sets up what it needs. Python 3.11 or later is the only requirement.
PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: install demo test test-vllm test-engines test-system test-agents test-agents-long test-gpu lint bench goodput mixed headline soak lock

install: $(READY)

$(READY): pyproject.toml requirements.lock
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python \
		--requirement requirements.lock --editable .
	touch $@

demo: $(READY)
	$(BIN)/kvgate demo

test: $(READY)
	$(BIN)/pytest --quiet --numprocesses 2

test-vllm: $(READY)
	tests/weightless_vllm/install
	$(BIN)/pytest --quiet -m vllm

test-engines: $(READY)
	tests/weightless_vllm/install
	tests/cpu_engines/install-sglang
	$(BIN)/pytest --quiet -m engines --numprocesses 2 --dist loadfile

test-system: $(READY)
	$(BIN)/pytest --quiet -m system

test-agents: $(READY)
	tests/agent_tools/install
	$(BIN)/pytest --quiet -m agents

test-agents-long: $(READY)
	tests/agent_tools/install
	$(BIN)/pytest --quiet --capture no -m long_wait

test-gpu: $(READY)
	KVGATE_TEST_TORCH_PYTHON=$(PYTHON) $(BIN)/pytest --quiet -m gpu

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(READY)
	$(BIN)/python -m bench.proxy

goodput: $(READY)
	$(BIN)/python -m bench.goodput

mixed: $(READY)
	$(BIN)/python -m bench.mixed

headline: $(READY)
	$(BIN)/python -m bench.headline

soak: $(READY)
	$(BIN)/python -m bench.soak

lock: $(READY)
	$(BIN)/uv pip compile --quiet pyproject.toml --extra otel --group dev --universal --python-version 3.11 \
		--no-header --no-annotate --output-file requirements.lock
