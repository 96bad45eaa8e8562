"""Engines for tests: simulated ones on the test's own event loop, and real vLLM in a child process."""

import os
from contextlib import AsyncExitStack, ExitStack, contextmanager

import pytest

from kvgate_loadtest.engine.card import Card
from kvgate_loadtest.engine.server import EngineServer
from tests.support.vllm import Vllm

_VLLM_TEST_TIMEOUT_S = 1800


def pytest_collection_modifyitems(items):
    """Any test on real vLLM may be the one that has to install and start it."""
    for item in items:
        if item.get_closest_marker("vllm") and not item.get_closest_marker("timeout"):
            item.add_marker(pytest.mark.timeout(_VLLM_TEST_TIMEOUT_S))


@pytest.fixture
async def start_engine():
    """`await start_engine(card, **options)` gives a running `EngineServer`."""
    async with AsyncExitStack() as stack:

        async def start(card=None, speed=200, **options):
            return await stack.enter_async_context(EngineServer(card or Card(), speed=speed, **options))

        yield start


@pytest.fixture
async def engine(start_engine):
    return await start_engine()


@contextmanager
def _vllm_starter(tmp_path_factory):
    with ExitStack() as stack:

        def start(*flags, wait=True, **knobs):
            server = Vllm(tmp_path_factory.mktemp("vllm") / "server.log", *flags, **knobs)
            stack.callback(server.kill)
            server.launch()
            if wait:
                server.wait_until_ready()
            return server

        yield start


@pytest.fixture
def start_vllm(tmp_path_factory):
    """`start_vllm(*flags, **knobs)` gives a `Vllm` of the test's own, after about a minute."""
    with _vllm_starter(tmp_path_factory) as start:
        yield start


@pytest.fixture(scope="session")
def vllm_url(tmp_path_factory):
    """The default server, which tests share and so must not kill."""
    if url := os.environ.get("KVGATE_TEST_VLLM_URL"):
        yield url
        return
    with _vllm_starter(tmp_path_factory) as start:
        yield start().url
