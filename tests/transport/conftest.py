import asyncio
import ssl
from importlib.util import find_spec

import aiohttp
import pytest
import trustme

from kvgate.transport.upstream import Upstream
from tests.transport.wire import Backend, Proxy


def pytest_asyncio_loop_factories(config, item):
    """The two loops differ in how they buffer, pause and close."""
    if find_spec("uvloop") is None:
        return {"asyncio": asyncio.SelectorEventLoop}
    import uvloop

    return {"asyncio": asyncio.SelectorEventLoop, "uvloop": uvloop.new_event_loop}


@pytest.fixture(autouse=True)
def nothing_fails_in_a_callback(caplog):
    yield
    assert [record.getMessage() for record in caplog.get_records("call") if record.levelname == "ERROR"] == []


@pytest.fixture(scope="session")
def tls():
    """A server's context, and a client's that trusts it."""
    authority = trustme.CA()
    server, client = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    authority.issue_cert("127.0.0.1").configure_cert(server)
    authority.configure_trust(client)
    return server, client


@pytest.fixture
def secure():
    """Parametrize this to put TLS on both sides of the proxy."""
    return False


@pytest.fixture
async def backend(secure, tls):
    backend = await Backend().start(tls[0] if secure else None)
    yield backend
    backend.close()


@pytest.fixture
async def upstream(backend, tls):
    upstream = Upstream(backend.url, tls=tls[1])
    yield upstream
    upstream.close()


@pytest.fixture
async def proxy(upstream, secure, tls):
    proxy = await Proxy().start(upstream, tls[0] if secure else None)
    yield proxy
    await proxy.runner.cleanup()


@pytest.fixture
async def client(proxy, tls):
    async with aiohttp.ClientSession(proxy.url, connector=aiohttp.TCPConnector(ssl=tls[1])) as session:
        yield session
