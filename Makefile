# Every target sets up what it needs. Python 3.11 or later is the only requirement.
PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: install demo test test-vllm test-engines test-system test-agents test-agents-long test-gpu lint bench goodput mixed headline fleet soak lock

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
	$(BIN)/python -m bench.compare --fronts bare limits cap gate --seeds 0 1 2

mixed: $(READY)
	$(BIN)/python -m bench.compare --workloads mixed --fronts bare priority gate --seeds 201 202 203

headline: $(READY)
	mkdir -p build
	$(BIN)/python -m bench.compare --workloads agents --presets agents --tiers 0 3 \
		--agents 8 16 24 32 48 64 80 96 128 --plot build/agents.png

fleet: $(READY)
	$(BIN)/python -m bench.compare --workloads agents --presets agents --duration 1600 \
		--agents 31 --fronts gate --seeds 0 1 2 3 4 5 6 7
	$(BIN)/python -m bench.compare --workloads agents --presets agents --duration 1600 \
		--agents 2000 --engines 64 --fronts gate sidecars

soak: $(READY)
	$(BIN)/python -m bench.soak

lock: $(READY)
	$(BIN)/uv pip compile --quiet pyproject.toml --extra otel --group dev --universal --python-version 3.11 \
		--no-header --no-annotate --output-file requirements.lock
