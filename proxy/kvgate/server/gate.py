"""Puts the gate together, starts it, reloads it and stops it.

async with Gate(config) as gate:
    await gate.wait_ready()
    ...  # Send requests to gate.url.
"""

import asyncio
import os
from collections.abc import Mapping
from contextlib import AsyncExitStack
from random import Random
from time import monotonic
from typing import Self

from aiohttp import web
from msgspec import structs

from kvgate.backends.backend import Backend
from kvgate.backends.control import is_loopback
from kvgate.backends.fleet import Fleet
from kvgate.config.errors import ConfigError
from kvgate.config.schema import Config
from kvgate.limits.tenants import TenantLimits
from kvgate.protocol.dialect import Dialect
from kvgate.protocol.errors import GateError
from kvgate.server.body import Intake
from kvgate.server.connections import Connections
from kvgate.server.engine_metrics import engine_metrics
from kvgate.server.forwarding import Forwarder
from kvgate.server.handler import Handler
from kvgate.server.keys import Accounts
from kvgate.server.listener import Listener, drop_stalled_peers, listen, tls_context, url_of
from kvgate.server.models import ModelCatalog
from kvgate.server.refusals import SHUTTING_DOWN, error_response, no_backend, out_of_descriptors
from kvgate.server.stored import StoredResponses
from kvgate.telemetry.admin import admin_app
from kvgate.telemetry.hub import Telemetry
from kvgate.telemetry.tracing import BadTracingVariable
from kvgate.tokenize.estimator import Estimator
from kvgate_policies.driver import Driver
from kvgate_policies.scheduler import Scheduler
from kvgate_policies.settings import Policy

_FIXED_AT_START = ("host", "port", "admin_host", "admin_port", "idle_timeout_s")
_LAST_WORDS_S = 1.0
_DRAIN_POLL_S = 0.05


