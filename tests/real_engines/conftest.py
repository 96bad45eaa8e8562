"""The official engines, computing real tokens on the CPU. `KVGATE_TEST_<NAME>_URL` names a running one."""

import os
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.server.conftest import start_gate, workers  # noqa: F401
from tests.support.vllm import MODEL, EngineProcess

_LAUNCHERS = Path(__file__).parent.parent / "cpu_engines"
_COMMANDS = {
    "sglang": ("serve-sglang", MODEL, "--enable-metrics", "--enable-cache-report"),
    "cpu_vllm": ("serve-vllm", MODEL, "--max-model-len", 2048, "--enable-prompt-tokens-details"),
    "embedder": ("serve-vllm", "sentence-transformers/all-MiniLM-L6-v2"),
    "reranker": ("serve-vllm", "cross-encoder/ms-marco-MiniLM-L6-v2"),
    "whisper": ("serve-vllm", "openai/whisper-tiny"),
    "vision": (
        "serve-vllm",
        "HuggingFaceTB/SmolVLM-256M-Instruct",
        "--max-model-len",
        2048,
        "--skip-mm-profiling",
    ),
}


@pytest.fixture(scope="session")
def serving(tmp_path_factory):
    """`with serving(name) as url`. Each takes gigabytes, so none outlives the tests that need it."""
    logs = tmp_path_factory.mktemp("engines")

    @contextmanager
    def serve(name):
        if url := os.environ.get(f"KVGATE_TEST_{name.upper()}_URL"):
            yield url
            return
        script, *arguments = _COMMANDS[name]
        engine = EngineProcess(_LAUNCHERS / script, logs / f"{name}.log", *arguments)
        engine.launch()
        try:
            engine.wait_until_ready()
            yield engine.url
        finally:
            engine.kill()

    return serve
