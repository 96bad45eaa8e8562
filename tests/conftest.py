"""Engines for tests: simulated ones on the test's own event loop, and real vLLM in a child process."""

import os
from contextlib import AsyncExitStack, ExitStack

import pytest

from kvgate_loadtest.engine.card import Card
from kvgate_loadtest.engine.server import EngineServer
from tests.support.gate import KeepAlives
from tests.support.valkey import Valkey
from tests.support.vllm import SERVERS

_VLLM_TEST_TIMEOUT_S = 1800


def pytest_collection_modifyitems(items):
    """Any test on a real engine may be the one that has to install and start it."""
    for item in items:
        is_real = item.get_closest_marker("vllm") or item.get_closest_marker("engines")
        if is_real and not item.get_closest_marker("timeout"):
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


@pytest.fixture
async def valkey():
    server = Valkey()
    await server.start()
    yield server
    await server.stop()


@pytest.fixture
def keep_alives(monkeypatch):
    return KeepAlives(monkeypatch)


@pytest.fixture(scope="session")
def vllm_servers(request, tmp_path_factory):
    """The servers that the selected tests use, by fixture. They all start at once, side by side."""
    used = {name for item in request.session.items for name in item.fixturenames}
    logs, servers = tmp_path_factory.mktemp("vllm"), {}
    with ExitStack() as stack:
        for name, server_at in SERVERS.items():
            if name in used and not _given_url(name):
                servers[name] = server_at(logs / f"{name}.log")
                stack.callback(servers[name].kill)
                servers[name].launch()
        yield servers


def _given_url(fixture_name):
    return os.environ.get(f"KVGATE_TEST_{fixture_name.upper()}")


@pytest.fixture(scope="session")
def vllm_url(vllm_servers):
    """The default server, which tests share and so must not kill."""
    return _given_url("vllm_url") or vllm_servers["vllm_url"].running().url


@pytest.fixture(scope="session")
def tools_vllm_url(vllm_servers):
    """A shared server that shows tools to the model, stores responses and reports its cache hits."""
    return _given_url("tools_vllm_url") or vllm_servers["tools_vllm_url"].running().url


@pytest.fixture
def tight_vllm(vllm_servers):
    """A server with a small pool, which a test may kill."""
    return vllm_servers["tight_vllm"].running()


@pytest.fixture
def tiered_vllm(vllm_servers):
    """A server with vLLM's own cache tier in host memory."""
    return vllm_servers["tiered_vllm"].running()


@pytest.fixture
def spare_vllm(vllm_servers):
    """A server for tests that need knobs of their own, or kill it. Call `running(**knobs)` first."""
    return vllm_servers["spare_vllm"]