class Gate:
    url: str
    admin_url: str

    def __init__(self, config: Config, environ: Mapping[str, str] = os.environ) -> None:
        """Needs a running loop. This, entering and `reload` raise `ConfigError`."""
        require_backends(config)
        self.config = config
        self._environ = environ
        accounts = Accounts(config.tenants, environ)
        self._tls = tls_context(config.server)
        self._ready = asyncio.Event()
        self._cleanup = AsyncExitStack()

        self.scheduler = Scheduler(config.admission, Random())
        self.driver = Driver(self.scheduler, monotonic, asyncio.get_running_loop().call_later)
        self.fleet = Fleet(self.scheduler, changed=self._on_fleet_change, hung=self._on_hang)
        try:
            self.telemetry = Telemetry(
                config.admission,
                config.log,
                lambda sought: self.scheduler.report(monotonic(), sought),
                self.fleet,
            )
        except OSError as error:
            raise _bad_log_file(error) from None
        except BadTracingVariable as error:
            raise ConfigError("OTEL_* variables", str(error)) from None
        self.limits = TenantLimits()
        self.telemetry.limit_store_is_up = self.limits.store_is_up
        self.intake = Intake(config.server)
        self._estimator = Estimator(config.pricing)
        self._models = ModelCatalog(self.fleet, self._estimator)
        self._connections = Connections(self.fleet, config.timeouts)
        stored = StoredResponses(self._connections)
        self._forwarder = Forwarder(self.driver, self.fleet, self._connections, self._estimator, stored)
        self._handler = Handler(
            accounts=accounts,
            intake=self.intake,
            fleet=self.fleet,
            models=self._models,
            estimator=self._estimator,
            stored=stored,
            connections=self._connections,
            forwarder=self._forwarder,
            limits=self.limits,
            telemetry=self.telemetry,
        )
        self._handler.observing = self._forwarder.waiting_room.observing = config.policy is Policy.OBSERVE
        self._handler.opened_routes = config.routes.opened()
        self.listener = Listener(self._answer, self._connections.in_flight, config.server)

    async def __aenter__(self) -> Self:
        async with AsyncExitStack() as cleanup:
            cleanup.callback(self.telemetry.close)
            cleanup.callback(self._estimator.close)
            cleanup.push_async_callback(self.limits.close)
            await self.limits.configure(self.config.limits)
            await cleanup.enter_async_context(self.fleet)
            await self._configure_fleet(self.config)
            cleanup.callback(self._connections.close)
            cleanup.push_async_callback(self._forwarder.close)
            cleanup.push_async_callback(_cancel, asyncio.create_task(self.telemetry.run()))
            await self._open_main_port(cleanup)
            await self._open_admin_port(cleanup)
            self._cleanup = cleanup.pop_all()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        """Ends whatever is still running with an error. To let it finish, `drain` first."""
        await self._cleanup.aclose()

    async def wait_ready(self) -> None:
        await self._ready.wait()

    async def drain(self) -> None:
        """Turn away all that has not started, and give the rest and the log until the deadline to finish."""
        self._forwarder.draining = self.telemetry.draining = True
        self.driver.refuse_unsent()
        self.scheduler.hand_over(monotonic(), self.config.server.shutdown_timeout_s)
        deadline_s = monotonic() + self.config.server.shutdown_timeout_s
        await self.listener.wait_until_idle(self.config.server.shutdown_timeout_s)
        # What the scheduler still has by now are background responses.
        while (self.driver.senders or self.telemetry.is_writing_log) and monotonic() < deadline_s:  # noqa: ASYNC110
            await asyncio.sleep(_DRAIN_POLL_S)

    async def reload(self, config: Config) -> list[str]:
        """Take a new config, or none of it. Returns the changed keys that need a restart."""
        require_backends(config)
        old, fixed = self.config, [*_FIXED_AT_START]
        accounts = Accounts(config.tenants, self._environ)
        if (tls_context(config.server) is None) != (self._tls is None):
            fixed += ["tls_cert_file", "tls_key_file"]
        kept = {key: was for key in fixed if (was := getattr(old.server, key)) != getattr(config.server, key)}
        config = structs.replace(config, server=structs.replace(config.server, **kept))
        try:
            self.telemetry.configure(config.admission, config.log)
            await self._configure_fleet(config)
        except OSError as error:
            raise _bad_log_file(error) from None
        except ConfigError:
            self.telemetry.configure(old.admission, old.log)
            raise

        await self.limits.configure(config.limits)
        self.config = config
        if self._tls is not None and config.server.tls_cert_file and "tls_cert_file" not in kept:
            self._tls.load_cert_chain(config.server.tls_cert_file, config.server.tls_key_file, password="")
        self.fleet.clear_quarantine()
        self._handler.accounts = accounts
        self._handler.opened_routes = config.routes.opened()
        self._handler.observing = self._forwarder.waiting_room.observing = config.policy is Policy.OBSERVE
        self.intake.settings = config.server
        self._estimator.configure(config.pricing)
        self._connections.configure(config.timeouts)
        self.scheduler.configure(config.admission, monotonic())
        self.driver.schedule()
        return [f"server.{key}" for key in kept]

    async def _answer(self, http: web.BaseRequest) -> web.StreamResponse:
        if self.config.server.engine_metrics and (http.method, http.path) == ("GET", "/metrics"):
            return await engine_metrics(http, self.fleet, self.telemetry)
        refusal = None
        if self._forwarder.draining:
            refusal = GateError.from_refusal(SHUTTING_DOWN)
        elif self.listener.is_full:
            refusal = out_of_descriptors()
        is_ping = http.path == "/ping" and http.method in ("GET", "HEAD", "POST")  # SageMaker's /ready
        if not is_ping and (http.method not in ("GET", "HEAD") or http.path not in ("/health", "/ready")):
            return await self._handler.handle(http, refusal=refusal)
        if http.path != "/health" and (refusal or not self.fleet.ready):
            return error_response(http, refusal or no_backend(), Dialect.OPENAI)
        return web.Response()

    def _on_fleet_change(self) -> None:
        self._models.follow_fleet()
        self._connections.follow_fleet()
        if self.fleet.ready:
            self._ready.set()
            self.driver.refuse_other_models(lambda model: model in self._models)
        else:
            self._ready.clear()
        self.driver.schedule()

    def _on_hang(self, backend: Backend, rank: int | None) -> None:
        self._connections.abort("the backend stopped making progress", backend, rank)

    async def _configure_fleet(self, config: Config) -> None:
        try:
            await self.fleet.configure(config.backends, config.engine)
        except ValueError as error:
            raise ConfigError("backends", str(error)) from None

    async def _open_main_port(self, cleanup: AsyncExitStack) -> None:
        settings = self.config.server
        server = await listen(self.listener, settings.host, settings.port, "--port", self._tls)
        cleanup.push_async_callback(self._close_main_port, server)
        drop_stalled_peers(server, self.config.timeouts.slow_client_s)
        self.url = url_of(server, "https" if self._tls else "http")

    async def _close_main_port(self, server: asyncio.Server) -> None:
        server.close()
        self._forwarder.draining = self._forwarder.exchanges.stopped = True
        self.driver.refuse_unsent(even_committed=True)
        self._connections.abort("the gate shut down before the answer was complete")
        await self.listener.wait_until_idle(_LAST_WORDS_S)
        self.listener.pre_shutdown()
        await self.listener.shutdown(_LAST_WORDS_S)

    async def _open_admin_port(self, cleanup: AsyncExitStack) -> None:
        settings = self.config.server
        port = settings.admin_port
        if port is None:
            port = settings.port + 1 if settings.port else 0
        runner = web.AppRunner(
            admin_app(self.telemetry, loopback_only=is_loopback(settings.admin_host)),
            access_log=None,
            keepalive_timeout=settings.idle_timeout_s,
            shutdown_timeout=_LAST_WORDS_S,
        )
        await runner.setup()
        cleanup.push_async_callback(runner.cleanup)
        assert runner.server is not None
        server = await listen(runner.server, settings.admin_host, port, "--admin-port")
        cleanup.callback(server.close)
        self.admin_url = url_of(server)


def require_backends(config: Config) -> None:
    if not config.backends:
        raise ConfigError("backends", "none is given. Name one, as in --backend http://127.0.0.1:8000")


def _bad_log_file(error: OSError) -> ConfigError:
    return ConfigError("log.file", f"cannot be opened: {error.strerror}")


async def _cancel(task: asyncio.Task[None]) -> None:
    task.cancel()
    await asyncio.wait([task])
