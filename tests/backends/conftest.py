import asyncio
from contextlib import AsyncExitStack
from random import Random

import aiohttp
import pytest

from kvgate.backends import monitor
from kvgate.backends.control import Control, new_session
from kvgate.backends.discovery import adapter_for
from kvgate.backends.fleet import Fleet
from kvgate.backends.settings import BackendSettings, EngineSettings
from kvgate_policies.scheduler import Scheduler
from kvgate_policies.settings import Settings


class Witness(Scheduler):
    """The real scheduler, remembering what the fleet told it."""

    def __init__(self):
        super().__init__(Settings(), Random(0))
        self.opened, self.limits, self.readings = {}, {}, []

    def open_endpoint(self, pool_id, pool, now_s):
        self.opened[pool_id] = pool
        super().open_endpoint(pool_id, pool, now_s)

    def close_endpoint(self, pool_id, now_s):
        self.opened.pop(pool_id, None)
        super().close_endpoint(pool_id, now_s)

    def limit_scratch(self, pool_id, limits):
        self.limits[pool_id] = limits
        super().limit_scratch(pool_id, limits)

    def observe(self, pool_id, reading, now_s):
        self.readings.append((pool_id, reading))
        super().observe(pool_id, reading, now_s)


class Watched:
    def __init__(self):
        self.scheduler = Witness()
        self.hung = []
        self._changed = asyncio.Event()
        self.fleet = Fleet(
            self.scheduler, changed=self._changed.set, hung=lambda each, _: self.hung.append(each)
        )

    @property
    def backend(self):
        return next(iter(self.fleet.backends.values()))

    @property
    def status(self):
        return self.backend.status()

    async def until(self, condition):
        """Wait for a condition that an event for the scheduler brings about."""
        async with asyncio.timeout(30):
            while not condition():
                self._changed.clear()
                await self._changed.wait()

    async def looks_until(self, condition):
        """Wait for a condition that the scheduler never hears of."""
        async with asyncio.timeout(30):
            while not condition():
                await self.backend.monitor.refresh()


@pytest.fixture
def quick_monitor(monkeypatch):
    monkeypatch.setattr(monitor, "SCRAPE_INTERVAL_S", 0.03)
    monkeypatch.setattr(monitor, "IDLE_INTERVAL_S", 0.06)


@pytest.fixture
async def serve():
    async with AsyncExitStack() as stack:
        yield stack.enter_async_context


@pytest.fixture
async def watch(quick_monitor):
    """`await watch(url_or_settings, ..., **engine)` gives a running fleet whose backends are up."""
    async with AsyncExitStack() as stack:

        async def start(*backends, wait=True, **engine):
            watched = Watched()
            await stack.enter_async_context(watched.fleet)
            settings = [BackendSettings(each) if isinstance(each, str) else each for each in backends]
            await watched.fleet.configure(settings, EngineSettings(**engine))
            if wait:
                await watched.until(lambda: all(each.up for each in watched.fleet.backends.values()))
            return watched

        yield start


@pytest.fixture
async def measure(serve):
    """Serves a stub, and gives its adapter and what that discovered."""
    async with AsyncExitStack() as stack:

        async def start(stub):
            control = Control(await stack.enter_async_context(new_session()), (await serve(stub)).url)
            adapter = await adapter_for(control, EngineSettings())
            return adapter, await adapter.discover()

        yield start


@pytest.fixture
async def occupy():
    """`await occupy(engine, watched)` starts an answer that goes on until the test ends."""
    async with aiohttp.ClientSession() as session:
        streams = []

        async def start(engine, watched):
            body = {
                "model": engine.model,
                "prompt": "a",
                "max_tokens": 30_000,
                "ignore_eos": True,
                "stream": True,
            }
            streams.append(await session.post(f"{engine.url}/v1/completions", json=body))
            await watched.until(lambda: watched.status.readings[0].running)

        yield start
