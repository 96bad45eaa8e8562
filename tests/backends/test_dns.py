"""Backends that come and go with a name's addresses."""

import asyncio
import logging
import socket
import ssl
import threading

import pytest
import trustme

from kvgate.backends import dns
from kvgate.backends.settings import BackendSettings
from kvgate.server.runtime import fastest_loop
from kvgate.transport.errors import NotSent
from kvgate.transport.upstream import Upstream
from kvgate_loadtest.engine.server import EngineServer
from tests.server.client import begin, completion, generations, get, send
from tests.support.gate import eventually, gate_config, running_gate

NAME = "engines.test"


class Resolver:
    """Answers for `NAME` with a list of addresses, or fails with an error number."""

    def __init__(self):
        self.answer = socket.EAI_NONAME
        self.threads = []
        self._system = socket.getaddrinfo

    def getaddrinfo(self, host, *rest):
        if host != NAME:
            return self._system(host, *rest)
        answer = self.answer
        self.threads.append(threading.current_thread())
        if isinstance(answer, int):
            raise socket.gaierror(answer, "no answer")
        return [record for address in answer for record in self._system(address, *rest)]

    async def gives(self, answer):
        """Return once the gate has acted on it, which it has if it asks again."""
        self.answer, asked = answer, len(self.threads)
        await eventually(lambda: len(self.threads) > asked + 2)


@pytest.fixture
def resolver(monkeypatch, quick_monitor):
    resolver = Resolver()
    monkeypatch.setattr(socket, "getaddrinfo", resolver.getaddrinfo)
    monkeypatch.setattr(dns, "LOOK_UP_INTERVAL_S", 0.01)
    return resolver


@pytest.fixture
async def twins(start_engine):
    """Two engines on one port, and the URL that stands for them."""
    first = await start_engine()
    return first, await start_engine(host="127.0.0.2", port=first.port), f"dns+http://{NAME}:{first.port}"


async def until_up(gate, *engines):
    urls = {engine.url for engine in engines}
    await eventually(lambda: {name for name, each in gate.fleet.backends.items() if each.up} == urls)


async def test_a_backend_that_vanishes_finishes_what_it_has_and_is_logged(resolver, twins, caplog):
    old, new, url = twins
    caplog.set_level(logging.INFO)
    resolver.answer = [old.host]
    async with running_gate(url) as gate:
        old.pause()
        running = begin(gate)
        await old.until(lambda: old.waiting)
        await resolver.gives([new.host])
        await until_up(gate, new)
        assert (await send(gate)).status == 200
        assert "drained" not in caplog.text

        old.resume()
        assert (await running).status == 200
        await eventually(lambda: list(gate.fleet.backends) == [new.url])
    assert f"{old.url} was removed, and has drained" in caplog.text
    assert (len(generations(old)), len(generations(new))) == (1, 1)
    assert threading.main_thread() not in resolver.threads


async def test_a_failed_look_up_changes_nothing_and_is_logged_once(resolver, twins, caplog):
    first, second, url = twins
    resolver.answer = [first.host, second.host]
    async with running_gate(url) as gate:
        await resolver.gives(socket.EAI_AGAIN)
        assert [backend.up for backend in gate.fleet.backends.values()] == [True, True]
    assert caplog.text.count("cannot be looked up") == 1


async def test_a_gate_starts_with_no_address_and_serves_when_one_comes(resolver, twins):
    engine, _, url = twins
    async with running_gate(url, wait=False) as gate:
        await resolver.gives(socket.EAI_NONAME)
        assert [(await get(gate, path)).status for path in ("/health", "/ready")] == [200, 503]
        assert [(await get(gate.admin_url, path)).status for path in ("/status", "/metrics")] == [200, 200]
        assert (await send(gate)).code == "no_backend"
        await resolver.gives([engine.host])
        await gate.wait_ready()
        assert (await send(gate)).status == 200


