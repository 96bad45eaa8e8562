"""Puts the gate together, starts it, reloads it and stops it.

async with Gate(config) as gate:
    await gate.wait_ready()
    ...  # Send requests to gate.url.
"""

import asyncio
import os
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AsyncExitStack, suppress
from time import monotonic
from typing import Self

from aiohttp import web
from msgspec import structs

from kvgate.backends.control import is_loopback
from kvgate.config.errors import ConfigError
from kvgate.config.schema import Config
from kvgate.coordinator.coordinator import Coordinator, running
from kvgate.coordinator.counters import Counters
from kvgate.coordinator.desk import Desk
from kvgate.server.channel import ChannelClosed
from kvgate.server.pool import WorkerPool
from kvgate.server.ports import bind, drop_stalled_peers, url_of
from kvgate.telemetry.admin import admin_app
from kvgate.worker.keys import Accounts
from kvgate.worker.listener import tls_context
from kvgate.worker.worker import LAST_WORDS_S, Worker

_FIXED_AT_START = ("host", "port", "admin_host", "admin_port", "idle_timeout_s", "workers")
_DRAIN_POLL_S = 0.05
_ANSWER_S = 5 * LAST_WORDS_S
"""How long a worker is waited for, when it is told to reload or to stop."""


class Gate:
    url: str
    admin_url: str

    def __init__(self, config: Config, environ: Mapping[str, str] = os.environ) -> None:
        """Needs a running loop. This, entering and `reload` raise `ConfigError`."""
        require_backends(config)
        self._environ = environ
        self._accounts = Accounts(config.tenants, environ)
        self._has_tls = tls_context(config.server) is not None
        self._coordinator = coordinator = Coordinator(config)
        self.scheduler, self.driver = coordinator.scheduler, coordinator.driver
        self.fleet, self.telemetry = coordinator.fleet, coordinator.telemetry
        self._own_workers: list[Worker] = []
        self._pool: WorkerPool | None = None
        self._cleanup = AsyncExitStack()

    async def __aenter__(self) -> Self:
        async with AsyncExitStack() as cleanup:
            await cleanup.enter_async_context(self._coordinator)
            open_main_port = self._serve_here if self.config.server.workers == 1 else self._serve_by_pool
            server = self._server = await open_main_port(cleanup)
            drop_stalled_peers(server, self.config.timeouts.slow_client_s)
            self.url = url_of(server, "https" if self._has_tls else "http")
            await self._open_admin_port(cleanup)
            self._cleanup = cleanup.pop_all()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        """Ends whatever is still running with an error. To let it finish, `drain` first."""
        await self._cleanup.aclose()

    @property
    def config(self) -> Config:
        return self._coordinator.config

    @property
    def workers(self) -> list[Worker]:
        return self._pool.workers if self._pool else self._own_workers

    async def wait_ready(self) -> None:
        await self._coordinator.ready.wait()

    async def drain(self) -> None:
        """Turn away all that has not started, and give the rest and the log until the deadline to finish."""
        self._coordinator.turn_away()
        deadline_s = monotonic() + (timeout_s := self.config.server.shutdown_timeout_s)
        self.scheduler.hand_over(monotonic(), timeout_s)
        await self._ask_workers(lambda worker: worker.drain(), timeout_s)
        # What the scheduler still has by now are background responses.
        while (self.driver.senders or self.telemetry.is_writing_log) and monotonic() < deadline_s:  # noqa: ASYNC110
            await asyncio.sleep(_DRAIN_POLL_S)

    async def reload(self, config: Config) -> list[str]:
        """Take a new config, or none of it. Returns the changed keys that need a restart."""
        require_backends(config)
        old, fixed = self.config.server, [*_FIXED_AT_START]
        accounts = Accounts(config.tenants, self._environ)
        if (tls_context(config.server) is not None) != self._has_tls:
            fixed += ["tls_cert_file", "tls_key_file"]
        kept = {key: was for key in fixed if (was := getattr(old, key)) != getattr(config.server, key)}
        config = structs.replace(config, server=structs.replace(config.server, **kept))
        await self._coordinator.configure(config)
        if self._pool:
            self._pool.configure(config, accounts)
        for worker in self.workers:
            worker.configure(config, accounts)
            if config.server.tls_cert_file:
                worker.load_certificate(config.server.tls_cert_file, config.server.tls_key_file)
        drop_stalled_peers(self._server, config.timeouts.slow_client_s)
        await self._ask_workers(lambda worker: worker.catch_up(), _ANSWER_S)
        return [f"server.{key}" for key in kept]

    async def _serve_here(self, cleanup: AsyncExitStack) -> asyncio.Server:
        desk, settings = Desk(self._coordinator, counters := Counters()), self.config.server
        worker = Worker(desk, counters, self.config, self._accounts, tls_context(settings))
        self._own_workers = [worker]
        desk.attach(worker)
        cleanup.push_async_callback(self._stop_workers)
        server = await bind(worker.listener, settings.host, settings.port, "--port", worker.tls)
        cleanup.callback(server.close)
        await server.start_serving()
        return server

    async def _serve_by_pool(self, cleanup: AsyncExitStack) -> asyncio.Server:
        server = await bind(asyncio.Protocol, self.config.server.host, self.config.server.port, "--port")
        cleanup.callback(server.close)
        self._pool = WorkerPool(self._coordinator, self.config, self._accounts)
        await cleanup.enter_async_context(self._pool)
        self.telemetry.registry.register(self._pool.metrics)
        cleanup.push_async_callback(self._stop_workers)
        for bound in server.sockets:
            port = cleanup.enter_context(bound.dup())
            port.setblocking(False)
            await cleanup.enter_async_context(running(self._pool.accept(port)))
        return server

    async def _stop_workers(self) -> None:
        self._coordinator.turn_away(even_committed=True)
        await self._ask_workers(lambda worker: worker.stop(), _ANSWER_S)

    async def _ask_workers(self, ask: Callable[[Worker], Awaitable[None]], timeout_s: float) -> None:
        async def ask_one(worker: Worker) -> None:
            with suppress(ChannelClosed, TimeoutError):
                async with asyncio.timeout(timeout_s):
                    await ask(worker)

        await asyncio.gather(*map(ask_one, self.workers))

    async def _open_admin_port(self, cleanup: AsyncExitStack) -> None:
        settings = self.config.server
        port = settings.admin_port
        if port is None:
            port = settings.port + 1 if settings.port else 0
        runner = web.AppRunner(
            admin_app(self.telemetry, loopback_only=is_loopback(settings.admin_host)),
            access_log=None,
            keepalive_timeout=settings.idle_timeout_s,
            shutdown_timeout=LAST_WORDS_S,
        )
        await runner.setup()
        cleanup.push_async_callback(runner.cleanup)
        assert runner.server is not None
        server = await bind(runner.server, settings.admin_host, port, "--admin-port")
        cleanup.callback(server.close)
        await server.start_serving()
        self.admin_url = url_of(server)


def require_backends(config: Config) -> None:
    if not config.backends:
        raise ConfigError("backends", "none is given. Name one, as in --backend http://127.0.0.1:8000")