async def test_a_reload_keeps_the_addresses_and_can_drop_the_name(resolver, twins):
    first, second, url = twins
    resolver.answer = [first.host]
    async with running_gate(url) as gate:
        await resolver.gives(socket.EAI_AGAIN)
        await gate.reload(gate_config({"url": url, "engine": {"max_num_seqs": 3}}))
        backend = gate.fleet.backends[first.url]
        assert (backend.up, backend.engine.max_num_seqs) == (True, 3)
        await gate.reload(gate_config(second))
        await until_up(gate, second)
        assert not [task for task in asyncio.all_tasks() if task.get_coro().__name__ == "_follow"]


async def test_an_engine_counts_once_however_it_is_reached(resolver, twins):
    first, second, url = twins
    resolver.answer = [first.host, second.host, "::1"]
    async with running_gate(first, url) as gate:
        await until_up(gate, first, second)
        assert len(gate.fleet.backends) == 2
        await resolver.gives(socket.EAI_NONAME)
        await until_up(gate, first)


@pytest.fixture
def certified(tmp_path):
    """`certified(name)` gives a server's context, and the file of the authority behind it."""

    def issue(name):
        authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        authority.issue_cert(name).configure_cert(context)
        authority.cert_pem.write_to_path(tmp_path / "ca.pem")
        return context, str(tmp_path / "ca.pem")

    return issue


@pytest.mark.parametrize(("subject", "status"), [(NAME, 200), ("other.test", 503), ("127.0.0.1", 503)])
async def test_a_certificate_must_be_for_the_name(resolver, start_engine, certified, subject, status):
    context, ca_file = certified(subject)
    engine = await start_engine(ssl=context)
    resolver.answer = [engine.host]
    backend = {"url": f"dns+https://{NAME}:{engine.port}", "ca_file": ca_file}
    async with running_gate(backend, wait=False) as gate:
        await eventually(lambda: any(each.up or "certificate" in each.reason for each in gate.fleet.status()))
        assert (await send(gate, body=completion())).status == status


def test_the_name_is_verified_on_the_loop_that_serve_uses(certified):
    context, ca_file = certified(NAME)

    async def ask_as(name):
        async with EngineServer(ssl=context) as engine:
            tls = dns.verifying_as(name, ssl.create_default_context(cafile=ca_file))
            with await Upstream(engine.url, tls=tls).send("GET", "/health", {}) as reply:
                return reply.status

    with asyncio.Runner(loop_factory=fastest_loop) as runner:
        assert runner.run(ask_as(NAME)) == 200
        with pytest.raises(NotSent, match="TLS"):
            runner.run(ask_as("other.test"))


@pytest.mark.parametrize(
    ("url", "address", "base_url"),
    [
        ("dns+http://engines:8000/v1", "10.0.0.1", "http://10.0.0.1:8000"),
        ("dns+https://engines/llama/", "fd00::1", "https://[fd00::1]/llama"),
    ],
)
def test_an_address_takes_the_place_of_the_host_alone(url, address, base_url):
    assert BackendSettings(url).at(address).base_url == base_url


@pytest.mark.parametrize(
    "url", ["dns+engines:8000", "dns+http://:8000", "dns+dns+http://a", "dns+http://a..b", "dns+http://u:p@a"]
)
def test_a_bad_name_is_refused(url):
    with pytest.raises(ValueError, match="must look like"):
        BackendSettings(url)


async def test_a_model_scaled_to_nothing_is_unavailable_and_not_unknown(resolver, twins, start_engine):
    engine, _, url = twins
    other = await start_engine(model="other")
    resolver.answer = [engine.host]
    async with running_gate(url, other) as gate:
        await until_up(gate, engine, other)
        await resolver.gives(socket.EAI_NONAME)
        await eventually(lambda: len(gate.fleet.backends) == 1)
        asked = [await send(gate, body=completion(model=name)) for name in ("simulated", "other", "typo")]
    assert [answer.status for answer in asked] == [503, 200, 404]
